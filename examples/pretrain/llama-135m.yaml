# Pretraining a model with the shape of SmolLM2-135M on text, on one GPU or one machine.
# samestep train examples/pretrain/llama-135m.yaml data.train=YOUR_TEXT/
output: ../../runs/llama-135m
model:
  name: ./llama-135m # a folder with a config.json and nothing else
  init: random
  tokenizer: HuggingFaceTB/SmolLM2-135M
data:
  train: text/
  eval: 0.01
  seq_len: 2048
train:
  length: 3B tokens
  batch_size: 128
optimizer:
  lr: 2e-3
schedule: # warm up, hold, and decay at the end
  warmup: 2%
  decay: 20%
  kind: linear
eval:
  every: 5%
  max_rows: 512
  prompts: [The capital of France is]
checkpoint:
  every: 30 minutes
  keep_every: 20% # includes the step where the decay begins, so the run can be extended from there
