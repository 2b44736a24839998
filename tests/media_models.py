"""Tiny models with processors, and the reference for them: plain transformers, each row alone."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from samestep.models.processor import offer_pillow_processors

END = "<end>"
_TEMPLATE = (
    "{{ bos_token if BEGINS }}{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PLACE' }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
_BYTES = {character: at for at, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_VISION = {**_TEXT, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
_QWEN3_TOWER = {"num_position_embeddings": 16}
_ENCODER = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
_HEARS = {**_ENCODER, "num_mel_bins": 16, "max_source_positions": 50}  # one second


def _tokenizer(*special, **named):
    core = Tokenizer(models.BPE(_BYTES | {"ĊĊ": 256}, merges=[("Ċ", "Ċ")]))  # two line breaks merge
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", END, "<turn>", *special, *named.values()])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    # The pad token is the one that ends a turn, which has to be trained all the same.
    ends = {"bos_token": "<s>", "eos_token": END, "pad_token": END}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named, **ends)


def _template(place, begins=True):
    return _TEMPLATE.replace("PLACE", place).replace("BEGINS", str(begins))


def _text(kind, processor, **more):
    ids = {"bos_token_id": 257, "eos_token_id": 258, "pad_token_id": 0}
    return {"model_type": kind, **_TEXT, "num_key_value_heads": 2, "vocab_size": len(processor.tokenizer)} | ids | more


def _features():
    return hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1)


def _idefics3():
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    offer_pillow_processors()
    processor = hf.Idefics3Processor(
        hf.models.idefics3.Idefics3ImageProcessorPil(**sizes), _tokenizer(), 4, _template("<image>")
    )
    parts = {"text_config": _text("llama", processor), "vision_config": _VISION, "pad_token_id": 0}
    return processor, hf.Idefics3Config(**parts, scale_factor=2, image_token_id=processor.image_token_id)


def _llava():
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(images, _tokenizer("<image>"), chat_template=_template("<image>", False), **options)
    parts = {"text_config": _text("llama", processor), "vision_config": {"model_type": "clip_vision_model", **_VISION}}
    return processor, hf.LlavaConfig(**parts, image_token_index=260, vision_feature_layer=-1)


def _gemma3():
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = hf.Gemma3Processor(images, tokenizer, _template("<boi>"), image_seq_length=4)
    ids = {"boi_token_index": 260, "eoi_token_index": 261, "image_token_index": 262, "mm_tokens_per_image": 4}
    layers = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}  # shorter than an image
    return processor, hf.Gemma3Config(
        text_config=_text("gemma3_text", processor, head_dim=16, **layers), vision_config=_VISION, **ids
    )


def _qwen(name, text, vision, patch=4, most_tokens=16):
    """Their processors need torchvision."""
    marks = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
    sizes = {"patch_size": patch, "size": {"shortest_edge": 16 * patch**2, "longest_edge": 4 * most_tokens * patch**2}}
    videos = (hf.Qwen2VLVideoProcessor if name == "Qwen2_5_VL" else hf.Qwen3VLVideoProcessor)(**sizes)
    kind = hf.Qwen2_5_VLProcessor if name == "Qwen2_5_VL" else hf.Qwen3VLProcessor
    template = _template("".join(marks[:3]))
    processor = kind(hf.Qwen2VLImageProcessor(**sizes), _tokenizer(*marks), videos, template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "patch_size": patch}
    ids = {"vision_start_token_id": 260, "image_token_id": 261, "vision_end_token_id": 262, "video_token_id": 263}
    return processor, getattr(hf, f"{name}Config")(
        text_config=_text(text.pop("model_type"), processor, head_dim=8, rope_parameters=rope) | text,
        vision_config=tower | {"out_hidden_size": 32} | vision,
        **ids,
    )


def _qwen3_vl():
    return _qwen("Qwen3VL", {"model_type": "qwen3_vl_text"}, _QWEN3_TOWER | {"deepstack_visual_indexes": [0]})


def qwen3_vl_8b(folder):
    """Saves the published model's shapes, with a small tokenizer and no weights."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text = {"model_type": "qwen3_vl_text", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
    for part in _qwen("Qwen3VL", text | {"rope_parameters": rope}, tower, patch=16, most_tokens=16384):
        part.save_pretrained(folder)
    return str(folder)


