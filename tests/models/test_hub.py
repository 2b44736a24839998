"""Models and datasets on a Hub that is down, flaky or switched off. The Hub is a server on the loopback interface."""

import json
import math
import socket
import time
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from samestep import InputError, Trainer
from samestep.data.locations import dataset_files, dataset_originals, find_files
from samestep.export.base_files import BaseFiles
from samestep.models import hub
from samestep.models.tokenizer import byte_tokenizer, read_tokenizer

import jobs
import plain
from loopback import serving

NAME, COMMIT = "org/tiny", "a" * 40
DOCUMENTS = plain.documents([5, 9])


@pytest.fixture
def server(model_of, tmp_path, monkeypatch):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    files = {
        file.name: file.read_bytes()
        for folder in (model_of("llama"), tmp_path / "tokenizer")
        for file in Path(folder).iterdir()
    }
    with serving() as server:
        for revision in ("main", COMMIT):
            server.files |= {f"/{NAME}/resolve/{revision}/{name}": content for name, content in files.items()}
            listing = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
            server.files[f"/api/models/{NAME}/tree/{revision}"] = json.dumps(listing).encode()
        server.files[f"/api/models/{NAME}"] = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        server.headers, server.missing_headers = {"X-Repo-Commit": COMMIT}, {"X-Error-Code": "EntryNotFound"}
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
