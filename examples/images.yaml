# samestep train examples/images.yaml data.train=YOUR_MANIFEST.jsonl
# Teach a vision-language model to judge a sentence about a picture. Each line of the manifest is like
# {"image": "images/1.png", "sentence": "There is a tower with four blocks.", "label": "true"}
output: ../runs/images
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}   # 64 tokens per image; splitting would use up to 17 times as many
  freeze: vision
data:
  train: manifest.jsonl
  eval: 0.1
  columns: {images: image, prompt: sentence, completion: label}
train:
  length: 1 epoch
  batch_size: 8
optimizer:
  lr: 5e-5
