output: run
model:
  name: ./model
  init: random
data:
  train: data.jsonl
  seq_len: 16
  packing: none
train:
  batch_size: 2
  length: 6
  precision: fp32
optimizer:
  lr: 0.01
  eps: 0.0001
layout:
  device: cpu
log:
  to: []
