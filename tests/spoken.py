"""Made-up speech, and a step on it in plain transformers and PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from samestep.config.schema.audio import Audio
from samestep.modalities.audio.bestrq import quantizer
from samestep.modalities.audio.clips import read_clip
from samestep.modalities.audio.front_end import FrontEnd

import plain
from families import VOCABULARY

soundfile = pytest.importorskip("soundfile")

START, END = 1, 2
#: Each clip's seconds, and its transcript's ids.
CLIPS = [
    (0.9, [5, 6, 7]),
    (0.02, [9]),
    (1.5, [8, 8, 30, 4, 5, 77]),
    (0.4, []),
    (0.7, [100, 3]),
    (1.1, [41]),
    (0.3, [6, 5]),
]


def words(ids):
    return " ".join(f"w{each}" for each in ids)


def write(folder, clips=CLIPS):
    """A manifest with its audio, and beside it a tokenizer for the tiny models."""
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    records = []
    for at, (seconds, ids) in enumerate(clips):
        rate, draw = (8000, 16000, 22050)[at % 3], np.random.default_rng(at)
        time = np.arange(round(seconds * rate)) / rate
        samples = 0.3 * np.sin(draw.uniform(500, 5000) * time * (1 + time)) + draw.normal(0, 0.02, len(time))
        soundfile.write(folder / (name := f"audio/{at}.{('wav', 'flac')[at % 2]}"), samples, rate)
        records.append({"audio": name, "text": words(ids)})
    (folder / "clips.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    vocabulary = {{START: "<s>", END: "</s>"}.get(each, f"w{each}"): each for each in range(VOCABULARY)}
    core = Tokenizer(models.WordLevel(vocabulary, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder / "words")
    return records


def frames_of(path):
    """tests/modalities/test_audio_features.py checks these."""
    return torch.from_numpy(FrontEnd(Audio()).frames(read_clip(str(path)))[0])


class Recogniser:
    """An export, run through `inputs_embeds` one clip at a time."""

    def __init__(self, export, base=None):
        self.model = plain.load(base or export)
        if base:
            from peft import PeftModel

            self.model = PeftModel.from_pretrained(self.model, export, is_trainable=True).base_model.model
        self.speech = {name: t.requires_grad_() for name, t in load_file(Path(export, "speech.safetensors")).items()}

    def run(self, frames, ids, **options):
        heard = frames @ self.speech["projection.weight"].T + self.speech["projection.bias"]
        embedded = torch.cat([heard, self.model.get_input_embeddings()(torch.tensor(ids, dtype=torch.int64))])
        return self.model(inputs_embeds=embedded[None], use_cache=False, **options)

    def transcribe(self, frames, limit):
        said = [START]
        while len(said) <= limit and (token := int(self.run(frames, said).logits[0, -1].argmax())) != END:
            said.append(token)
        return said[1:]

    def step(self, clips):
        """The loss and the gradients, of (frames, ids) pairs."""
        losses = []
        for frames, ids in clips:
            if "labels.weight" in self.speech:
                self.model.get_input_embeddings().requires_grad_(False)
                projection, codebook = map(torch.from_numpy, quantizer(frames.shape[1]))
                targets = torch.cdist(F.normalize(frames.double() @ projection), codebook).argmin(dim=1)[1:]
                hidden = self.run(frames, [], output_hidden_states=True).hidden_states[-1]
                logits = hidden[0, :-1] @ self.speech["labels.weight"].T
            else:
                logits, targets = self.run(frames, [START, *ids]).logits[0, len(frames) :], torch.tensor([*ids, END])
            losses.append(F.cross_entropy(logits, targets, reduction="none"))
        ((loss := torch.cat(losses).mean()) + self._balancing(clips)).backward()
        weights = dict(self.model.named_parameters()) | {f"speech.{name}": t for name, t in self.speech.items()}
        return loss.item(), {name: weight.grad for name, weight in weights.items() if weight.grad is not None}

    def _balancing(self, clips):
        """As in `plain.imbalance`. Frames count as tokens."""
        config, total, tokens = self.model.config, 0, 0
        if not getattr(config, "router_aux_loss_coef", 0):
            return 0
        for frames, ids in clips:
            logits = torch.stack(self.run(frames, [START, *ids, END], output_router_logits=True).router_logits)
            counts = F.one_hot(logits.topk(config.num_experts_per_tok).indices, logits.shape[-1]).sum(dim=(1, 2))
            total += logits.shape[-1] * (counts * logits.softmax(-1).mean(dim=1)).sum(dim=1).mean()
            tokens += logits.shape[1]
        return config.router_aux_loss_coef * total / tokens
