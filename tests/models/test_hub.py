"""Models and datasets on a Hub that changes, or is down or flaky. The Hub is a server on the loopback interface."""

import json
import math
import shutil
import socket
import time
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from samestep import InputError, Trainer
from samestep.data.locations import dataset_files, dataset_originals, find_files
from samestep.export.base_files import BaseFiles
from samestep.inference import sample
from samestep.models import hub
from samestep.models.tokenizer import byte_tokenizer, read_tokenizer

import jobs
import media_models
import plain
from loopback import serving

NAME, COMMIT, OTHER_COMMIT = "org/tiny", "a" * 40, "b" * 40
DOCUMENTS = plain.documents([5, 9])


def publish(server, folders, commit, *branches):
    """Serves the folders' files as a commit of NAME, and points the branches at it."""
    files = {file.name: file.read_bytes() for folder in folders for file in Path(folder).iterdir()}
    listing = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in files]
    for revision in (commit, *branches):
        prefix = f"/{NAME}/resolve/{revision}/"
        server.files = {path: content for path, content in server.files.items() if not path.startswith(prefix)}
        server.files |= {prefix + name: content for name, content in files.items()}
        server.files[f"/api/models/{NAME}/tree/{revision}"] = json.dumps(listing).encode()
        server.files[f"/api/models/{NAME}/revision/{revision}"] = json.dumps({"id": NAME, "sha": commit}).encode()
        server.headers_under[prefix] = {"X-Repo-Commit": commit}
    server.files[f"/api/models/{NAME}"] = server.files[f"/api/models/{NAME}/revision/main"]


