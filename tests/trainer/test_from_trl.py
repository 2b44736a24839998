"""A script for TRL's SFTTrainer, before and after the change that docs/python.md shows."""

import re
from pathlib import Path

import pytest
import transformers

import samestep
from samestep.config.translate import from_arguments

import jobs
from answering import chat, chat_model

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
SCRIPT = """
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer
import samestep

torch.manual_seed(0)
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear")) if lora else model
dataset = Dataset.from_list(records)
args = SFTConfig(
    output, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2, learning_rate=1e-3,
    logging_steps=1, bf16=False, use_cpu=True, save_strategy="no",
)
"""
TURNS = [chat(f"What is {n} and {n}?", f"It is {2 * n}." * n) for n in range(1, 5)]
RECORDS = {
    "chats": [{"messages": turns} for turns in TURNS],
    "completions": [{"prompt": turns[0]["content"], "completion": turns[1]["content"]} for turns in TURNS],
    "texts": [{"text": turns[1]["content"]} for turns in TURNS],
}


@pytest.mark.parametrize(("form", "lora"), [("chats", False), ("completions", True), jobs.slow("texts", False)])
def test_the_changed_script_has_the_same_losses(tmp_path, form, lora):
    (changes,) = re.findall(r"(?s)```diff\n(.*?)```", MANUAL.read_text())
    before, after = ("\n".join(line[1:] for line in changes.splitlines() if line[0] == sign) for sign in "-+")
    given = {"name": chat_model(tmp_path), "records": RECORDS[form], "lora": lora}
    exec(SCRIPT + before, theirs := given | {"output": str(tmp_path / "trl")})
    exec(SCRIPT + after, ours := given | {"output": str(tmp_path / "ours")})
    losses = [entry["loss"] for entry in theirs["trainer"].state.log_history if "loss" in entry]
    assert jobs.column(ours, "loss") == pytest.approx(losses, rel=1e-5) and len(losses) == 2


def test_grpos_config_weighs_the_reward_functions(tmp_path):
    from trl import GRPOConfig

    args = GRPOConfig(tmp_path / "run", use_cpu=True, bf16=False, num_generations=4, reward_weights=[2.0, 0.5])
    parts = {"model": chat_model(tmp_path), "train_data": [{"prompt": "Hi"}], "rewards": [lambda **_: [], "number"]}
    config = samestep.Trainer(args, **parts).config
    assert {scorer.field: scorer.weight for scorer in config.objective.rewards} == {"lambda": 2.0, "number": 0.5}
    assert (config.objective.group_size, config.train.batch_size) == (4, 2)


def test_fields_that_a_config_derives_are_not_named(tmp_path):
    from trl import GRPOConfig, SFTConfig

    for kind in (transformers.TrainingArguments, SFTConfig, GRPOConfig):
        translation = from_arguments(kind(tmp_path, use_cpu=True), 1)
        assert not translation.unsupported and not translation.needless
    translation = from_arguments(GRPOConfig(tmp_path, use_cpu=True, generation_batch_size=24, pad_to_multiple_of=8), 1)
    assert translation.config["objective"]["steps_per_round"] == 3
    assert [*translation.unsupported, *translation.needless] == ["pad_to_multiple_of"]


def test_training_arguments_name_what_is_not_carried_over(tmp_path, capfd):
    args = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, warmup_steps=3, neftune_noise_alpha=5)
    config = samestep.Trainer(args, model=chat_model(tmp_path), train_data=RECORDS["chats"]).config
    assert (config.optimizer.lr, config.schedule.warmup.written, config.seed) == (5e-5, 3, 42)
    assert re.search(r"not carried over:\s+neftune_noise_alpha", capfd.readouterr().err)
