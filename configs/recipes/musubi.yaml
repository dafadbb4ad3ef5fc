# musubi-tuner, for Wan: a file for each image or clip, and one of text that the clips of a video share.
#   lightning-latents fit --config configs/recipes/musubi.yaml --model your_module.YourModel
data:
  train:
    path: data/cache/*_wan.safetensors
    layout: samples
    key_pattern: (.+?)(?:_\d{5}-\d{3}(?:-\d+)?)?_\d+x\d+_wan$
    join:
      path: data/cache/*_wan_te.safetensors
      key_pattern: (.+)_wan_te$
    fields:
      latent: latents_[0-9]*
      text: {name: varlen_t5_*, pad: longest}
  bucket_by: latent
  global_batch_size: 8
