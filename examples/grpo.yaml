# GRPO teaches SmolLM2 to answer with the city in a sentence, and nothing else.
# samestep train examples/grpo.yaml
output: ../runs/grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: cities.jsonl
  eval: 0.15
objective:
  kind: grpo
  rewards:
    - {scorer: exact_match, weight: 0.5}
    - {scorer: rewards.py:starts_right, weight: 0.5} # partial credit, since few answers are exact at first
  group_size: 8
sampling:
  max_new_tokens: 5
train:
  length: 24 steps
  batch_size: 8 # prompts per step
optimizer:
  lr: 1e-5
eval:
  at_start: true
  every: 6 steps
  scores: [exact_match] # of greedy answers
  max_new_tokens: 5
log:
  every: 2 steps
