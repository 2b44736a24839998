# SimPO towards polite answers, on real pairs. See docs/preferences.md. For the other losses:
# samestep train examples/polite.yaml
# samestep train examples/polite.yaml objective.loss=ipo train.length=10 output=runs/ipo
# samestep train examples/polite.yaml objective.loss=orpo train.length=10 output=runs/orpo
output: ../runs/polite
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../../shared/data/preference_chosen_rejected.json
  eval: 0.05
objective:
  kind: dpo
  loss: simpo
train:
  length: 20 steps
  batch_size: 8 # pairs per step
optimizer:
  lr: 1e-4
schedule:
  warmup: 10%
eval:
  at_start: true
