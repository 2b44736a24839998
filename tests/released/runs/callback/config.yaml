output: run
seed: 3
train: {batch_size: 3, length: 9, precision: fp32}
optimizer: {lr: 0.01, eps: 0.0001}
schedule: {warmup: 2}
eval: {every: 1}
layout: {device: cpu}
log:
  to: []
model: {name: ./model, tokenizer: bytes}
data: {train: train.jsonl, eval: eval.jsonl, packing: none}
