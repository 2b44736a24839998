# Fine-tuning that runs on a laptop's CPU. Add data.train=YOUR_CHATS.jsonl for your own chats.
# samestep train examples/finetune.yaml
output: ../runs/finetune
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: chats.jsonl
  eval: 0.1 # hold out 10% of the training data; a separate file works too
train:
  length: 3 epochs
  batch_size: 8
optimizer:
  lr: 1e-4
schedule:
  warmup: 5%
eval:
  every: 1 epoch
  prompts: ["Who are you?"]
  sample_tokens: 24
checkpoint:
  every: 15 minutes
