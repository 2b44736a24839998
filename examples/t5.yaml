# Teaches an encoder-decoder to rewrite dates, on a laptop's CPU. Each record has a prompt and a completion.
# samestep train examples/t5.yaml
# samestep generate runs/t5 "date: March 9, 2031" --temperature 0
output: ../runs/t5
model:
  name: google-t5/t5-small
data:
  train: dates.jsonl
  eval: 0.1
train:
  length: 8 epochs
  batch_size: 8
optimizer:
  lr: 5e-4
eval:
  prompts: ["date: March 9, 2031"]
