# Pretraining a model with the shape of Llama 3 70B, on token ids.
# samestep plan examples/large/llama-70b.yaml --gpus 256 --gpu h100
output: ../../runs/llama-70b
model:
  name: ./llama-70b
  init: random
data:
  train: tokens/*.parquet
  seq_len: 8192
train:
  length: 1T tokens
  batch_size: 1024
optimizer:
  lr: 1.5e-4
schedule:
  warmup: 2000
layout: # the planner chooses the parallel degrees at startup
  replicate: auto
  tensor: auto
  context: auto
  pipeline: auto
