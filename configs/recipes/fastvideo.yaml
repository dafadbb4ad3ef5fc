# FastVideo: Parquet files, in which a tensor is a column of bytes and a column of shapes.
#   lightning-latents fit --config configs/recipes/fastvideo.yaml --model your_module.YourModel
data:
  train:
    path: data/combined_parquet_dataset
    fields:
      latent: {name: vae_latent_bytes, dtype: float32, shape: vae_latent_shape}
      text: {name: text_embedding_bytes, dtype: float32, shape: text_embedding_shape, pad: 512}
  bucket_by: latent
  global_batch_size: 8
