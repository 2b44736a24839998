# samestep train examples/large/qwen3-vl-8b.yaml data.train=YOUR_CHATS.jsonl --nproc 8
# Fine-tune all of Qwen3-VL-8B, with its vision tower, on 8 GPUs of 80 GB. Images need torchvision. Each line is like
# {"image": "images/1.png", "prompt": "What is this?", "completion": "A cat."}
output: ../../runs/qwen3-vl-8b
model:
  name: Qwen/Qwen3-VL-8B-Instruct
  processor: {size: {shortest_edge: 65536, longest_edge: 1048576}}   # in pixels: 64 to 1,024 tokens per image
data:
  train: chats.jsonl
  seq_len: 4096
train:
  length: 1 epoch
  batch_size: 128
optimizer:
  lr: 1e-5
