output: run
seed: 3
train: {batch_size: 3, length: 9, precision: fp32}
optimizer: {lr: 0.01, eps: 0.0001}
schedule: {warmup: 2}
eval:
  every: 2
  best:
    lowest: {metric: loss}
    first: {metric: loss, threshold: 100, patience: 2}
  export_best: first
layout: {device: cpu}
log:
  to: []
model:
  name: ./model
  tokenizer: bytes
  chat_template: chatml
  lora: {rank: 2, alpha: 4, dropout: 0.1}
data: {train: train.jsonl, eval: 0.25}
