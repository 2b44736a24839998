"""Tiny sequence classifiers, and their scores in plain transformers, with each document alone."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import families
import jobs

WORDS = [f"w{number}" for number in range(40)]
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = {**_SHAPE, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 50}
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "dropout": 0.0, "attention_dropout": 0.0}
    | {"seq_classif_dropout": 0.0},
    "modernbert": {**_SHAPE, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
}


def word_tokenizer(encoder):
    """A token for each of WORDS. A decoder's tokenizer adds no special token, and pads with its EOS, on the left."""
    special = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"] if encoder else ["[EOS]", "[UNK]"]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(special + WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_special_tokens(special)
    if not encoder:
        tokens = {"eos_token": "[EOS]", "pad_token": "[EOS]", "unk_token": "[UNK]", "padding_side": "left"}
        return PreTrainedTokenizerFast(tokenizer_object=core, **tokens)
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1"
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 2), ("[SEP]", 3)])
    tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep")}
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **tokens)


def folder_of(root, family, labels=None, **fields):
    """A model with a tokenizer: a classifier if there are `labels`, and otherwise a language model."""
    if family in ENCODERS:
        config = AutoConfig.for_model(family, vocab_size=families.VOCABULARY, pad_token_id=1, **ENCODERS[family])
    else:
        config = families.config_of(family)
    config.update(fields)
    torch.manual_seed(0)
    if labels is not None:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: at for at, name in enumerate(labels)}
        model = AutoModelForSequenceClassification.from_config(config)
    else:
        model = AutoModelForMaskedLM.from_config(config) if family in ENCODERS else families.make(family)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    folder = root / f"{family}-{len(labels or ())}"
    model.save_pretrained(folder)
    word_tokenizer(family in ENCODERS).save_pretrained(folder)
    return str(folder)


def text(draw, most=20):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def labeled(labels, seed=0):
    """A text for each label. The first is a single word, and the second ends with a decoder's pad token."""
    draw = random.Random(seed)
    texts = ["w3", "w1 w2 [EOS]", *(text(draw) for _ in labels[2:])]
    return [{"text": content, "label": label} for content, label in zip(texts, labels, strict=True)]


def load(folder, **options):
    eager = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForSequenceClassification.from_pretrained(folder, **eager, **options)


def scores(model, encodings):
    """A decoder is read at its last token, whichever that is."""
    rows = []
    for encoding in encodings:
        inputs = {name: torch.tensor([values]) for name, values in encoding.items()}
        if model.config.model_type in ENCODERS:
            rows.append(model(**inputs).logits[0])
        else:
            rows.append(model.score(model.base_model(inputs["input_ids"], use_cache=False).last_hidden_state[0, -1]))
    return torch.stack(rows)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def with_objective(config, kind, folder, **keys):
    config["model"]["name"], config["objective"] = folder, {"kind": kind, **keys}
    return config


def initial_weights(config, ranks=1):
    return jobs.on_ranks(ranks, _saved, config) and jobs.stored(config, "model/")


def _saved(config):
    return jobs.Trainer(config).save()
