model_name: tiny
model_config: {name: tiny, block_size: 8, padded_vocab_size: 1024, n_layer: 1, n_head: 2, n_embd: 16}
data:
  class_path: __main__.Tokens
  init_args: {train: runs/tokens.bin, val: runs/tokens.bin}
train:
  global_batch_size: 12
  micro_batch_size: 3
  max_tokens: 1920 # 20 steps
  save_interval: 4
  lr_warmup_steps: 2
eval: {max_iters: 2}
out_dir: runs/litgpt
resume: auto
precision: 32-true
logger_name: csv
