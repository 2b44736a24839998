"""Tiny models. A new family is one line. Then run docs/write_families.py, which lists them in the manual."""

from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 101

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GQA = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_MIXED = ["sliding_attention", "full_attention"]
_DELTA = {**_GQA, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
_CONVOLUTION = {**_GQA, "layer_types": ["conv", "full_attention"]}
_MAMBA2 = {**_GQA, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}

# fmt: off
PACKABLE = {
    "llama": ("llama", {**_GQA, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GQA),
    "mistral": ("mistral", {**_GQA, "sliding_window": 7}),
    "gemma2": ("gemma2", {**_GQA, "sliding_window": 7, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "phi": ("phi", _SHAPE),  # its output layer has a bias
    "granite": ("granite", {**_GQA, "logits_scaling": 3.0, "embedding_multiplier": 2.0}),
    "mixtral": ("mixtral", {**_GQA, "num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", {**_GQA, **_MOE, "use_sliding_window": True, "sliding_window": 7, "layer_types": _MIXED}),
    "gpt_oss": ("gpt_oss", {**_GQA, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7}),
    "granitemoe": ("granitemoe", {**_SHAPE, "num_key_value_heads": 2, "num_local_experts": 4}),
    "deepseek_v3": ("deepseek_v3", {**_SHAPE, "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}),
    "llama4": ("llama4_text", {**_GQA, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8, "attn_temperature_tuning": False}),
}
# These are packed too, with recurrent or convolution layers beside attention.
HYBRID = {
    "qwen3_5_text": ("qwen3_5_text", _DELTA),
    "qwen3_next": ("qwen3_next", {**_DELTA, **_MOE}),
    "lfm2": ("lfm2", {**_CONVOLUTION, "block_multiple_of": 16, "conv_bias": True}),
    "nemotron_h": ("nemotron_h", {**_GQA, "num_hidden_layers": 4, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 16, "n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {**_DELTA, **_MOE}),
    "lfm2_moe": ("lfm2_moe", {**_CONVOLUTION, **_MOE, "num_dense_layers": 1}),
    "granitemoehybrid": ("granitemoehybrid", {**_MAMBA2, "layer_types": ["linear_attention", "full_attention"], "num_local_experts": 4, "shared_intermediate_size": 16}),
    "falcon_h1": ("falcon_h1", {**_MAMBA2, "mamba_d_ssm": 64}),
    "bamba": ("bamba", {**_MAMBA2, "attn_layer_indices": [1]}),
}
UNPACKABLE = {
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "bart": ("bart", {"d_model": 32, "decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0}),
}
# For the parallel axes, which need more blocks, or plans of other kinds.
VARIANTS = {
    "deep": ("llama", {**_GQA, "num_hidden_layers": 7, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "deep_moe": ("qwen3_moe", {**_GQA, **_MOE, "num_hidden_layers": 4, "tie_word_embeddings": True, "router_aux_loss_coef": 0.1}),
    "longrope": ("phi3", {**_SHAPE, "max_position_embeddings": 64, "original_max_position_embeddings": 32, "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}}),
    "phi3": ("phi3", {**_SHAPE, "num_key_value_heads": 2}),  # its products are merged, so its plan gathers them
}
# fmt: on
#: These have the same kinds of layer as the first four hybrids, so only `make test-slow` runs them.
SLOW = ("qwen3_5_moe_text", "lfm2_moe", "granitemoehybrid", "falcon_h1", "bamba")
FAMILIES = PACKABLE | UNPACKABLE | HYBRID
_ALL = FAMILIES | VARIANTS


class Path(NamedTuple):
    """How a family runs, in the words of the manual's table."""

    input: str
    batches: str
    axes: str


#: By model type: the families that are not causal language models on text. Their tests build their tiny models.
OTHERS = {
    **dict.fromkeys(
        ["idefics3", "llava", "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"],
        Path("images", "packed", "FSDP"),
    ),
    "qwen2_audio": Path("audio", "packed", "FSDP"),
    "whisper": Path("audio", "padded", "FSDP"),
    **dict.fromkeys(["t5", "bart"], Path("text, encoder-decoder", "padded", "replicated weights")),
    **dict.fromkeys(
        ["bert", "roberta", "distilbert", "modernbert"], Path("text, encoder", "padded", "replicated weights")
    ),
}


def model_type(family):
    return _ALL[family][0]


def config_of(family):
    kind, fields = _ALL[family]
    return AutoConfig.for_model(kind, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=0, **fields)


def make(family):
    """Every weight is disturbed, so that no gradient is small or zero just because of how it starts."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of(family))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model
