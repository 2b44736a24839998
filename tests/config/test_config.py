import random
from fractions import Fraction
from pathlib import Path

import pytest

from samestep import InputError
from samestep.config import Duration, load_config
from samestep.config.duration import parse_seconds
from samestep.config.load import to_yaml

ROOT = Path(__file__).parents[2]


def test_numbers_are_numbers_in_every_format(write):
    files = {
        "a.yaml": "optimizer: {lr: 1e-5}\nmodel:\n  overrides: {eps: 1e-6}\nlog:\n",
        "a.json": '{"optimizer": {"lr": 1e-5}, "model": {"overrides": {"eps": 1e-6}}}',
        "a.toml": "optimizer.lr = 1e-5\n[model.overrides]\neps = 1e-6",
    }
    configs = [load_config(write(name, text)) for name, text in files.items()]
    configs.append(load_config(None, ["optimizer.lr=1e-5", "model.overrides.eps=1e-6"]))
    assert [(c.optimizer.lr, c.model.overrides) for c in configs] == [(1e-5, {"eps": 1e-6})] * 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\ndata:\n  seq_len: 8\n  seq_len: 9", "line 4: the key seq_len is given twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "the key seed is given twice"),
        ("a.toml", "seed = 1\nseed = 2\n", "line 2"),
        ("a.yaml", "data: [1", "a.yaml, line 1"),
        ("a.yaml", "- 1", "a mapping"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("a.yaml", "optimizer.lr: 1", "written as nested keys"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(write, name, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(name, text))


def test_every_wrong_key_is_named_with_its_value_and_a_hint():
    wrong = {
        "optimzer.lr=1": "optimzer = {'lr': 1}: unknown key; did you mean optimizer?",
        "data.seqlen=64": "data.seqlen = 64: unknown key; did you mean data.seq_len?",
        "train.lr=0.1": "train.lr = 0.1: unknown key; did you mean optimizer.lr?",
        "learning_rate=0.1": "learning_rate = 0.1: unknown key; did you mean optimizer.lr?",
        "schedule.kind=cosin": "schedule.kind = 'cosin': should be 'cosine', 'linear', 'sqrt' or 'constant'; "
        "did you mean cosine?",
        "train.batch_size=true": "train.batch_size = True: should be a number",
        "layout.shard=0": "layout.shard = 0: should be greater than or equal to 1 or 'auto'",
        "train.length=3 epocs": "train.length = '3 epocs': unknown unit epocs; did you mean epochs?",
        "schedule.warmup=5 minutes": "schedule.warmup = '5 minutes': cannot be given in wall time",
        "checkpoint.every=0": "checkpoint.every = 0: should be above 0; null means never",
        "data.eval=[{path: a, nam: b}]": "data.eval.0.nam = 'b': unknown key; did you mean name?",
        "log=3": "log = 3: should be a section of keys",
    }
    with pytest.raises(InputError) as error:
        load_config(None, list(wrong), needs=["output"])
    lines = {line.strip() for line in str(error.value).splitlines()[1:]}
    assert lines == {*wrong.values(), "output is missing; set it like output=runs/first"}


def test_the_role_reference_points_to_completion():
    with pytest.raises(InputError, match=r"data.columns.reference: .*\{completion: COLUMN\}"):
        load_config({"data": {"columns": {"reference": "truth"}}})


def test_a_row_must_fit_a_micro_batch():
    with pytest.raises(InputError, match=r"\n  layout.micro_batch_tokens = 8 should be at least data.seq_len = 9$"):
        load_config(None, ["layout.micro_batch_tokens=8", "data.seq_len=9"])


def test_paths_start_at_the_file_or_at_the_working_folder(write, tmp_path, monkeypatch):
    write("conf/tiny/config.json", "{}")
    file = write(
        "conf/a.yaml", "output: ../out\nmodel: {name: tiny, tokenizer: org/name}\ndata: {train: [{path: a.txt}]}"
    )
    monkeypatch.chdir(tmp_path)
    config = load_config(file, ["data.eval=*.txt", "data.test=b #1.txt"])
    assert (config.output, config.model.name) == (f"{tmp_path}/out", f"{tmp_path}/conf/tiny")
    assert config.model.tokenizer == "org/name"
    paths = [sources[0].path for sources in (config.data.train, config.data.eval, config.data.test)]
    assert paths == [f"{tmp_path}/conf/a.txt", f"{tmp_path}/*.txt", f"{tmp_path}/b #1.txt"]
    assert load_config(write("elsewhere/saved.yaml", to_yaml(config))) == config


def test_durations_parse_in_every_unit_and_round_trip():
    draw = random.Random(0)
    for _ in range(300):
        number, (letter, size) = (
            draw.randrange(1, 999),
            draw.choice([("", 1), ("k", 10**3), ("M", 10**6), ("e9", 10**9)]),
        )
        unit = draw.choice(["step", "row", "token", "epoch"])
        duration = Duration.parse(f"{number}{letter} {unit}{draw.choice(['', 's'])}")
        assert (duration.amount, duration.unit) == (number * size, unit + "s")
        assert Duration.parse(duration.written) == duration
    forms = {500: (500, "steps"), 1e3: (1000, "steps"), "2B tokens": (2 * 10**9, "tokens"), "1.5k": (1500, "steps")}
    forms |= {"2.5%": (Fraction(5, 2), "percent"), "30 minutes": (1800, "seconds"), "5tokens": (5, "tokens")}
    assert {form: (d.amount, d.unit) for form in forms for d in [Duration.parse(form)]} == forms
    for bad in (0.03, -1, True, "", "tokens", "30m", "101%", "1 2", "1.5 rows", "nan", "1__0x"):
        with pytest.raises(ValueError):
            Duration.parse(bad)
    assert [parse_seconds(text) for text in ("3h50m", "90s", "1d", "2 hours")] == [13800, 90, 86400, 7200]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(example):
    assert load_config(example, needs=["model.name", "data.train", "output"]).output.startswith(str(ROOT / "runs"))
