# LoRA fine-tuning of a hybrid model, which has recurrent layers beside attention. It runs packed, like any other.
# On a GPU, first install its fused kernels: pip install flash-linear-attention causal-conv1d
# samestep train examples/hybrid.yaml
output: ../runs/hybrid
model:
  name: Qwen/Qwen3.5-0.8B
  lora: {rank: 16, alpha: 32, targets: all-linear}
data:
  train: chats.jsonl
  eval: 0.1
train:
  length: 3 epochs
  batch_size: 8
optimizer:
  lr: 1e-3
schedule:
  warmup: 5%
