"""Run folders and data at URLs: on an in-memory file system with injected failures, and on a real S3 server."""

import json
import os
import random
import shutil
import subprocess
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from samestep import InputError, RunError, Trainer, storage
from samestep.checkpoint import lease
from samestep.checkpoint.run_folder import RunFolder, mark_export
from samestep.checkpoint.saver import Saver, Target
from samestep.checkpoint.store import CheckpointStore
from samestep.data.locations import File
from samestep.distributed import World
from samestep.export import publish

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9])
RUN = {"train__batch_size": 2, "train__length": 8, "checkpoint__every": 2, "checkpoint__keep": 2}


def download(url, folder):
    """With fsspec alone. Returns a config that jobs' readers take."""
    system, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    system.get(f"{path}/", str(folder), recursive=True)
    return {"output": folder}


@pytest.fixture
def flaky_url(monkeypatch):
    """The URL of a folder where every fifth call fails, and nothing can be renamed."""
    rng, failures = random.Random(0), []

    def failing(real):
        def call(*arguments, **options):
            if rng.random() < 0.2 and len(failures) < 300:
                failures.append(real.__name__)
                raise ConnectionResetError("the line is down")
            return real(*arguments, **options)

        return call

    monkeypatch.setattr("samestep.storage.remote._PAUSES_SECONDS", (0,) * 20)
    monkeypatch.setattr(MemoryFileSystem, "mv", None)
    for name in ("_open", "cat_file", "find", "rm_file", "cp_file"):
        monkeypatch.setattr(MemoryFileSystem, name, failing(getattr(MemoryFileSystem, name)))
    monkeypatch.setattr(MemoryFile, "read", failing(MemoryFile.read), raising=False)
    yield f"memory://{uuid.uuid4().hex}"
    assert failures


def test_a_run_at_a_url_outlasts_failing_calls_and_damage(setup, flaky_url, tmp_path, monkeypatch):
    local = setup(DOCUMENTS, **RUN)
    jobs.fit(local)
    config = local | {"output": flaky_url}
    jobs.fit(config, stop_at=6)
    (storage.place(flaky_url) / "checkpoints/step-000006/tensors/__0_0.distcp").write_text("cut")
    assert jobs.fit(config).finished
    monkeypatch.undo()
    copy = download(flaky_url, tmp_path / "copy")
    assert "__0_0.distcp has 3 bytes" in jobs.said(copy) and "Finished after 8 steps" in jobs.said(copy)
    assert (tmp_path / "copy/set-aside/checkpoints-step-000006/tensors/__0_0.distcp").read_text() == "cut"
    assert {file.parent.name for file in tmp_path.glob("copy/checkpoints/*/*.json")} == {"step-000006", "step-000008"}
    assert jobs.column(copy, "loss") == jobs.column(local, "loss")
    jobs.assert_identical(dict(plain.load(tmp_path / "copy/model").named_parameters()), jobs.stored(local, "model/"))


def test_a_read_resumes_where_the_connection_broke(flaky_url):
    content = random.Random(0).randbytes(3 << 20)
    storage.create(storage.place(flaky_url) / "data.bin", lambda stream: stream.write(content))
    with File(f"{flaky_url}/data.bin").open() as stream:
        assert b"".join(iter(lambda: stream.read(50_000), b"")) == content
        stream.seek(-5, os.SEEK_END)
        assert stream.read() == content[-5:]


