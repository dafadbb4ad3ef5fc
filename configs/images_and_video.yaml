# Images and clips in one run. Each step has one shape, and as many rows as suit that shape.
#   lightning-latents fit --config configs/images_and_video.yaml --model your_module.YourModel
data:
  train:
    - path: data/images # latents of shape [16, 1, height, width]
      weight: 3 # three images for each clip
      fields:
        latent: latent
        audio: {default: 0.0, shape: [8, 64]} # images have no sound. Adds audio_present
    - path: data/clips # [16, frames, height, width]
      weight: 1
      fields: [latent, audio]
  global_batch_size: 256 # the most rows in a step
  bucket_by:
    by: latent
    budget: 4194304 # elements in a step: 256 images of 16x1x32x32, or 16 clips of 16x16x32x32
  loss_weight: rows # multiply the batch's mean loss by batch["_loss_weight"]
trainer:
  max_epochs: 20
