"""On CUDA, answers are generated and scored, and a reward model leaves the device's memory to training."""

import json

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from samestep import Trainer
from samestep.scoring import reward_model
from samestep.scoring.reward_model import RewardModel

import jobs
from answering import COLORS, chat, chat_model
from nullgpu import launch, workloads


def train_with_a_reward_model(config):
    score, devices = RewardModel.__call__, []

    def watched(self, prompts, answers):
        self._model.register_forward_pre_hook(lambda model, inputs: devices.append(model.device.type))
        values = score(self, prompts, answers)
        devices.append(self._model.device.type)
        return [0.0] * len(values)  # The null GPU computes no values.

    RewardModel.__call__ = watched
    reward_model._BATCH_TOKENS = 1  # so that each answer is a batch, and every rank gets some
    Trainer(config).fit()
    return devices


def write_reward_model(folder):
    base = chat_model(folder)
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(folder / "judge")
    AutoTokenizer.from_pretrained(base).save_pretrained(folder / "judge")


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_record_is_scored_once(tmp_path, ranks):
    launch.run(write_reward_model, tmp_path)
    held_out = tmp_path / "held.jsonl"
    held_out.write_text("".join(json.dumps({"messages": chat(*pair)}) + "\n" for pair in COLORS.items()))
    settings = {"model.tokenizer": "bytes", "model.chat_template": "chatml", "data.eval": str(held_out)}
    settings |= {"eval.scores": ["exact_match", {"model": str(tmp_path / "judge")}], "eval.max_new_tokens": 4}
    config = workloads.config_for(tmp_path / "job", "llama", settings | {"train.length": 2, "layout.compile": False})
    shares = [len(range(rank, len(COLORS), ranks)) for rank in range(ranks)]
    assert launch.run(train_with_a_reward_model, config, ranks=ranks) == [["cuda"] * n + ["cpu"] for n in shares]
    (record,) = jobs.records(config, "eval")
    assert (record["answers"], record["exact_match"], record["judge"]) == (len(COLORS), 0, 0)
    assert jobs.column(config, "reference", "answer") == list(COLORS.values())
