# kohya's sd-scripts, for Flux: beside each image, cat_1024x0768_flux.npz and cat_flux_te.npz.
#   lightning-latents fit --config configs/recipes/kohya.yaml --model your_module.YourModel
data:
  train:
    path: data/images/**/*_flux.npz
    layout: samples
    key_pattern: (.+)_\d+x\d+_flux$
    join:
      path: data/images/**/*_flux_te.npz
      key_pattern: (.+)_flux_te$
    fields:
      latent: latents_[0-9]*
      t5_out: null
      t5_attn_mask: null
      l_pooled: null
  bucket_by: latent
  global_batch_size: 16
