"""Writes a model folder whose classes are in its own Python files, and are unknown to transformers."""

import json

import torch
from safetensors.torch import save_file

from samestep.models.tokenizer import byte_tokenizer

FILES = {
    "configuration_gated.py": """
from transformers import PretrainedConfig


class GatedConfig(PretrainedConfig):
    model_type = "gated"

    def __init__(self, vocab_size=258, hidden_size=16, num_hidden_layers=2, **options):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        super().__init__(**options)
""",
    "gating.py": """
def gate(values):
    return values * values.sigmoid()
""",
    "modeling_gated.py": """
import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .configuration_gated import GatedConfig
from .gating import gate


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Linear(width, width)

    def forward(self, hidden):
        counts = torch.arange(1, hidden.shape[1] + 1, device=hidden.device, dtype=hidden.dtype)[:, None]
        return hidden + gate(self.mix(hidden + hidden.cumsum(1) / counts))


class GatedForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = GatedConfig
    _no_split_modules = ["GatedBlock"]

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GatedBlock(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **options):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return CausalLMOutput(logits=self.lm_head(hidden))
""",
    "tokenization_gated.py": """
from transformers import PreTrainedTokenizerFast


class GatedTokenizer(PreTrainedTokenizerFast):
    pass
""",
}


def write(folder):
    byte_tokenizer().save_pretrained(folder)
    for name, code in FILES.items():
        (folder / name).write_text(code)
    auto_map = {"AutoTokenizer": [None, "tokenization_gated.GatedTokenizer"]}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "GatedTokenizer", "auto_map": auto_map}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    auto_map = {
        "AutoConfig": "configuration_gated.GatedConfig",
        "AutoModelForCausalLM": "modeling_gated.GatedForCausalLM",
    }
    config = {"model_type": "gated", "architectures": ["GatedForCausalLM"], "auto_map": auto_map, "eos_token_id": 257}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens.weight": (258, 16), "lm_head.weight": (258, 16)}
    for layer in range(2):
        shapes |= {f"layers.{layer}.mix.weight": (16, 16), f"layers.{layer}.mix.bias": (16,)}
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
