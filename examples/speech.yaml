# samestep train examples/speech.yaml data.train=YOUR_CLIPS.jsonl
# A small Llama learns from scratch to transcribe single words. Each line is like {"audio": "a.wav", "text": "seven"}.
output: ../runs/speech
model:
  name: demo/model # any causal LM; remove the next line to use pretrained weights, such as those from bestrq.yaml
  init: random
  tokenizer: bytes
data:
  train: clips.jsonl
  eval: 0.1
  audio:
    max_seconds: 10
    speeds: [0.9, 1.0, 1.1]
    spec_augment: {frequency_masks: 2, time_masks: 2}
train:
  length: 600
  batch_size: 16
optimizer:
  lr: 2e-3
schedule:
  warmup: 10%
eval:
  every: 200
log:
  every: 50
