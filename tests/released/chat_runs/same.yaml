output: same
model: {name: ./model, init: random, tokenizer: bytes, chat_template: same.jinja}
data: {train: data.jsonl}
train: {batch_size: 2, length: 4, precision: fp32}
optimizer: {lr: 0.01, eps: 0.0001}
layout: {device: cpu}
log: {to: []}
