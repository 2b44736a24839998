import shutil
import uuid
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from samestep import Trainer, storage
from samestep.checkpoint.run_folder import RunFolder
from samestep.export.publish import publish_export
from samestep.report import card

import jobs
import plain

DOCUMENTS = plain.documents([9, 5, 17, 8])


def parsed(folder):
    """The header, the tables' rows and the recipe, as a Markdown reader sees them."""
    _, header, body = (folder / "README.md").read_text().split("---\n", 2)
    rows, recipe = [], None
    for token in MarkdownIt().enable("table").parse(body.rpartition("<!--")[0]):
        assert token.type != "html_block"
        assert {child.type for child in token.children or ()} <= {"text", "code_inline"}
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and token.level > 1:
            rows[-1].append("".join(child.content for child in token.children))
        elif token.type == "fence":
            recipe = yaml.safe_load(token.content)
    return yaml.safe_load(header), rows, recipe


def test_the_card_has_the_recipe_and_the_metrics_of_its_own_step(setup, write, tmp_path):
    name = "a|b ``` <b>*c*</b> [d](e)"
    held_out = [{"path": write("held.jsonl", DOCUMENTS[:2]), "name": name}]
    config = setup(DOCUMENTS, data__eval=held_out, train__length=4, eval__every=2, checkpoint__every=2)
    config["optimizer"]["clip"] = None
    jobs.fit(config)
    folder = RunFolder(config["output"])
    early = publish_export(folder.checkpoint(2), tmp_path / "early")
    for export, step in ((folder.model, 4), (early, 2)):
        header, rows, recipe = parsed(export)
        assert header == {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["samestep"]}
        assert ["Base model", "llama"] in rows
        assert str(tmp_path.parent) not in (export / "README.md").read_text()
        assert recipe["objective"] == {"kind": "lm", "average": "token", "normalize": "sum"}
        assert [recipe["data"][key][0]["path"] for key in ("train", "eval")] == ["run.jsonl", "held.jsonl"]
        recipe["model"]["name"] = config["model"]["name"]
        for key in ("train", "eval"):
            recipe["data"][key][0]["path"] = str(tmp_path / recipe["data"][key][0]["path"])
        assert [name, str(step), "loss", f"{jobs.column(config, 'loss', 'eval')[step // 2 - 1]:.6g}"] in rows
        assert ["training", str(step), "loss", f"{jobs.column(config, 'loss')[step - 1]:.6g}"] in rows
        assert all(list(pair) in rows for pair in folder.checkpoint().metadata["fingerprints"].items())
        again, ran = Trainer(recipe).config, Trainer(config).config
        assert all(getattr(again, section) == getattr(ran, section) for section in recipe)


def test_a_card_names_a_hub_model_and_no_credentials(tmp_path):
    metadata = RunFolder(Path(__file__).parents[1] / "released" / "format1" / "run").checkpoint().metadata
    metadata["config"]["model"] |= {"name": "org/model", "init": "pretrained", "overrides": {"token": "hush"}}
    metadata["config"]["data"]["train"][0]["path"] = "https://me:hush@example.com/a.txt?sig=hush"
    metadata["config"]["hooks"] = {"end": ["send", "hush"]}
    (tmp_path / "adapter_config.json").touch()
    card.write(metadata, tmp_path / "gone", tmp_path, tmp_path / "to")
    header, _, recipe = parsed(tmp_path)
    assert header == {"library_name": "peft", "base_model": "org/model", "tags": ["samestep"]}
    assert recipe["data"]["train"] == [{"path": "https://example.com/a.txt"}]
    assert "hush" not in (tmp_path / "README.md").read_text()


def test_a_card_names_hub_datasets_and_no_local_folder(tmp_path):
    metadata = RunFolder(Path(__file__).parents[1] / "released" / "format1" / "run").checkpoint().metadata
    metadata["config"]["model"] |= {"name": "/mine", "chat_template": "/home/hush/a.jinja"}
    metadata["config"]["data"]["train"] = [
        {"dataset": "org/set"},
        {"dataset": "/hush/b"},
        {"path": "file:///hush/*.txt"},
    ]
    metadata["config"]["objective"] |= {"kind": "dpo", "beta": 0.2}
    metadata["config"]["resume"] = {"run": "/home/hush/earlier"}
    card.write(metadata, tmp_path / "gone", tmp_path, tmp_path / "to")
    header, rows, recipe = parsed(tmp_path)
    assert header["datasets"] == ["org/set"] and "base_model" not in header
    assert ["Started from the run", "earlier"] in rows and recipe["model"]["name"] == "mine"
    assert recipe["objective"] == {"kind": "dpo", "beta": 0.2}
    assert "hush" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("at_url", [False, True])
def test_a_later_export_replaces_the_card_unless_it_was_edited(at_url, tmp_path):
    run = RunFolder(shutil.copytree(Path(__file__).parents[1] / "released" / "format1" / "run", tmp_path / "run"))
    to = storage.place(f"memory://{uuid.uuid4().hex}" if at_url else tmp_path / "export")
    assert "4.61469" in (publish_export(run.checkpoint(), to) / "README.md").read_text()
    run.metrics.unlink()
    new = (publish_export(run.checkpoint(), to) / "README.md").read_text()
    assert "has no records" in new and not (to / card.BESIDE).exists()
    storage.write_text(to / "README.md", edited := new.replace("A trained model", "Mine"))
    publish_export(run.checkpoint(), to)
    assert [(to / name).read_text() for name in ("README.md", card.BESIDE)] == [edited, new]
