# OLMo: the tokens that Dolma writes. They are named .npy, but have no header.
#   lightning-latents fit --config configs/recipes/olmo.yaml --model your_module.YourModel
data:
  train:
    path: data/dolma
    format: tokens
    block_size: 4096
    documents: true  # from the .csv.gz beside each file. Without those, give the id that ends a document: 100257
    fields:
      input_ids: {name: tokens, dtype: uint32, cast: int64}  # uint16 for the first OLMo's tokenizer
  global_batch_size: 1024
