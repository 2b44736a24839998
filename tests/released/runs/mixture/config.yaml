output: run
seed: 3
train: {batch_size: 4, length: 7, precision: fp32}
optimizer: {lr: 0.01, eps: 0.0001}
schedule: {warmup: 2}
eval: {every: 2}
layout: {device: cpu}
log:
  to: []
model: {name: ./model, tokenizer: bytes, chat_template: chatml}
data:
  stages:
  - train:
    - {path: web.jsonl, weight: 3}
    - {path: code.jsonl, weight: 1}
    length: 2
  - train:
    - {path: web.jsonl, weight: 1}
    - {path: chat.jsonl, weight: 2}
    - {path: code.jsonl, weight: 0.5}
    length: 3
  - train:
    - {path: code.jsonl, weight: 1}
    - {path: chat.jsonl, weight: 1}
  eval: eval.jsonl
  seq_len: 96
