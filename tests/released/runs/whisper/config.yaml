output: run
seed: 3
train: {batch_size: 3, length: 6, precision: fp32}
optimizer: {lr: 0.1, eps: 0.0001, kind: sgd, momentum: 0.9}
schedule: {warmup: 2}
eval: {every: 2}
layout: {device: cpu}
log:
  to: []
model: {name: ./model}
data: {train: train.jsonl, eval: eval.jsonl}
