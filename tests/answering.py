"""A tiny chat model with a tokenizer, and its answers by plain transformers."""

from functools import cache

import torch
from transformers import AutoTokenizer

from samestep.config.schema import Model
from samestep.models.tokenizer import load_vocabulary

import families
import plain

COLORS = {
    "sky": "blue",
    "grass": "green",
    "snow": "white",
    "coal": "black",
    "blood": "red",
    "sun": "gold",
    "ash": "gray",
}


def chat_model(folder, family="llama"):
    if not (folder / family).exists():
        tokenizer = load_vocabulary(Model(tokenizer="bytes", chat_template="chatml"), lambda: True).tokenizer
        model = families.make(family)
        model.config.max_position_embeddings = 256
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for config in (model.config, model.generation_config):
            config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        model.save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    return str(folder / family)


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@cache
def _loaded(folder):
    return plain.load(folder), AutoTokenizer.from_pretrained(folder)


def greedy(folder, prompt, tokens):
    """The answer to a text, or to messages in the chat template."""
    model, tokenizer = _loaded(str(folder))
    if isinstance(prompt, str):
        ids = tokenizer(prompt).input_ids
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    output = model.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)[0, len(ids) :]
    return tokenizer.decode(output, skip_special_tokens=True).partition("<|im_end|>")[0]
