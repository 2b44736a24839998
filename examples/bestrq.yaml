# samestep train examples/bestrq.yaml data.train=YOUR_CLIPS.jsonl
# BEST-RQ pretraining on audio without transcripts, from records like {"audio": "a.flac"}. Then fine-tune:
# samestep train examples/speech.yaml model.name=runs/bestrq/model model.init=pretrained data.train=...
output: ../runs/bestrq
model:
  name: demo/model
  init: random
  tokenizer: bytes # not used here, but kept in the export for the recognizer
objective:
  kind: bestrq
data:
  train: clips.jsonl
  eval: 0.1
  overlong: split # a long recording becomes several rows
  audio:
    speeds: [0.9, 1.0, 1.1]
train:
  length: 300
  batch_size: 16
optimizer:
  lr: 2e-3
schedule:
  warmup: 10%
eval:
  every: 100
log:
  every: 50
