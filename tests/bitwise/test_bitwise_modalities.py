"""`train.bitwise` with speech, images, an encoder-decoder and a user's module."""

import encoder_decoders
import pytest
import same_bits
import torch
from same_bits import assert_same_on, configure
from torch import nn

from samestep import InputError, Trainer

import jobs
import media_models

slow = pytest.mark.slow
THREE = {"shard": 3, "recompute": "full"}


@slow
@pytest.mark.parametrize("kind", ["lm", "bestrq"])
def test_speech_with_augmentation(setup, tmp_path, kind):
    import spoken

    spoken.write(tmp_path)
    clips, audio = str(tmp_path / "clips.jsonl"), {"speeds": [0.8, 1.2], "spec_augment": {"time_share": 0.2}}
    settings = {"data__train": clips, "data__eval": clips, "data__audio": audio, "train__batch_size": 5}
    config = configure(setup, objective__kind=kind, model__tokenizer=str(tmp_path / "words"), **settings)
    assert_same_on(config, THREE, threads=2)


@slow
def test_a_tower_that_only_some_micro_batches_and_steps_use(setup, tmp_path):
    pytest.importorskip("PIL")
    media_models.picture(0).save(tmp_path / "0.png")
    records = [{"prompt": "Who" + "?" * n, "completion": "Me", "image": None if n % 5 else "0.png"} for n in range(9)]
    settings = {"model__name": media_models.folder_of("llava", tmp_path), "data__seq_len": 512, "data__packing": "auto"}
    settings |= {"train__batch_size": 3, "train__micro_batch_rows": 1, "data__shuffle": False}
    assert_same_on(configure(setup, documents=records, **settings), {"shard": 2}, {"replicate": 4})


@slow
def test_whisper_whose_blocks_all_read_the_encoders_output(setup, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for number in range(5):
        soundfile.write(tmp_path / f"{number}.wav", media_models.sound(number, 0.5), 16_000, "FLOAT")
    records = [{"audio": f"{number}.wav", "text": "la" * (number + 1)} for number in range(5)]
    settings = {"model__name": media_models.folder_of("whisper", tmp_path), "data__packing": "auto"}
    settings |= {"model__init": "random", "model__overrides": {"decoder_layers": 3}}
    assert_same_on(configure(setup, documents=records, data__seq_len="auto", train__batch_size=5, **settings), THREE)


@slow
def test_an_encoder_decoder(setup, tmp_path):
    records = [{"prompt": "Count to " + "9" * n, "completion": "1 2 3 " * (n % 4 + 1)} for n in range(11)]
    settings = {"model__name": encoder_decoders.folder_of("t5", tmp_path), "model__overrides": {"dropout_rate": 0.1}}
    assert_same_on(configure(setup, documents=records, **settings), THREE)


class Regression(nn.Module):
    def __init__(self, last=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Tanh(), last(7), nn.Linear(7, 1))
        self.scale, self.rare = nn.Parameter(torch.tensor(1.0)), nn.Linear(5, 1)

    def forward(self, inputs):
        return self.layers(inputs) * self.scale + (self.rare(inputs) if inputs.max() > 2.5 else 0)


class Counting(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        return hidden + self.calls.add_(1).item()


def _noisy(items):
    return torch.stack(items) + 0.01 * torch.randn(len(items), 5)


def _losses(model, batch):
    errors = model(batch)[:, 0] - batch.sum(dim=1)
    return {"square": errors.square().sum(), "absolute": errors.abs().sum()}


def _counts(batch):
    return {"square": len(batch), "absolute": batch.abs().sum()}


def _fit_module(config, last=nn.Identity):
    items = list(torch.randn(45, 5, generator=torch.Generator().manual_seed(0)))
    parts = {"train_data": items, "eval_data": items[:20], "collate": _noisy, "loss": _losses, "count": _counts}
    (trainer := Trainer(config, model=Regression(last), **parts)).fit()
    assert trainer.replay()


@pytest.fixture
def module_config(tmp_path):
    train = {"bitwise": True, "batch_size": 15, "micro_batch_rows": 3, "length": 3}
    others = {"layout": {"device": "cpu"}, "log": {"to": []}, "checkpoint": {"every": 2}}
    return {"output": str(tmp_path / "run"), "train": train, **others}


def test_a_users_module_with_dropout_a_branch_and_a_random_collate_function(module_config):
    _fit_module(module_config)
    jobs.on_ranks(4, _fit_module, other := same_bits.on_layout(module_config, {"replicate": 2, "shard": 2}))
    same_bits.assert_same(other, module_config)


@pytest.mark.parametrize(("layer", "cause"), [(nn.BatchNorm1d, "BatchNorm1d"), (Counting, "changes layers.3.calls")])
def test_a_module_that_remembers_earlier_micro_batches_is_refused(module_config, layer, cause):
    with pytest.raises(InputError, match=f"train.bitwise does not work with .*{cause}"):
        _fit_module(module_config, layer)
