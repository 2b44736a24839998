output: /tmp/samestep-released/hybrid/run
seed: 3
model:
  name: /tmp/samestep-released/hybrid/model
  init: pretrained
  overrides: {}
  tokenizer: bytes
  chat_template: null
  processor: {}
  freeze: []
  keep_trainable: []
  lora: null
data:
  train: /tmp/samestep-released/hybrid/train.jsonl
  stages: null
  eval: /tmp/samestep-released/hybrid/eval.jsonl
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
  seq_len: 48
  packing: auto
  overlong: cut
  shuffle: true
  audio:
    min_seconds: 0.0
    max_seconds: null
    sample_rate: 16000
    features: fbank
    bins: 80
    coefficients: 13
    stack: 7
    stride: 6
    speeds:
    - 1.0
    spec_augment: null
    normalise_text: true
objective:
  kind: lm
  average: token
  normalize: sum
  beta: 0.1
  rejected_beta: null
  positive_penalty: 0.0
  sft_weight: 0.0
train:
  length: 6
  batch_size: 3
  batch_ramp: null
  precision: fp32
  max_skipped_steps: 20
optimizer:
  kind: adamw
  lr: 0.01
  lr_at_targets: null
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  momentum: auto
  weight_decay: 0.1
  groups: []
  clip: 1.0
  skip_spikes: null
schedule:
  kind: cosine
  warmup: 2
  decay: null
  restart_every: null
  floor: 0.0
layout:
  device: cpu
  replicate: 1
  shard: auto
  tensor: 1
  context: 1
  pipeline: 1
  expert: 1
  tensor_plan: null
  sequence_parallel: auto
  tensor_overlap: false
  context_exchange: auto
  pipeline_schedule: auto
  pipeline_chunks: auto
  micro_batch_tokens: auto
  micro_batch_rows: auto
  loader_workers: 0
  recompute: auto
  recompute_every: 2
  reshard: auto
  reduce_dtype: fp32
  offload: false
  swap_activations: false
  compile: auto
  compiled_autograd: false
  kernels:
    attention:
    - auto
    layers: auto
    merge_products: false
    cuda_graphs: false
    deterministic: false
checkpoint:
  every: 500
  after: []
  keep: 3
  keep_every: null
  weights_every: null
  background: true
eval:
  every: 2
  at_start: false
  max_rows: null
  train_rows: null
  prompts: []
  sample_tokens: 64
  temperature: 0.0
  best: {}
  export_best: null
log:
  every: 10
  to: []
  project: samestep
  name: null
  peak_tflops: null
  histograms_every: null
  profile_steps: []
  memory_steps: []
resume:
  run: null
  step: null
  without: []
timeout:
  start_s: auto
  step_s: auto
hooks:
  checkpoint: null
  epoch: null
  end: null
  timeout_s: 3600.0
plugins: []
callbacks: {}
