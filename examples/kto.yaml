# KTO towards polite answers. Each of these real pairs gives a desirable answer and an undesirable one. See docs/kto.md.
# samestep train examples/kto.yaml
output: ../runs/kto
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # also the reference model
data:
  train: ../../shared/data/preference_chosen_rejected.json
  eval: 0.03
objective:
  kind: kto
train:
  length: 12 steps
  batch_size: 16 # answers per step
optimizer:
  lr: 5e-5
schedule:
  warmup: 10%
