# Trains a reward model that prefers polite answers, on a laptop's CPU. See docs/reward-models.md.
# samestep train examples/reward.yaml
output: ../runs/reward
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../../shared/data/preference_chosen_rejected.json
  eval: 0.05
objective:
  kind: reward
train:
  length: 20 steps
  batch_size: 8 # pairs per step
optimizer:
  lr: 5e-5
schedule:
  warmup: 10%
eval:
  at_start: true
