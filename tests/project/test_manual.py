"""The manual, the examples and the schema for editors agree with the code."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator
from typer.main import get_command
from typer.testing import CliRunner

import samestep
from samestep import InputError
from samestep.cli import app, init
from samestep.config import load_config
from samestep.config.json_schema import json_schema, keys
from samestep.config.load import to_yaml
from samestep.config.translate.keys import our_key

import jobs

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")])
EXAMPLES = sorted(ROOT.glob("examples/**/*.yaml"))
VALUES = [
    None, True, "yes", "Off", 0, 1, 2, -1, 1e3, 0.5, 1.5, "1e-4", "1e3", "1_000", "16", "", "auto", "word", "a.jsonl",
    "2B tokens", "1e6 Rows", "1.5k", "3 epochs", "1 epoch", "5%", "30 minutes", "3 epocs", "tensorboard", "epoch",
    [], ["a"], [1, 2], ["0.9", "1e-2"], {}, {"path": "a"}, ["a", {"path": "b"}], {"match": "a"}, {"length": "5%"},
    [{"train": "a", "length": "1 epoch"}], {"a": {"patience": 2}}, {"prompt": "q"}, {"a": None},
]  # fmt: skip


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def test_the_config_page_is_what_the_schema_gives():
    writer = runpy.run_path(str(ROOT / "docs" / "write_config.py"))
    assert writer["page"]() == writer["PAGE"].read_text(), "run python docs/write_config.py"


def test_the_manual_has_at_most_30000_words():
    """Counts as `cat README.md docs/*.md | wc -w` does."""
    words = {page.name: len(page.read_text().split()) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    assert sum(words.values()) <= 30_000, words


def test_the_json_schema_accepts_all_that_the_loader_does():
    schema = json_schema()
    Draft202012Validator.check_schema(schema)
    editor, accepted = Draft202012Validator(schema), set()
    plain = [key for key, _, _ in keys(schema) if not re.search(r"\[|[A-Z]", key) and key != "plugins"]
    for key in plain:
        for value in VALUES:
            config = value
            for part in reversed(key.split(".")):
                config = {part: config}
            try:
                load_config(config, has_eval=True)
            except InputError:
                continue
            assert editor.is_valid(config), config
            accepted.add(key)
    assert len(accepted) > 0.85 * len(plain)
    for example in EXAMPLES:  # PyYAML, like some editors, reads 1e-4 as text
        editor.validate(yaml.safe_load(example.read_text()))
        editor.validate(yaml.safe_load(to_yaml(load_config(example))))
    for wrong in (
        "{optimiser: {}}", "optimizer: {lr: fast}", "optimizer: {lr: -1}", "train: {length: 5%}", "train: {length: 0}",
        "schedule: {warmup: 5 minutes}", "data: {packing: al}", "data: {train: [{pth: a}]}", "data: {shuffle: maybe}",
        "data: {columns: {question: a}}", "train: {batch_size: true}", "eval: {best: {a: {mode: up}}}",
    ):  # fmt: skip
        assert not editor.is_valid(yaml.safe_load(wrong)), wrong


def test_init_writes_a_config_that_trains_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = CliRunner().invoke(app, ["init"]).stdout
    assert text == Path("config.yaml").read_text()
    schema = json.loads(Path(re.search(r"\$schema=(\S+)", text)[1]).read_text())
    assert schema == json.loads(CliRunner().invoke(app, ["init", "--schema"]).stdout)
    Path("all.yaml").write_text(re.sub(r"(?m)^  # (\w+:)", r"  \1", text))
    Draft202012Validator(schema).validate(yaml.safe_load(Path("all.yaml").read_text()))
    assert load_config("all.yaml").model.lora.rank == 16
    for name, message in (("all.yaml", "is there already"), ("a.toml", "should end in"), ("all.yaml/a.yaml", "cannot")):
        with pytest.raises(InputError, match=message):
            init.command(Path(name))
    assert trains("config.yaml", tmp_path, *TINY, f"data.train={ROOT}/examples/chats.jsonl")


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"samestep {samestep.__version__}\n"
    assert f'version = "{samestep.__version__}"' in (ROOT / "pyproject.toml").read_text()


TINY = f"model.name={ROOT}/examples/demo/model", "model.init=random", "model.tokenizer=bytes"


def trains(example, folder, *overrides):
    short = f"output={folder}/run", "train.length=2", "train.batch_size=2", "layout.device=cpu", "log.to=[]"
    state = samestep.Trainer(
        load_config(example, [*short, "eval.max_rows=2", "eval.sample_tokens=2", *overrides])
    ).fit()
    learnt = all(loss > 0 for loss in jobs.column({"output": folder / "run"}, "loss"))
    return state.step == 2 and learnt and (folder / "run" / "model" / "README.md").exists()


@pytest.mark.parametrize("name", ["finetune", "lora", "qlora", "bf16-weights", "preferences"])
def test_the_fine_tuning_examples_run_on_a_tiny_model(name, tmp_path):
    assert trains(ROOT / "examples" / f"{name}.yaml", tmp_path, *TINY)


def test_the_grpo_example_runs_on_a_tiny_model(tmp_path):
    short = f"output={tmp_path}/run", "train.length=1", "eval.max_rows=2", "layout.device=cpu", "log.to=[]"
    assert samestep.Trainer(load_config(ROOT / "examples" / "grpo.yaml", [*short, *TINY])).fit().finished
    assert jobs.column({"output": tmp_path / "run"}, "reward/starts_right") == [0]
    assert "sampling:\n  max_new_tokens: 5" in (tmp_path / "run" / "model" / "README.md").read_text()


def test_the_hybrid_example_runs_packed_on_a_tiny_model(tmp_path, model_of):
    tiny = f"model.name={model_of('qwen3_5_text')}", "model.overrides.vocab_size=258", *TINY[1:]
    assert trains(ROOT / "examples" / "hybrid.yaml", tmp_path, *tiny)
    assert "Kernels: no padding" in jobs.said({"output": tmp_path / "run"})


@pytest.mark.parametrize("name", ["demo/demo", "pretrain/llama-135m", "large/llama-70b"])
def test_the_pretraining_examples_run_shrunk(name, write, tmp_path):
    text = write("a.jsonl", [{"text": f"Text number {number}. " * 3} for number in range(200)])
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 258}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    data = f"data.train={text}", "data.eval=0.1", "data.seq_len=32", "model.tokenizer=bytes"
    assert trains(ROOT / "examples" / f"{name}.yaml", tmp_path, *data, f"model.overrides={json.dumps(shape)}")


def test_every_link_leads_somewhere_and_every_page_and_example_is_listed():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
            for line in re.findall("(?m)^#.*", prose(page))
        }

    linked, broken = set(), []
    for page in [*PAGES, ROOT / "examples" / "README.md", ROOT / "benchmarks" / "README.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            linked |= {target} if page.name == "README.md" else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert {*PAGES, *EXAMPLES} - linked == {ROOT / "README.md"}


def test_the_commands_in_the_manual_have_known_flags_and_keys():
    commands = get_command(app).commands
    flags = {name: {flag for each in command.params for flag in each.opts} for name, command in commands.items()}
    reference = (ROOT / "docs" / "commands.md").read_text() + (ROOT / "docs" / "planning.md").read_text()
    assert [flag for each in flags.values() for flag in each if flag.startswith("--") and flag not in reference] == []
    known = {key for key, _, _ in keys(json_schema())} | {"KEY"}
    text = "\n".join(file.read_text() for file in (*PAGES, *EXAMPLES)).replace("\\\n", " ")
    found = re.findall(rf"(?m)^[# ]*samestep ({'|'.join(commands)}) (.*)", text)
    assert len(found) > 30
    for name, rest in found:
        for word in shlex.split(rest, comments=True):
            assert not word.startswith("--") or word.rstrip("]") in flags[name], (name, word)
            key = "plugins=" not in rest and re.match(r"([\w.]+)=", word)  # a plugin brings keys of its own
            assert not key or re.sub(r"(overrides|columns|best)\..*", r"\1", key[1]) in known, (name, word)


def test_the_page_on_other_trainers_names_options_that_exist():
    theirs = (ROOT / "docs" / "migrating.md").read_text().partition("## torchtitan")[0]
    rows = [row.split(" | ") for row in re.findall(r"(?m)^\| (.*`.*) \|$", theirs)]
    pairs = [(name, row[-1]) for row in rows for cell in row[:-1] for name in re.findall(r"`(\w+)", cell)]
    assert len(pairs) > 20
    assert [name for name, ours in pairs if f"`{our_key(name)}`" not in ours and "Automatic" not in ours] == []
    known = {key for key, _, _ in keys(json_schema())}
    ours = re.findall(r"(?m)^\| `.* \| (.*)", (ROOT / "docs" / "migrating.md").read_text())
    used = {key for cell in ours for key in re.findall(r"`(\w+\.[\w.]+)", cell) if not key.endswith(("json", "jsonl"))}
    assert len(used) > 40 and used - known == set()
