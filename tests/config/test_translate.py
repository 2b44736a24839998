"""`samestep init --from`, and the hints for other trainers' keys."""

import json
import random
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from samestep import InputError
from samestep.cli import app, init
from samestep.config import load_config, syntax, translate
from samestep.config.json_schema import json_schema, keys
from samestep.config.translate import document, training, trl
from samestep.config.translate.keys import table

import jobs

TRL = {"model_name_or_path": "org/model", "dataset_name": "org/data"}
AXOLOTL = {"base_model": "org/model", "datasets": [{"path": "org/data"}], "learning_rate": 1e-4}
LLAMAFACTORY = {"model_name_or_path": "org/model", "stage": "sft"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def translated(given, name="other.yaml", **options):
    return translate.from_file(given, Path(name), **options)


def written(given, *words, to="new.yaml"):
    """The config as `samestep train` reads it from the command's file, and what the command said."""
    Path("other.yaml").write_text(yaml.dump(given))
    result = CliRunner().invoke(app, ["init", to, "--from", "other.yaml", *words], catch_exceptions=False)
    return load_config(to), result.stderr


def test_the_defaults_are_those_of_the_installed_trl():
    from trl import DPOConfig, GRPOConfig, KTOConfig, ModelConfig, RewardConfig, ScriptArguments, SFTConfig

    fields = SFTConfig.__dataclass_fields__ | ModelConfig.__dataclass_fields__ | ScriptArguments.__dataclass_fields__
    differing = {key for key, value in trl.DEFAULTS.items() if fields[key].default != value}
    assert differing == {"output_dir", "bf16", "learning_rate"}  # TRL decides the first two after construction
    configs = {"sft": SFTConfig, "dpo": DPOConfig, "kto": KTOConfig, "reward": RewardConfig, "grpo": GRPOConfig}
    for method, theirs in configs.items():
        assert translated(TRL, method=method).values["optimizer.lr"] == theirs.learning_rate
    assert translated(TRL, method="grpo").values["sampling.max_new_tokens"] == GRPOConfig.max_completion_length


def test_trls_defaults_are_written_out_where_ours_differ():
    config, said = written(TRL)
    assert (config.seed, config.train.batch_size, config.train.length.written) == (42, 8, "3 epochs")
    assert (config.optimizer.lr, config.optimizer.betas, config.optimizer.weight_decay) == (2e-5, (0.9, 0.999), 0)
    assert (config.schedule.kind, config.train.precision) == ("linear", "bf16")
    assert (config.data.seq_len, config.data.train_on, config.data.packing) == (1024, "all", "none")
    assert "trl sft" in said and "--devices" in said
    assert "clip" not in Path("new.yaml").read_text()


@pytest.mark.parametrize(
    ("given", "devices", "rows"),
    [
        (TRL | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}, 8, 64),
        (TRL | {"num_processes": 4}, None, 32),
        (TRL | {"num_generations": 4, "per_device_train_batch_size": 16}, 2, 8),  # theirs counts samples
        (AXOLOTL | {"micro_batch_size": 3, "tensor_parallel_size": 2}, 8, 12),
        (AXOLOTL | {"micro_batch_size": 2, "batch_size": 6, "dp_shard_size": 4}, None, 24),
        (LLAMAFACTORY | {"gradient_accumulation_steps": 2}, None, 16),
    ],
)
def test_the_batch_size_is_global(given, devices, rows):
    assert translated(given, devices=devices).values["train.batch_size"] == rows


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (TRL | {"max_steps": 50, "num_train_epochs": 2}, {"train.length": 50}),
        (TRL | {"warmup_steps": 0.1, "save_steps": 0.25}, {"schedule.warmup": "10%", "checkpoint.every": "25%"}),
        (TRL | {"max_grad_norm": 0, "save_strategy": False}, {"optimizer.clip": None, "checkpoint.every": None}),
        (TRL | {"bf16": False, "tf32": True}, {"train.precision": "tf32"}),
        (TRL | {"fp16": True, "assistant_only_loss": True}, {"train.precision": "fp16", "data.train_on": "answers"}),
        (
            TRL | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 2e-6}},
            {"schedule.kind": "cosine", "schedule.floor": 0.1},
        ),
        (
            TRL | {"use_peft": True, "load_in_4bit": True, "lora_modules_to_save": ["lm_head"]},
            {"model.lora.dropout": 0.05, "model.quantize": "nf4", "model.keep_trainable": ["*lm_head.*"]},
        ),
        (
            TRL | {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "eval_loss"},
            {"eval.every": 10, "eval.export_best": "best", "data.eval": [{"dataset": "org/data", "split": "test"}]},
        ),
        (
            TRL | {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]},
            {"objective.kind": "dpo", "objective.beta": 0.3, "objective.sft_weight": 0.2},
        ),
        (
            TRL | {"reward_funcs": ["accuracy_reward", "my.short"], "reward_weights": [1, 0.5], "beta": 0.04},
            {
                "objective.rewards": [{"scorer": "trl.rewards:accuracy_reward"}, {"scorer": "my:short", "weight": 0.5}],
                "objective.kl_weight": 0.04,
            },
        ),
        (
            TRL | {"teacher_model_name_or_path": "org/large"},
            {"objective.teacher": "org/large", "objective.divergence": "reverse", "objective.on_policy": True},
        ),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2}, {"objective.loss": "orpo", "objective.beta": 0.2}),
        (AXOLOTL | {"rl": "kto", "kto_desirable_weight": 0.2}, {"objective.desirable_weight": 0.2}),
        (AXOLOTL | {"rl": "grpo", "trl": {"num_generations": 4}}, {"objective.group_size": 4}),
        (AXOLOTL | {"val_set_size": 0.1, "evals_per_epoch": 4}, {"data.eval": 0.1, "eval.every": "0.25 epochs"}),
        (AXOLOTL | {"special_tokens": {"eos_token": "<e>"}}, {"model.eos_token": "<e>", "schedule.warmup": "3%"}),
        (
            AXOLOTL | {"adapter": "lora", "lora_target_modules": r"model.text.layers.[\d]+.(mlp|attn).(up|q)_proj"},
            {"model.lora.targets": ["model.text.layers.*.up_proj", "model.text.layers.*.q_proj"]},
        ),
        (
            AXOLOTL | {"unfrozen_parameters": ["^lm_head.weight$", "model.norm"]},
            {"model.freeze": ["*"], "model.keep_trainable": ["lm_head.weight", "model.norm*"]},
        ),
        (
            AXOLOTL | {"datasets": [{"path": "a/b", "split": "train[:100]", "field_messages": "chat"}]},
            {"data.train": [{"dataset": "a/b", "split": "train", "max_records": 100, "columns": {"messages": "chat"}}]},
        ),
        (AXOLOTL | {"datasets": [{"path": "a.txt", "type": "completion"}]}, {"data.overlong": "split"}),
        (AXOLOTL | {"max_steps": 20_000}, {"schedule.warmup": 100}),
        (AXOLOTL | {"cosine_min_lr_ratio": 0.1, "cosine_constant_lr_ratio": 0.8}, {"schedule.decay_end": "80%"}),
        (
            TRL | {"datasets": [{"path": "json", "data_files": {"train": "a.json", "test": "b.json"}}]},
            {"data.train": [{"path": "a.json"}]},
        ),
        (LLAMAFACTORY | {"lora_rank": 4}, {"model.lora.rank": 4, "model.lora.alpha": 8}),
        (LLAMAFACTORY | {"stage": "pt"}, {"data.packing": "concat"}),
        (LLAMAFACTORY | {"stage": "rm"}, {"objective.kind": "reward"}),
        (LLAMAFACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {"objective.beta": 0.1, "objective.margin": 0.5}),
        (LLAMAFACTORY | {"finetuning_type": "freeze"}, {"model.keep_trainable": ["last 2 layers"]}),
    ],
)
def test_values_are_converted(given, expected):
    translation = translated(given)
    assert {key: translation.values.get(key, "absent") for key in expected} == expected
    assert translation.unsupported == {}
    load_config(translation.config)


