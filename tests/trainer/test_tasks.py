"""`eval.tasks`, against lm-eval's own model class."""

import json
import random

import pytest
import yaml
from tokenizers import processors
from transformers import AutoTokenizer

from samestep.errors import InputError, RunError

import jobs
import plain
from answering import COLORS, chat_model, greedy

pytest.importorskip("lm_eval")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer adds a BOS token, and a task of each kind."""
    folder = tmp_path_factory.mktemp("tasks")
    tokenizer = AutoTokenizer.from_pretrained(model := chat_model(folder))
    bos = tokenizer.bos_token, tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    tokenizer.save_pretrained(model)
    draw, colors = random.Random(0), list(COLORS.values())
    with (folder / "docs.jsonl").open("w") as file:
        for label, thing in enumerate(COLORS):
            text = " ".join(draw.choices(colors, k=1 + 12 * label))
            continued = greedy(model, thing, 4) if label % 2 else "no"
            print(
                json.dumps({"thing": thing, "colors": colors, "label": label, "text": text, "next": continued}),
                file=file,
            )
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "thing"}
    common["dataset_kwargs"] = {"data_files": {"test": str(folder / "docs.jsonl")}, "cache_dir": str(folder / "cache")}
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "colors",
            "doc_to_target": "label",
            "num_fewshot": 2,
        },
        "ending": {"output_type": "loglikelihood", "doc_to_target": " {{colors[label]}}"},
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "free": {
            "output_type": "generate_until",
            "doc_to_target": "next",
            "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 4},
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | {"task": name} | task))
    return folder


def config_for(setup, folder, **settings):
    tasks = sorted(map(str, folder.glob("*.yaml")))
    return setup(plain.documents([9, 20]), **{"model__name": str(folder / "llama"), "eval__tasks": tasks} | settings)


@pytest.fixture(scope="module")
def expected(folder):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, manager = HFLM(str(folder / "llama"), device="cpu"), TaskManager(include_defaults=False)
    loaded = manager.load(sorted(map(str, folder.glob("*.yaml"))))
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(1234)
    results = lm_eval.evaluate(model, loaded, bootstrap_iters=0)["results"]
    return {
        name: {key[:-5]: value for key, value in values.items() if key.endswith(",none") and "stderr" not in key}
        for name, values in results.items()
    }


@pytest.mark.parametrize("axis", [None, "pipeline", *map(jobs.slow, ["shard", "tensor", "context"])])
def test_every_kind_of_task_gives_the_metrics_of_hflm(setup, folder, expected, axis):
    records = jobs.evaluate(config_for(setup, folder, **{f"layout__{axis}": 2} if axis else {}), 2 if axis else 1)
    assert expected["free"] == {"exact_match": 3 / 7}
    assert {record["set"] for record in records} == expected.keys()
    for record in records:
        metrics = {key: value for key, value in record.items() if key not in ("kind", "step", "set")}
        assert metrics == pytest.approx(expected[record["set"]], rel=1e-4), record["set"]


def test_tasks_choose_the_best_step_and_training_does_not_notice_them(setup, folder):
    common = {"train__length": 2, "model__overrides": {"attention_dropout": 0.5}, "eval__every": 1}
    rule = {"metric": "perplexity", "sets": "ending"}
    config = config_for(setup, folder, eval__tasks=str(folder / "ending.yaml"), eval__best={"a": rule}, **common)
    state = jobs.fit(config)
    assert state.best["a"]["value"] == min(jobs.column(config, "perplexity", "eval"))
    jobs.fit(without := config_for(setup, folder, eval__tasks=[], output="without", **common))
    jobs.assert_identical(jobs.stored(config), jobs.stored(without))


def test_a_bad_task_is_named(setup, folder, write):
    with pytest.raises(InputError, match=r"cannot load .*absent\.yaml"):
        jobs.fit(config_for(setup, folder, eval__tasks="absent.yaml"))
    rule = {"a": {"metric": "acc_nrom", "mode": "max"}}
    with pytest.raises(InputError, match="did you mean acc_norm"):
        jobs.fit(config_for(setup, folder, eval__tasks=str(folder / "choice.yaml"), eval__best=rule))
    endless = (folder / "free.yaml").read_text().replace("max_gen_toks: 4", "max_gen_toks: 1000000")
    with pytest.raises(RunError, match="free generates more tokens"):
        jobs.evaluate(config_for(setup, folder, eval__tasks=write("endless.yaml", endless)))