def _qwen2_5_vl():
    return _qwen("Qwen2_5_VL", {"model_type": "qwen2_5_vl_text"}, {"window_size": 16, "fullatt_block_indexes": [1]})


def _mistral3():
    images = hf.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = hf.PixtralProcessor(images, tokenizer, 4, 2, _template("[IMG]"))
    vision = {**_VISION, "model_type": "pixtral", "image_size": 32, "head_dim": 8}
    return processor, hf.Mistral3Config(
        text_config=_text("mistral", processor), vision_config=vision, image_token_index=260
    )


def _qwen2_audio():
    tokenizer = _tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    # As the published template does, it knows a clip by its key.
    template = _template("<|audio_bos|><|AUDIO|><|audio_eos|>").replace("part.type == 'text'", "'audio' not in part")
    processor = hf.Qwen2AudioProcessor(_features(), tokenizer, template)
    parts = {"text_config": _text("qwen2", processor), "audio_config": _HEARS}
    return processor, hf.Qwen2AudioConfig(**parts, audio_token_index=260)


def _whisper():
    tokenizer = hf.WhisperTokenizer(vocab=_BYTES | {"<|endoftext|>": 256}, merges=[], pad_token="<|endoftext|>")
    marks = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "notimestamps"]
    tokenizer.add_tokens([f"<|{mark}|>" for mark in marks], special_tokens=True)
    decoder = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "max_target_positions": 48}
    ids = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256, "decoder_start_token_id": 257}
    config = hf.WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, **_HEARS, **decoder, **ids)
    return hf.WhisperProcessor(_features(), tokenizer), config


def _auto(config):
    return hf.AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else hf.AutoModelForMultimodalLM


def folder_of(family, root):
    """Every weight is disturbed, as in `families.make`."""
    if not (folder := root / family).exists():
        processor, config = globals()[f"_{family}"]()
        torch.manual_seed(0)
        model = _auto(config).from_config(config)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.1)
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    return str(folder)


def load(folder, **options):
    model = _auto(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)
    return model, hf.AutoProcessor.from_pretrained(folder, **options)


def picture(seed, width=24, height=16):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def sound(seed, seconds):
    """At 16 kHz."""
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(seconds * 16_000)).astype(np.float32)


def chat(*turns):
    """User and assistant in turn. Each is a list of texts, pictures and sounds, or one text."""

    def part(value):
        kind = "text" if isinstance(value, str) else "audio" if isinstance(value, np.ndarray) else "image"
        return {"type": kind, kind: value}

    listed = ([turn] if isinstance(turn, str) else turn for turn in turns)
    return [{"role": ("user", "assistant")[at % 2], "content": [*map(part, turn)]} for at, turn in enumerate(listed)]


def encode(processor, messages, **options):
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def chat_inputs(processor, messages):
    """The model's inputs, and which tokens are targets: from each generation prompt to the end of the turn."""
    inputs = encode(processor, messages)
    targets = torch.zeros(inputs["input_ids"].shape[1], dtype=torch.bool)
    for at in range(1, len(messages), 2):
        start = encode(processor, messages[:at], add_generation_prompt=True)["input_ids"].shape[1]
        targets[start : encode(processor, messages[: at + 1])["input_ids"].shape[1] - 1] = True
    return inputs, targets


def scores(model, processor, rows):
    """The step's record. A row is a chat, or for Whisper (samples, text)."""
    losses, hits, tokens = [], [], 0
    for row in rows:
        if model.config.model_type == "whisper":
            inputs = processor(audio=row[0], text=row[1], sampling_rate=16_000, return_tensors="pt")
            ids = inputs["labels"][0]
            wanted, logits = ids[1:], model(inputs["input_features"], labels=ids[None, 1:]).logits[0]
        else:
            inputs, targets = chat_inputs(processor, row)
            ids = inputs["input_ids"][0]
            wanted, logits = ids[targets], model(**inputs).logits[0, :-1][targets[1:]]
        losses.append(F.cross_entropy(logits, wanted, reduction="none"))
        hits += (logits.argmax(-1) == wanted).tolist()
        tokens += len(ids)
    return {
        "loss": torch.cat(losses).mean(),
        "accuracy": sum(hits) / len(hits),
        "tokens": tokens,
        "target_tokens": len(hits),
    }


def step(model, processor, rows):
    """The record, and the gradient of each parameter that trains."""
    record = scores(model, processor, rows)
    record["loss"].backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
    return record | {"loss": record["loss"].item()}, gradients
