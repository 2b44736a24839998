# Teaches SmolLM2-135M to name the intent of a bank customer's message. See docs/tutorial.md.
# samestep train examples/banking77.yaml
output: ../runs/banking77
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: banking77_train.csv
  columns: {instruction: text, output: category}
  eval: 0.02 # hold out a random 2% of the records
train:
  length: 48 steps
  batch_size: 16
optimizer:
  lr: 3e-4
schedule:
  warmup: 10%
eval:
  scores: [exact_match]
  max_new_tokens: 20 # enough for the longest category
