# Open-Sora: a table whose columns name a torch.save file for the latent and for each text encoder.
#   lightning-latents fit --config configs/recipes/open_sora.yaml --model your_module.YourModel
data:
  train:
    path: data/meta/clips.csv
    fields:
      video_latents: {name: latents_path, load: path, root: .}
      text_t5: {name: text_t5_path, load: path, root: .}
      text_clip: {name: text_clip_path, load: path, root: .}
  bucket_by: video_latents
  global_batch_size: 8
