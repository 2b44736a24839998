output: /tmp/samestep-0.1.0/run
seed: 0
model:
  name: /tmp/samestep-0.1.0/model
  init: random
  overrides: {}
  tokenizer: null
  chat_template: null
  freeze: []
  lora: null
data:
  train: /tmp/samestep-0.1.0/data.jsonl
  stages: null
  eval: null
  test: null
  columns: {}
  text_unit: file
  encoding: null
  train_on: answers
  bad_records: error
  token_dtype: null
  end_token: null
  stream: false
  stream_block: 10000
  seq_len: 16
  packing: none
  overlong: cut
  shuffle: true
objective:
  kind: lm
  average: token
  normalize: sum
train:
  length: 6
  batch_size: 2
  precision: fp32
  max_skipped_steps: 20
optimizer:
  kind: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  momentum: 0.0
  weight_decay: 0.1
  clip: 1.0
schedule:
  kind: cosine
  warmup: 0
  floor: 0.0
layout:
  device: cpu
  replicate: 1
  shard: auto
  tensor: 1
  context: 1
  pipeline: 1
  expert: 1
  micro_batch_tokens: auto
  micro_batch_rows: auto
  recompute: auto
  reshard: auto
  compile: auto
checkpoint:
  every: 500
  after: []
  keep: 3
eval:
  every: 500
  max_rows: null
  best: {}
log:
  every: 10
  to: []
  peak_tflops: null