def test_llama_factorys_datasets_come_from_their_description(write):
    pairs = {"hf_hub_url": "org/pairs", "columns": {"prompt": "question", "chosen": "chosen", "rejected": "bad"}}
    write("data/dataset_info.json", json.dumps({"local": {"file_name": "a.json", "num_samples": 5}, "pairs": pairs}))
    config, _ = written(LLAMAFACTORY | {"dataset": "local, pairs"}, to="elsewhere/new.yaml")
    local, remote = config.data.train
    assert (local.path, local.max_records) == (str(Path("data/a.json").absolute()), 5)
    assert (remote.dataset, remote.columns) == ("org/pairs", {"instruction": "question", "rejected": "bad"})
    assert "'unknown'" in translated(LLAMAFACTORY | {"dataset": "local,unknown"}).unsupported["dataset"]


@pytest.mark.parametrize("seed", range(40))
def test_every_key_is_accounted_for_or_the_config_is_refused(seed):
    draw = random.Random(seed)
    related = [key for names in table("related").values() for key in names]
    known = [*table("aliases"), *table("renamed"), *training.DEFAULTS, *related, "a: b\nc"]
    values = [None, True, False, 0, 2, 0.5, "", "epoch", "1e-4", "no", "a: b # c\nd", ["x"], [], {"k": 1}]
    for _ in range(20):
        given = {key: draw.choice(values) for key in draw.sample(known, 4)} | draw.choice([TRL, AXOLOTL, LLAMAFACTORY])
        try:
            translation = translated(given)
            load_config(translation.config, has_eval=True)
        except InputError:
            continue
        carried = {key for origins in translation.origins.values() for key in origins}
        named = carried | translation.needless.keys() | translation.unsupported.keys()
        assert [key for key in given if not any(name.startswith(key) for name in named)] == []
        assert syntax.parse(document.to_text(translation, translation.config)) == translation.config


