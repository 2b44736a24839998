# LoRA fine-tuning that runs on a laptop's CPU. Add data.train=YOUR_CHATS.jsonl for your own chats.
# samestep train examples/lora.yaml
output: ../runs/lora # the export in model/ is a PEFT adapter
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32, targets: all-linear}
data:
  train: chats.jsonl
  eval: 0.1
train:
  length: 3 epochs
  batch_size: 8
optimizer:
  lr: 2e-3 # ten times the default, because this run has only 18 steps
schedule:
  warmup: 5%
eval:
  at_start: true
  every: 1 epoch