def test_a_store_that_is_down_is_not_treated_as_empty(monkeypatch):
    def down(*arguments, **options):
        raise ConnectionResetError("the line is down")

    monkeypatch.setattr("samestep.storage.remote._PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr(MemoryFileSystem, "find", down)
    with pytest.raises(RunError, match="the line is down"):
        RunFolder("memory://down").checkpoints.newest()


def test_a_lease_keeps_other_jobs_out_until_its_heartbeat_stops(monkeypatch):
    monkeypatch.setattr(lease, "_HEARTBEAT_SECONDS", 0.1)
    url = f"memory://{uuid.uuid4().hex}"
    first, second = RunFolder(url), RunFolder(url)
    first.claim()
    with pytest.raises(InputError, match="another job"):
        second.claim()
    second.release()
    first.upload()
    first._lock._released.set()  # as if its machine were suspended
    first._lock._thread.join()
    second.claim()
    with pytest.raises(RunError, match="another job has taken over"):
        first.upload()

    def save(folder):
        saver = Saver(World(torch.device("cpu")), 60, folder.upload)
        saver.start(2, {"x": torch.ones(2)}, {}, {}, [Target(folder.checkpoints, ["x"])], background=False)

    save(second)
    second.checkpoints.begin(4)
    files = second.checkpoints.folder.files()
    with pytest.raises(RunError, match="another job has taken over"):
        save(first)
    assert second.checkpoints.folder.files() == files and second.checkpoints.verified(2)
    first.release(), second.release()


def test_an_upload_that_fails_does_not_replace_the_file(monkeypatch):
    sent = []

    class Upload(AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            sent.append(self.buffer.getvalue())

    def half(stream):
        stream.write(b"half")
        raise InterruptedError

    monkeypatch.setattr(MemoryFileSystem, "_open", lambda system, path, mode, **_: Upload(system, path, mode))
    file = storage.place(f"memory://{uuid.uuid4().hex}/metrics.jsonl")
    with pytest.raises(InterruptedError):
        storage.create(file, half)
    file.write_text("whole")
    assert sent == [b"whole"]


def test_an_export_at_a_url_replaces_the_earlier_one_and_nothing_else(monkeypatch):
    def adapter(checkpoint, to, *options):
        to.mkdir()
        (to / "adapter_model.safetensors").touch()
        mark_export(to, None)
        return to

    monkeypatch.setattr(publish, "export_checkpoint", adapter)
    to, users = storage.place(f"memory://{uuid.uuid4().hex}"), {"model-q4.safetensors", "models/a.safetensors"}
    for name in (*users, "config.json", "model-00001-of-00002.safetensors"):
        (to / name).write_text("")
    mark_export(to, None)
    publish.publish_export(None, to)
    assert to.files().keys() == users | {"adapter_model.safetensors", "samestep.json"}


def test_a_folders_url_with_a_secret_is_refused_and_not_shown():
    for url in ("x://me:hush@host/run", "x://me:so/hush@host/run", "x://me:1@hush@host/run", "x://host/run?sig=hush"):
        with pytest.raises(InputError, match=r"^x://host/run: a folder's URL cannot have"):
            storage.place(url)
    for url in ("x://me@host:22/run", "x://host:22/run@2", "x://bucket/12:30@home"):
        assert storage.place(url).url == url


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """SeaweedFS, on the loopback interface only."""
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed")
    ports = {
        f"{part}.port{kind}": jobs.free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    endpoint, home = f"http://127.0.0.1:{ports['s3.port']}", tmp_path / "weed"
    home.mkdir()
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (home / "users.json").write_text(json.dumps({"identities": [user]}))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "ENDPOINT_URL": endpoint,
        "DEFAULT_REGION": "us-east-1",
    }
    variables |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    words = f"""weed server -dir={home} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
        -master.volumeSizeLimitMB=64 -volume.max=100 -s3 -s3.config={home}/users.json -s3.port.iceberg=0""".split()
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [*words, *(f"-{name}={port}" for name, port in ports.items())], cwd=home, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 120
        while True:
            with suppress(OSError), urllib.request.urlopen(f"{endpoint}/status", timeout=5):
                break
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("runs")
        yield "s3://runs"
    finally:
        server.kill()
        server.wait()
        for socket in (path for port in ports.values() for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")):
            socket.unlink()


def die_before_the_manifest(config):
    publish = CheckpointStore.publish
    CheckpointStore.publish = lambda store, step, files: (
        publish(store, step, files) if step < 6 else os.kill(os.getpid(), 9)
    )
    Trainer(config).fit()


def command_with_a_short_lease(*words):
    lease._HEARTBEAT_SECONDS = 0.2
    jobs.command_line(*words)


def test_a_run_and_its_data_on_s3(setup, write, bucket, tmp_path):
    local = setup(DOCUMENTS, **RUN, optimizer__eps=1e-4)
    jobs.fit(local)
    system = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    system.put_file(local["data"]["train"], "runs/data/train.jsonl")
    config = local | {"output": f"{bucket}/first", "data": local["data"] | {"train": f"{bucket}/data"}}
    with jobs.Job(2, die_before_the_manifest, config) as job:
        assert job.statuses() == [-9, 1], job.said()
    assert system.exists("runs/first/checkpoints/step-000006/tensors/__1_0.distcp")

    config["log"] = {"to": ["tensorboard"]}
    with jobs.Job(1, command_with_a_short_lease, "train", write("config.yaml", yaml.dump(config))) as job:
        assert job.statuses() == [0] and "Resuming at step 4" in job.said(), job.said()
    with jobs.Job(1, jobs.command_line, "export", config["output"], "--step", 6, "--to", f"{bucket}/early") as job:
        assert job.statuses() == [0], job.said()

    copy = download(config["output"], tmp_path / "copy")
    assert jobs.column(copy, "step") == list(range(1, 9))
    assert jobs.column(copy, "loss") == pytest.approx(jobs.column(local, "loss"), rel=2e-5)
    assert {name.split("/")[3] for name in system.find("runs/first/checkpoints")} == {"step-000006", "step-000008"}
    assert not list(tmp_path.glob("copy/**/__1_0.distcp")) and list(tmp_path.glob("copy/tensorboard/events*"))
    download(f"{bucket}/early", tmp_path / "early")
    for folder, step in [("copy/model", 8), ("early", 6)]:
        exported = dict(plain.load(tmp_path / folder).named_parameters())
        jobs.assert_identical(exported, jobs.stored(copy, "model/", step=step))
