# CLAM's patch features: an HDF5 file for each slide, and its table of labels. A step sees all patches of one slide.
#   lightning-latents fit --config configs/recipes/clam.yaml --model your_module.YourModel
data:
  train:
    path: data/h5_files
    layout: samples
    join: {path: data/labels.csv, key: slide_id}
    fields:
      features: {pad: longest} # adds features_mask
      label: {classes: [normal_tissue, tumor_tissue]}
  batch_size: 1
