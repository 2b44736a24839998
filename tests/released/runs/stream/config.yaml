output: run
seed: 3
train: {batch_size: 3, length: 8, precision: fp32}
optimizer: {lr: 0.01, eps: 0.0001}
schedule: {warmup: 2}
eval: {every: 2}
layout: {device: cpu}
log:
  to: []
model: {name: ./model, tokenizer: bytes}
data: {train: text, stream: true, stream_block: 4, seq_len: 24, eval: eval.jsonl}
