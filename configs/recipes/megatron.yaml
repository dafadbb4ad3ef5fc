# Megatron-LM: the .bin and .idx of preprocess_data.py, in rows of 2,048 inputs and one more target.
#   lightning-latents fit --config configs/recipes/megatron.yaml --model your_module.YourModel
data:
  train:
    path: data/corpus_text_document.bin  # Megatron's --data-path, with .bin
    format: megatron
    block_size: 2049
    stride: 2048     # a block's last target is the next one's first input
    documents: true  # adds segment_ids, position_ids, cu_seqlens and max_seqlen
    fields:
      tokens: {cast: int64}
  global_batch_size: 256
