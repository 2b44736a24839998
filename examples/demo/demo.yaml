# `make demo`: a small Llama learns Python's language reference, one byte at a time.
output: ../../runs/demo
model:
  name: model # a folder with a config.json and nothing else
  init: random
  tokenizer: bytes
data:
  train: ../../runs/demo-text.jsonl # from write_text.py
  eval: 0.05
  seq_len: 128
train:
  length: 450
  batch_size: 16
optimizer:
  lr: 4e-3
schedule:
  warmup: 5%
  floor: 0.1
eval:
  every: 150
checkpoint:
  every: 150
log:
  every: 25
