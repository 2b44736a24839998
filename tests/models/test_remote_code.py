"""A model that brings its own config, model and tokenizer classes."""

import json
import shutil
from pathlib import Path

import own_code
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from samestep import InputError, Trainer
from samestep.inference import sample

import jobs
import plain

DOCUMENTS = plain.documents([21, 3, 9])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *prompt: pytest.fail("the user was prompted"))
    return own_code.write(tmp_path / "base")


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@pytest.mark.parametrize("part", ["model", "tokenizer"])
def test_no_code_runs_unless_it_is_trusted(setup, folder, tmp_path, part):
    for file in Path(folder).glob("*.py"):
        file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    if part == "model":
        (Path(folder) / "tokenizer_config.json").write_text("{}")
    config = setup(DOCUMENTS, **{"model__name" if part == "model" else "model__tokenizer": folder})
    with pytest.raises(InputError, match=r"set model\.trust_remote_code=true"):
        jobs.fit(config)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_match_the_models_own_code(setup, folder, ranks):
    config = setup(DOCUMENTS, model__name=folder, model__trust_remote_code=True, **jobs.KEEP_GRADIENTS)
    jobs.fit(config, ranks)
    plain.loss_of(model := load(folder), DOCUMENTS)[0].backward()
    plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_a_run_resumes_and_its_export_has_the_code(setup, folder, tmp_path, lora):
    settings = {"model__name": folder, "model__trust_remote_code": True, "model__lora": lora, "train__length": 4}
    whole, config = (setup([{"text": "abcabc"}], output=name, **settings) for name in ("whole", "run"))
    jobs.fit(whole)
    jobs.fit(config, stop_at=2)
    code = Path(folder, "gating.py")
    code.write_text(own_code.FILES["gating.py"].replace("sigmoid", "tanh"))
    with pytest.raises(InputError, match=r"its Python files"):
        jobs.fit(config)
    code.write_text(own_code.FILES["gating.py"])
    jobs.fit(config)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))
    assert "written without" not in jobs.said(config) and "differs" not in jobs.said(config)

    export = Trainer(config).export(tmp_path / "export", merge=bool(lora))
    (record,) = jobs.evaluate(config | {"data": config["data"] | {"eval": config["data"]["train"]}})
    sources = config["output"], f"{config['output']}/model"
    answers = {sample(source, "ab", 5, 0, 0, trust_remote_code=True) for source in sources}
    for source in (str(export), config["output"]):
        with pytest.raises(InputError, match="--trust-remote-code"):
            sample(source, "ab", 5, 0, 0)
    refused = jobs.forked_command("export", config["output"], "--to", tmp_path / "refused", status=2)
    assert "--trust-remote-code" in refused.stderr and not (tmp_path / "refused").exists()
    base_config = json.loads(Path(folder, "config.json").read_text())
    shutil.rmtree(folder)
    assert {file.name: file.read_text() for file in export.glob("*.py")} == own_code.FILES
    assert json.loads((export / "config.json").read_text())["auto_map"] == base_config["auto_map"]
    tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=True)
    assert type(tokenizer).__name__ == "GatedTokenizer"
    ids = [*tokenizer("abcabc").input_ids, tokenizer.eos_token_id]
    loss, _ = plain.loss_of(model := load(export), [{"input_ids": ids, "weights": [1.0] * len(ids)}])
    continued = model.generate(torch.tensor([ids[:3]]), max_new_tokens=5, use_cache=False)
    assert answers == {tokenizer.decode(continued[0], skip_special_tokens=True)}
    assert loss.item() == pytest.approx(record["loss"], rel=2e-5)
    assert record["loss"] < jobs.column(config, "loss")[0]
