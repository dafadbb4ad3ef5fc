# SAELens: cached activations, a row for each context. Flattening shuffles all of their tokens.
#   lightning-latents fit --config configs/recipes/saelens.yaml --model your_module.YourModel
data:
  train:
    path: data/activations
    flatten: true
    fields:
      activation: blocks.*
      token_id: token_ids
  global_batch_size: 4096
