"""A run that a release paused goes on as that release would have. `stored.differences` explains the tolerance."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from transformers import AutoModelForCausalLM

from samestep import InputError, Trainer

from released import stored

RUNS = ["mixture", "stream", "lora_best", "dpo", "dpo_lora", "speech", "bestrq", "images", "whisper"]
RUNS += ["own_module", "callback", "hybrid"]
WITH_DROPOUT = {"mixture", "lora_best", "dpo_lora", "images", "whisper", "own_module"}


def copy_of(name, tmp_path):
    folder = stored.copy(stored.HERE / "runs" / name, tmp_path / name, f"{stored.MADE_IN}/{name}")
    return folder, json.loads((folder / "expected.json").read_text())


def losses(run):
    return [record["loss"] for record in stored.records(run, ["train"])]


@pytest.mark.parametrize("name", RUNS)
def test_a_paused_run_goes_on_as_the_release_did(name, tmp_path):
    if name in WITH_DROPOUT and not torch.backends.mkl.is_available():
        pytest.skip("the run's dropout masks came from MKL, and this build of torch draws others")
    folder, expected = copy_of(name, tmp_path)
    before = (folder / "run" / "metrics.jsonl").read_text()
    state = stored.trainer(name, folder).fit()
    # The timings in the earlier records show that the run was resumed, and not started again.
    assert (folder / "run" / "metrics.jsonl").read_text().startswith(before)
    assert stored.differences(stored.records(folder / "run"), expected["records"]) == []
    assert stored.differences(stored.state_of(state), expected["state"]) == []


@pytest.mark.parametrize("name", RUNS)
def test_a_paused_run_exports_the_files_and_weights_that_the_release_did(name, tmp_path):
    folder, expected = copy_of(name, tmp_path)
    stored.trainer(name, folder).export(tmp_path / "export")
    assert stored.differences(stored.exported(tmp_path / "export"), expected["export"]) == []


def test_a_best_step_from_before_the_pause_is_the_one_that_is_exported(tmp_path):
    folder, expected = copy_of("lora_best", tmp_path)
    trainer = stored.trainer("lora_best", folder)
    trainer.export(tmp_path / "before", best="first")
    assert trainer.fit().best["first"]["step"] == 2
    weights = "adapter_model.safetensors"
    best = stored.exported(tmp_path / "before")[weights]
    assert stored.exported(folder / "run" / "model")[weights] == best != expected["export"][weights]


def test_a_run_of_format_1_goes_on_and_exports(tmp_path, monkeypatch):
    """Version 0.1.0 paused this run at step 3 on two processes, and went on to the losses in losses.json."""
    shutil.copytree(stored.HERE / "format1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    config = yaml.safe_load(Path("config.yaml").read_text())
    assert json.loads(Path("run/checkpoints/step-000003/state.json").read_text())["format"] == 1
    Trainer(config).export("early")
    model = AutoModelForCausalLM.from_pretrained("early", dtype=torch.float32)
    exported = {f"model/{name}": weight for name, weight in model.named_parameters()}
    saved = {name: torch.full_like(weight, torch.nan) for name, weight in exported.items()}
    dcp.load(saved, checkpoint_id="run/checkpoints/step-000003/tensors", no_dist=True)
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)

    shutil.copytree("run/checkpoints/step-000003", "run/checkpoints/step-000004")
    os.truncate("run/checkpoints/step-000004/tensors/__1_0.distcp", 1000)
    with pytest.raises(InputError, match=r"another recipe:\n  model.name: .*\nPass"):  # the folder has moved
        Trainer(config).fit()
    assert Trainer(config).fit(accept_changes=True).finished
    assert "__1_0.distcp is missing or cut" in Path("run/train.log").read_text()
    assert losses("run") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=2e-5)


@pytest.fixture
def chat_runs(tmp_path):
    """Version 0.1.0 paused two runs at step 2. One has a template with no end-of-turn token, so it trained no stop."""
    return stored.copy(stored.HERE / "chat_runs", tmp_path, "/tmp/samestep-chats")


def test_a_stored_run_whose_mask_is_corrected_says_so_and_goes_on_if_told_to(chat_runs):
    config = chat_runs / "corrected.yaml"
    with pytest.raises(InputError, match=r"(?s)its tokens.*earlier samestep.*corrected mask.*--accept-changes"):
        Trainer(config).fit()
    assert not Trainer(config).fit(accept_changes=True, stop_at=3).finished
    assert "the corrected mask is the change" in (chat_runs / "corrected" / "train.log").read_text()
    assert Trainer(config).fit().finished


def test_a_stored_run_whose_tokens_are_the_same_goes_on_as_before(chat_runs):
    assert Trainer(chat_runs / "same.yaml").fit().finished
    assert losses(chat_runs / "same") == pytest.approx(json.loads((chat_runs / "losses.json").read_text()), rel=2e-5)
