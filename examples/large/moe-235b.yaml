# Pretraining a model with the shape of Qwen3 235B-A22B, on token ids.
# samestep plan examples/large/moe-235b.yaml --gpus 512 --gpu h100
output: ../../runs/moe-235b
model:
  name: ./moe-235b
  init: random
data:
  train: tokens/*.parquet
  seq_len: 4096
train:
  length: 1T tokens
  batch_size: 4096
optimizer:
  lr: 1.5e-4
schedule:
  warmup: 2000
layout: # the planner chooses the parallel degrees at startup
  replicate: auto
  tensor: auto
  context: auto
  pipeline: auto
  expert: auto
