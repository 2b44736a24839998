# DoRA on one commit of a Hub model, with two new tokens. The second command goes on from the first one's adapter.
# samestep train examples/dora.yaml
# samestep train examples/lora.yaml model.name=runs/dora/model model.lora=null output=runs/dora-continued
output: ../runs/dora
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  trust_remote_code: false # true for a model with its own Python files, once you have read them at this commit
  add_tokens: [samestep, LoRA] # the embeddings grow, and train in full
  lora: {rank: 8, alpha: 16, dora: true}
data:
  train: chats.jsonl
  eval: 0.1
train:
  length: 3 epochs
  batch_size: 8
optimizer:
  lr: 2e-3
eval:
  at_start: true
  every: 1 epoch
