import json
import multiprocessing
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers.utils import logging

import families

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure(config):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def warm_ranks():
    # Before Python 3.13 the fork server does not get this process's sys.path.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    multiprocessing.set_forkserver_preload(["preloaded"])


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["SAMESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model, with weights."""
    root = tmp_path_factory.mktemp("models")

    def folder(family):
        if not (root / family).exists():
            families.make(family).save_pretrained(root / family)
        return str(root / family)

    return folder


@pytest.fixture
def write(tmp_path):
    """Writes records as JSON Lines, or text as it is, and returns the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def setup(tmp_path, model_of, write):
    """A config for a tiny model on token ids. Keyword arguments are dotted keys, with __ for the dot."""

    def config(documents, family="llama", output="run", **settings):
        config = {
            "output": str(tmp_path / output),
            "model": {"name": model_of(family)},
            "data": {"train": write(f"{output}.jsonl", documents), "seq_len": 48, "packing": "none"},
            "train": {"batch_size": len(documents), "precision": "fp32"},
            "optimizer": {"lr": 1e-2},
            "layout": {"device": "cpu"},
            "log": {"to": []},
        }
        for key, value in settings.items():
            section, _, name = key.rpartition("__")
            (config.setdefault(section, {}) if section else config)[name] = value
        return config

    return config


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Or one test's layout would compute the reference for the others. Calling it empties it again."""
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return lambda: shutil.rmtree(tmp_path / "cache")


@pytest.fixture
def grpo(setup, tmp_path):
    """Like `setup`, for a run that trains on its own samples. See `sampled.grpo`."""
    import sampled

    return partial(sampled.grpo, setup, tmp_path)


@pytest.fixture
def fresh_compiler():
    """For tests that count graphs or replace `torch.compile`. Nothing that they compile outlives them."""
    from samestep.kernels import cross_entropy, divergence
    from samestep.optim import casting

    def reset():
        torch.compiler.reset()
        cross_entropy._compiled_score.cache_clear()
        divergence._compiled_compare.cache_clear()
        casting._compiled.cache_clear()

    reset()
    yield
    reset()


@pytest.fixture
def no_recovery(monkeypatch):
    """A callback that raises then stands for a kill: the steps since the last checkpoint are lost."""
    monkeypatch.setattr("samestep.trainer.recovery.Recovery._has_unsaved_steps", lambda self: False)


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data files are not here")
    return SHARED_DATA


@pytest.fixture(scope="session")
def smollm():
    from transformers.utils import cached_file

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        cached_file(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return name
