# Trains a small BERT to tell the 77 intents of banking77 apart, on a laptop's CPU. See docs/classification.md.
# samestep train examples/classify.yaml
output: ../runs/classify
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  freeze: embeddings # half of its weights
data:
  train: ../../shared/data/banking77_train.csv
  columns: {label: category}
  eval: 0.1
objective:
  kind: classify
train:
  length: 2 epochs
  batch_size: 32
optimizer:
  lr: 2e-4
  groups: [{match: classifier.*, lr: 5e-3}] # the new layer has further to go
schedule:
  warmup: 5%
eval:
  at_start: true
  every: 1 epoch
