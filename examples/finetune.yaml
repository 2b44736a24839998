# samestep train examples/finetune.yaml data.train=YOUR_CHATS.jsonl
output: ../runs/finetune
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: chats.jsonl
  eval: 0.02 # a share of the training file, or a file of its own
train:
  length: 2 epochs
  batch_size: 16
optimizer:
  lr: 5e-5
schedule:
  warmup: 5%
eval:
  every: 1 epoch
checkpoint:
  every: 15 minutes
