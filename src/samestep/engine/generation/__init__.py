"""Generating from the weights that are being trained, on any layout.

`scheduler` divides the prompts among the ranks and runs the loop. It hands each forward pass to one of three decoders:

- `packed_decoder`, for a language model with attention layers only. It keeps one copy of a prompt's keys and values.
- `cached_decoder`, for every other model. It uses transformers' own caches.
- `uncached_decoder`, where neither is possible. It runs the entire sequence again for each token.

`sampler` chooses the tokens. `unmerged` uses it with an adapter that only peft can run.
"""
