# Full fine-tuning of an 8B model on one 80 GB GPU, without fp32 master weights. It needs: pip install 'samestep[torchao]'
# samestep train examples/bf16-weights.yaml data.train=YOUR_CHATS.jsonl
output: ../runs/bf16-weights
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: chats.jsonl
train:
  length: 2 epochs
  batch_size: 16
  precision: bf16
  weight_dtype: bf16
optimizer:
  kind: adamw8bit
  lr: 1e-5
schedule:
  warmup: 5%