def test_unsupported_keys_are_named_and_secrets_are_not_copied():
    given = AXOLOTL | {"neftune_noise_alpha": 5, "hub_token": "hush", "optimizer": "lion_8bit", "flash_attention": True}
    _, said = written(given)
    unsupported, _, needless = Path("new.yaml").read_text().partition("# Not supported:")[2].partition("# Not needed:")
    assert all(word in unsupported and word in said for word in ("neftune_noise_alpha", "lion_8bit"))
    assert "flash_attention" in needless and "hub_token" in needless
    assert "hush" not in Path("new.yaml").read_text() + said


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (LLAMAFACTORY | {"stage": "ppo"}, "no training method 'ppo'"),
        (TRL | {"beta": 0.1, "loss_type": "hinge"}, "no preference loss hinge"),
        (TRL | {"per_device_train_batch_size": "many"}, "per_device_train_batch_size = 'many'"),
        ({"model": {"name": "org/model"}}, "not a config of TRL"),
    ],
)
def test_what_cannot_be_translated_writes_nothing(given, message):
    Path("other.yaml").write_text(yaml.dump(given))
    with pytest.raises(InputError, match=message):
        init.command(Path("new.yaml"), other=Path("other.yaml"))
    assert not Path("new.yaml").exists()


def test_a_config_that_truncates_nothing_still_truncates_nothing():
    translation = translated(TRL | {"max_length": None})
    assert load_config(translation.config).data.overlong == "error" and "max_length" in translation.unsupported


def test_the_name_of_a_trl_config_tells_its_method():
    assert translated(TRL | {"beta": 0.1}, "kto_config.yaml").values["objective.kind"] == "kto"
    with pytest.raises(InputError, match="no training method 'rloo'"):
        translated(TRL | {"reward_funcs": ["accuracy_reward"]}, "rloo_config.yaml")


def test_a_translated_config_trains(model_of):
    given = {
        "base_model": model_of("llama"), "datasets": [{"path": "ids.jsonl"}], "adapter": "lora", "lora_r": 2,
        "lora_target_linear": True, "micro_batch_size": 2, "gradient_accumulation_steps": 2, "num_epochs": 6,
        "learning_rate": 0.02, "sequence_len": 16, "output_dir": "./out", "use_cpu": True,
    }  # fmt: skip
    Path("ids.jsonl").write_text('{"input_ids": [3, 4, 5, 6, 7]}\n' * 4)
    written(given)
    jobs.forked_command("train", Path("new.yaml").absolute())
    losses = jobs.column({"output": "out"}, "loss")
    assert len(losses) == 6 and losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("config", "hint"),
    [
        ({"sequence_len": 512}, "did you mean data.seq_len"),
        ({"data": {"cutoff_len": 512}}, "did you mean data.seq_len"),
        ({"model": {"lora": {"r": 8}}}, "did you mean model.lora.rank"),
        ({"objective": {"kind": "grpo", "num_generations": 4}}, "did you mean objective.group_size"),
        ({"gradient_accumulation_steps": 4}, "train.batch_size. That is the global batch, so multiply"),
        ({"eval": {"batch_size": 4}}, "did you mean eval.micro_batch_tokens"),
        ({"pad_to_sequence_len": True}, "not needed, because samestep computes no padding"),
    ],
)
def test_another_trainers_key_gets_ours_as_its_hint(config, hint):
    with pytest.raises(InputError, match=hint):
        load_config(config)


def test_another_trainers_file_gets_one_message():
    Path("my config.yaml").write_text(yaml.dump(AXOLOTL))
    with pytest.raises(InputError, match=r"config of Axolotl.*--from 'my config.yaml'$"):
        load_config("my config.yaml")


def test_the_table_names_only_keys_that_we_have():
    assert {*table("renamed").values(), *table("related")} - {key for key, _, _ in keys(json_schema())} == {
        "model.overrides.router_aux_loss_coef"
    }