@pytest.fixture
def server(model_of, tmp_path, monkeypatch):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    with serving() as server:
        publish(server, [model_of("llama"), tmp_path / "tokenizer"], COMMIT, "main")
        server.missing_headers = {"X-Error-Code": "EntryNotFound"}
        # HF_ENDPOINT is read at import, so each copy of it is set. A request to any other host fails the test.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_outages", {})
        sleep, lookup = time.sleep, socket.getaddrinfo
        monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.001)))

        def loopback_only(host, *arguments, **options):
            if host != "127.0.0.1":
                pytest.fail(f"a request went to {host}")
            return lookup(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        yield server


@pytest.fixture(params=["HTTP 503", "Connection refused", "HF_HUB_OFFLINE"])
def outage(request, server, monkeypatch):
    """Call it to begin an outage. It returns a pattern for the message that names the outage."""

    def begin():
        if request.param == "HTTP 503":
            server.failures = math.inf
        elif request.param == "HF_HUB_OFFLINE":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            server.shutdown()
            server.server_close()
        return request.param

    return begin


def test_a_short_outage_is_retried(server):
    server.failures = 4
    assert json.loads(hub.find_file(NAME, "config.json").read_text())["model_type"] == "llama"
    server.failures = 4
    assert hub.find_file(NAME, "absent.json") is None and not hub._outages
    server.failures = 4
    assert "model.safetensors" in BaseFiles(NAME).files


def test_a_mirrors_plain_404_is_a_missing_file(server):
    server.missing_headers = {}
    assert hub.find_file(NAME, "absent.json") is None


@pytest.mark.parametrize("cached", [[], ["config.json"]], ids=["nothing cached", "no weights cached"])
def test_training_names_the_outage_and_not_a_missing_file(setup, outage, cached):
    for file in cached:
        hub.find_file(NAME, file)
    with pytest.raises(InputError, match=rf"the Hub is unavailable \(.*{outage()}"):
        Trainer(setup(DOCUMENTS, model__name=NAME)).fit()


def test_loading_a_tokenizer_or_a_model_for_generation_names_the_outage(outage):
    for file in ("config.json", "tokenizer_config.json"):
        hub.find_file(NAME, file)
    pattern = rf"the Hub is unavailable \(.*{outage()}"
    with pytest.raises(InputError, match=pattern):
        read_tokenizer(NAME)
    with pytest.raises(InputError, match=pattern):
        hub.from_pretrained(AutoModelForCausalLM, NAME)


def test_a_downloaded_model_trains_and_exports_during_an_outage(setup, server, outage):
    for file in BaseFiles(NAME).files:  # as `hf download` leaves it: nothing records which files do not exist
        hub.find_file(NAME, file)
    outage()
    server.requests.clear()
    config = setup(DOCUMENTS, model__name=NAME, train__length=3)
    Trainer(config).fit()
    losses = jobs.column(config, "loss")
    assert losses[-1] < losses[0] and Path(config["output"], "model", "tokenizer.json").exists()
    assert len({path for path in server.requests if path not in server.files}) <= 1  # only one optional file waits


@pytest.mark.parametrize("find", [dataset_files, dataset_originals])
def test_a_dataset_names_the_outage(server, outage, find, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    outage()
    with pytest.raises(InputError, match="the Hub is unavailable"):
        find("org/data", None, "train")


@pytest.mark.parametrize("name", ["a.jsonl", "*.jsonl"])
def test_a_hub_url_names_the_outage(outage, name, monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "cachable", False)
    with pytest.raises(InputError, match=f"cannot list .*{outage()}"):
        find_files(f"hf://datasets/org/data/{name}")


def files_read(server, revision):
    prefix = f"/{NAME}/resolve/{revision}/"
    return {path.removeprefix(prefix) for path in server.requests if path.startswith(prefix)}


@pytest.mark.parametrize("revision", [None, "v1"])
def test_a_run_stays_on_its_commit_after_the_branch_has_moved(setup, server, model_of, tmp_path, revision):
    """Under LoRA, resuming, evaluating and merging all read the base model again."""
    original = plain.load(model_of("llama"))
    original.resize_token_embeddings(258)
    original.save_pretrained(tmp_path / "first")
    publish(server, [tmp_path / "first", tmp_path / "tokenizer"], COMMIT, revision or "main")
    if revision:
        publish(server, [model_of("gpt2")], OTHER_COMMIT, "main")
    settings = {"model__lora": {"rank": 2}, "train__length": 2, "data__eval": setup(DOCUMENTS)["data"]["train"]}
    local = setup(DOCUMENTS, output="local", model__name=str(tmp_path / "first"), **settings)
    config = setup(DOCUMENTS, model__name=NAME, model__revision=revision, **settings)
    jobs.fit(local)
    jobs.fit(config, stop_at=1)

    publish(server, [model_of("gpt2")], OTHER_COMMIT, "main", "v1")
    shutil.rmtree(tmp_path / "hub")  # as on another machine
    server.requests.clear()
    jobs.fit(config)
    jobs.assert_identical(jobs.stored(config), jobs.stored(local))
    assert jobs.evaluate(config)[0]["loss"] == jobs.column(local, "loss", "eval")[-1]
    merged = plain.load(Trainer(config).export(tmp_path / "merged", merge=True))
    assert torch.equal(merged.lm_head.weight, original.lm_head.weight)
    adapter = Path(config["output"], "model")
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == COMMIT
    assert sample(config["output"], "a", 4, 0, 0) == sample(str(adapter), "a", 4, 0, 0)
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= files_read(server, COMMIT)
    assert not any(files_read(server, other) for other in ("main", "v1", OTHER_COMMIT))
    assert f"{NAME} at commit {COMMIT}" in jobs.said(config) and "written without" not in jobs.said(config)

    config["model"]["revision"] = COMMIT
    with pytest.raises(InputError, match=rf"model\.revision: {revision} -> {COMMIT}"):
        jobs.fit(config)


def test_the_processor_comes_from_the_revision_too(setup, server, tmp_path):
    publish(server, [media_models.folder_of("llava", tmp_path)], OTHER_COMMIT, "v1")
    media_models.picture(0).save(tmp_path / "noise.png")
    turns = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "Noise."}]
    records = [{"messages": turns, "images": ["noise.png"]}]
    config = setup(records, model__name=NAME, model__revision="v1", data__seq_len=128, train__length=1)
    jobs.fit(config)
    assert "processor_config.json" in files_read(server, OTHER_COMMIT) and not files_read(server, "main")
    assert Path(config["output"], "model", "processor_config.json").exists()


def test_a_revision_that_does_not_exist_is_named(setup, server):
    server.missing_headers = {"X-Error-Code": "RevisionNotFound"}
    with pytest.raises(InputError, match=f"{NAME}@v9 is not a folder, and the Hub does not provide it"):
        jobs.fit(setup(DOCUMENTS, model__name=NAME, model__revision="v9"))
    with pytest.raises(InputError, match=r"model\.revision is for a model on the Hub"):
        jobs.fit(setup(DOCUMENTS, model__revision="v1"))
