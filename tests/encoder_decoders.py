"""Tiny encoder-decoders on bytes."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from samestep.models.tokenizer import byte_tokenizer

_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
_BART = {"d_model": 32, "dropout": 0.0, "max_position_embeddings": 64, "forced_eos_token_id": None}
for _half in ("encoder", "decoder"):
    _BART |= {f"{_half}_layers": 2, f"{_half}_attention_heads": 4, f"{_half}_ffn_dim": 48}
SHAPES = {
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART),
}
START, EOS = 1, 257


def folder_of(family, root):
    kind, fields = SHAPES[family]
    tokens = {"bos_token_id": 256, "eos_token_id": EOS, "pad_token_id": 0, "decoder_start_token_id": START}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(kind, vocab_size=258, **tokens, **fields))
    if family == "flan":
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn(258, 32))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder := root / family)
    byte_tokenizer().save_pretrained(folder)
    if family != "t5":  # their published files have a tied weight under each of its names
        copies = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    if family == "flan":  # as it was published
        config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
        del config["scale_decoder_outputs"]
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
