# Conversations with `input_ids`, and `labels` that are -100 over the prompt, in packs of 4,096 tokens.
# Multiply the mean loss by batch["_loss_weight"]. docs/packing.md has a LightningModule for it.
#   lightning-latents fit --config configs/packed_fine_tuning.yaml --model your_module.YourModel
data:
  train: data/chat
  val_fraction: 0.01
  global_batch_size: 32
  pack:
    fields: [input_ids, labels]
    length: 4096
    value: {labels: -100}
    truncate: true
  loss_weight: labels
trainer:
  max_epochs: 3
