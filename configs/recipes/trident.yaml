# TRIDENT's patch features: an HDF5 file for each slide, and your own table of labels. A row is a bag of 512 patches.
#   lightning-latents fit --config configs/recipes/trident.yaml --model your_module.YourModel
data:
  train:
    path: data/20x_256px_0px_overlap/features_uni_v2
    layout: samples
    join: {path: data/labels.csv, key: slide_id}
    where: size(features) > 0 # a slide with no tissue has no patches
    fields:
      # Both get the same patches, and only those are read. Smaller bags are padded, which adds a mask.
      features: {crop: &patches {length: 512, scattered: true, group: patches}, pad: 512}
      coords: {crop: *patches, pad: 512}
      label: {classes: true}
  global_batch_size: 32
