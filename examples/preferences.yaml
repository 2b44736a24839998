# DPO, towards answers that show their work. Add data.train=YOUR_PAIRS.jsonl for your own pairs.
# samestep train examples/preferences.yaml
output: ../runs/preferences
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # also the reference model
data:
  train: pairs.jsonl
  eval: 0.1
objective:
  kind: dpo
train:
  length: 1 epoch
  batch_size: 8 # pairs per step
optimizer:
  lr: 1e-5
schedule:
  warmup: 10%
eval:
  every: 25%
  best:
    preferred: {metric: reward_accuracy}
