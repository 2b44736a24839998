# SmolLM2-135M learns to follow instructions from its instruction-tuned sibling. See docs/distillation.md.
# samestep train examples/distill.yaml data.train=../shared/data/alpaca_instructions.json
output: ../runs/distill
model:
  name: HuggingFaceTB/SmolLM2-135M
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct # for the teacher's chat template
data:
  train: chats.jsonl
  eval: 0.04
objective:
  kind: distill
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  length: 30 steps
  batch_size: 8
optimizer:
  lr: 1e-4
schedule:
  warmup: 10%
eval:
  at_start: true
  prompts: ["What is the capital of France?"]
  sample_tokens: 24
