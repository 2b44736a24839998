output: run
seed: 3
train: {batch_size: 3, length: 6, precision: fp32}
optimizer: {lr: 0.01, eps: 0.0001}
schedule: {warmup: 2}
eval: {every: 2}
layout: {device: cpu}
log:
  to: []
model: {name: ./model, tokenizer: bytes}
data: {train: train.jsonl, eval: eval.jsonl, seq_len: 48}
