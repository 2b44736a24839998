# Pretraining a model with the shape of Llama 3 8B, on token ids.
# samestep plan examples/large/llama-8b.yaml --gpus 64 --gpu h100
output: ../../runs/llama-8b
model:
  name: ./llama-8b
  init: random
data:
  train: tokens/*.parquet
  seq_len: 8192
train:
  length: 1T tokens
  batch_size: 1024
optimizer:
  lr: 3e-4
schedule:
  warmup: 2000
layout: # the planner chooses the parallel degrees at startup
  replicate: auto
  tensor: auto
  context: auto
  pipeline: auto
