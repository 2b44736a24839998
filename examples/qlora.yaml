# LoRA on a base that is held in 4 bits. It runs on a laptop's CPU, and needs: pip install 'samestep[bitsandbytes]'
# samestep train examples/qlora.yaml
output: ../runs/qlora
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: nf4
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
