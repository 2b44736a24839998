"""Checkpoints: background saves, damage, a full disk, and which ones are kept."""

import hashlib
import json
import os
import pickle
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from samestep import Callback, InputError, RunError, Trainer
from samestep.checkpoint import manifest
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.saver import Saver, Target
from samestep.distributed import World

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 30, 12, 21])
RUN = {"train__batch_size": 3, "train__length": 8, "checkpoint__every": 2}


def checkpoint(config, step):
    return Path(config["output"], "checkpoints", f"step-{step:06d}")


def flip(file, position=None, bit=0):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1 << bit
    file.write_bytes(content)


def test_training_continues_during_a_background_save_which_holds_the_step_it_began_at(setup, monkeypatch):
    settings = {**RUN, "checkpoint__every": 4, "checkpoint__keep": None}
    blocking, background = (
        setup(DOCUMENTS, output="blocking", **settings, checkpoint__background=False),
        setup(DOCUMENTS, **settings),
    )
    jobs.fit(blocking)
    three_steps_later, begin, announced = threading.Event(), RunFolder(".").checkpoints.begin.__func__, []

    class Watch(Callback):
        def on_step_end(self, state, requests):
            if state.step == 7:
                assert jobs.saved_steps(background) == announced == []
                three_steps_later.set()

        def on_save(self, state, path):
            announced.append((state.step, path))

    monkeypatch.setattr(
        "samestep.checkpoint.store.CheckpointStore.begin", lambda *to: three_steps_later.wait(60) and begin(*to)
    )
    jobs.fit(background, callbacks=[Watch()])
    assert announced == [(step, checkpoint(background, step)) for step in (4, 8)]
    jobs.assert_identical(jobs.stored(background, step=4), jobs.stored(blocking, step=4))

    folder = checkpoint(background, 4)
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    listed = json.loads(files.pop("manifest.json"))["files"]
    assert listed == {name: {"bytes": len(c), "sha256": hashlib.sha256(c).hexdigest()} for name, c in files.items()}


def save_odd_tensors(folder):
    world, rank = World.join("cpu"), dist.get_rank()
    grid, pair = world.mesh(a=2, b=2), DeviceMesh("cpu", [2, 3])
    full = {
        name: torch.arange(rows * 3.0).view(rows, 3) + rows
        for name, rows in {"nested": 3, "both": 5, "half": 1, "pair": 7, "alone": 2, "all": 4, "none": 0}.items()
    }
    placements = {"nested": [Shard(0), Shard(0)], "both": [Shard(1), Shard(0)], "half": [Replicate(), Shard(0)]}
    held = {name: distribute_tensor(full[name], grid, where, src_data_rank=None) for name, where in placements.items()}
    held |= {name: full[name].clone() for name in (["alone"] if rank == 1 else []) + ["all", "none"]}
    if rank >= 2:
        held["pair"] = distribute_tensor(full["pair"], pair, [Shard(0)], src_data_rank=None)
    saver, store = Saver(world, 60), RunFolder(folder).checkpoints
    for step in (1, 2):
        saver.start(step, held, {}, {}, [Target(store, held.keys())], background=step == 1)
    saver.close()
    return full


def test_ranks_may_hold_different_tensors_and_uneven_shards(tmp_path):
    full = jobs.on_ranks(4, save_odd_tensors, tmp_path)[0]
    for step in (1, 2):
        jobs.assert_identical(jobs.stored({"output": tmp_path}, step=step), full)


def save_to_a_folder_per_rank(folder):
    world, tensors = World.join("cpu"), {f"of/{dist.get_rank()}": torch.ones(2)}
    saver, store = Saver(world, 60), RunFolder(folder / str(world.rank)).checkpoints
    with pytest.raises(RunError, match=r"does not find tensors/__1_0.distcp.*Every machine must see"):
        saver.start(1, tensors, {}, {}, [Target(store, tensors.keys())], background=False)
    return store.steps()


def test_a_save_to_a_folder_that_is_not_shared_fails(tmp_path):
    assert jobs.on_ranks(2, save_to_a_folder_per_rank, tmp_path) == [[], []]


def test_an_unreachable_checkpoint_folder_is_not_treated_as_empty(tmp_path):
    store = RunFolder(tmp_path).checkpoints
    assert store.newest() is None
    store.folder.symlink_to(tmp_path / "scratch")  # which is not mounted
    with pytest.raises(RunError, match="cannot read"):
        store.newest()
    (tmp_path / "scratch").mkdir()
    store.at(2).path.symlink_to(tmp_path / "archive")
    with pytest.raises(RunError, match="every checkpoint is damaged"):
        store.newest()


def test_any_damage_to_any_file_is_detected_and_the_file_is_named(setup):
    config, rng = setup(DOCUMENTS, **RUN), random.Random(0)
    jobs.fit(config, 2, stop_at=2)
    folder, saved = checkpoint(config, 2), RunFolder(config["output"]).checkpoints.at(2)
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert len(files) == 7 and saved.damage() is None
    for file in files:
        content, name = file.read_bytes(), file.name
        for _ in range(30):
            flip(file, rng.randrange(len(content)), rng.randrange(8))
            damage = saved.damage()
            assert (
                (damage or json.loads(file.read_bytes()) == json.loads(content))
                if name == "manifest.json"
                else name in damage
            )
            file.write_bytes(content)
        os.truncate(file, rng.randrange(len(content)))
        assert name in saved.damage()
        file.unlink()
        assert name in saved.damage()
        file.write_bytes(content)


def test_a_run_falls_back_past_damaged_checkpoints_and_deletes_none(setup):
    config, ranks = setup(DOCUMENTS, **RUN), 2
    jobs.fit(config, ranks)
    losses, tensors = jobs.column(config, "loss"), jobs.stored(config)
    flip(checkpoint(config, 8) / "tensors" / f"__{ranks - 1}_0.distcp")
    (checkpoint(config, 6) / "manifest.json").unlink()
    damaged = (checkpoint(config, 8) / "tensors" / f"__{ranks - 1}_0.distcp").read_bytes()
    assert Trainer(config).save() == checkpoint(config, 4) and jobs.saved_steps(config) == [4, 6, 8]

    jobs.fit(config, ranks)
    assert f"step-000008 is damaged: tensors/__{ranks - 1}_0.distcp does not match its checksum" in jobs.said(config)
    assert "step-000006 is damaged: manifest.json is missing. Falling back to step 4" in jobs.said(config)
    aside = Path(config["output"], "set-aside")
    assert (aside / "checkpoints-step-000008" / "tensors" / f"__{ranks - 1}_0.distcp").read_bytes() == damaged
    assert (aside / "checkpoints-step-000006" / "state.json").exists()
    assert jobs.column(config, "loss") == losses
    jobs.assert_identical(jobs.stored(config), tensors)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_without_an_intact_checkpoint_the_run_stops_and_a_forged_index_runs_no_code(setup, tmp_path):
    config = setup(DOCUMENTS, **RUN)
    jobs.fit(config, stop_at=4)
    for step in (2, 4):
        flip(checkpoint(config, step) / "state.json")
    for _ in range(2):
        with pytest.raises(RunError, match=r"(?s)every checkpoint is damaged.*step-000004.*step-000002"):
            jobs.fit(config)

    def forge(name, content):
        folder = checkpoint(config, 4)
        manifest.write(folder, manifest.read(folder) | manifest.write_bytes(folder, name, content))

    flip(checkpoint(config, 4) / "state.json")
    forge("tensors/.metadata", pickle.dumps(Payload(str(tmp_path / "ran"))))
    with pytest.raises(RunError, match="mkdir"):
        jobs.fit(config)
    assert not (tmp_path / "ran").exists()
    forge("state.json", b'{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        jobs.fit(config)
    assert jobs.column(config, "step") == [1, 2, 3, 4] and jobs.saved_steps(config) == [2, 4]


def fit_on_a_full_disk(config, rank, suffix):
    """Returns the error. Each write of that rank to such a file goes to /dev/full."""
    opened = Path.open

    def open_full(path, *arguments, **options):
        stream = opened(path, *arguments, **options)
        if path.name.endswith(suffix) and stream.writable() and dist.get_rank() == rank:
            stream.truncate = lambda size: size
            os.dup2(os.open("/dev/full", os.O_RDWR), stream.fileno())
        return stream

    Path.open = open_full
    with pytest.raises(RunError) as raised:
        Trainer(config).fit()
    return str(raised.value)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("background", "rank", "suffix"), [(True, 1, ".distcp"), (False, 0, ".metadata")])
def test_a_full_disk_is_named_on_all_ranks_and_the_older_checkpoint_survives(setup, background, rank, suffix):
    config = setup(DOCUMENTS, **RUN, checkpoint__keep=1, checkpoint__background=background)
    jobs.fit(config, stop_at=2)
    (message,) = set(jobs.on_ranks(2, fit_on_a_full_disk, config, rank, suffix))
    assert "the save of step 4" in message and f"failed on rank {rank}: the disk is full" in message
    assert os.listdir(f"{config['output']}/checkpoints") == ["step-000002"]
    assert jobs.fit(config).finished and jobs.column(config, "step") == list(range(1, 9))


class MetricsFillTheDisk(Callback):
    def on_step_end(self, state, requests):
        for descriptor in os.listdir("/proc/self/fd") if state.step == 5 else ():
            if os.path.realpath(f"/proc/self/fd/{descriptor}").endswith("metrics.jsonl"):
                os.dup2(os.open("/dev/full", os.O_RDWR), int(descriptor))


def failure_of(config, callbacks):
    with pytest.raises(RunError) as raised:
        Trainer(config, callbacks=callbacks).fit()
    return str(raised.value)


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux")
def test_records_that_cannot_be_written_stop_all_ranks(setup):
    config = setup(DOCUMENTS, **RUN | {"checkpoint__every": 4})
    (message,) = set(jobs.on_ranks(2, failure_of, config, [MetricsFillTheDisk()]))
    assert "metrics.jsonl: the disk is full" in message and jobs.saved_steps(config) == [4]


@pytest.mark.parametrize(("ranks", "every"), [(1, 1), (2, 500)])
def test_a_huge_learning_rate_fails_the_run_and_saves_no_nan(setup, ranks, every):
    config = setup(DOCUMENTS, optimizer__lr=1e12, train__length=60, checkpoint__every=every, checkpoint__keep=None)
    (message,) = set(jobs.on_ranks(ranks, failure_of, config, []))
    assert "the run has diverged" in message
    for step in jobs.saved_steps(config):
        assert all(tensor.isfinite().all() for tensor in jobs.stored(config, step=step).values())
    records = jobs.records(config)
    assert all(record["loss"] != 0 and (record["loss"] is not None or record["skipped"]) for record in records)
    assert every == 1 or [record.get("skipped") for record in records[-20:]] == [True] * 20
    assert not Path(config["output"], "model").exists()


def test_milestones_and_snapshots_outlast_keep(setup, tmp_path):
    settings = {"checkpoint__keep": 2, "checkpoint__keep_every": 3, "checkpoint__weights_every": "1 epoch"}
    config = setup(DOCUMENTS, **RUN | {"checkpoint__every": 1, "train__length": 11}, **settings)
    jobs.fit(config, stop_at=4)
    weights = jobs.stored(config, "model/")
    shutil.copytree(checkpoint(config, 4), f"{checkpoint(config, 4)}-mine")
    jobs.fit(config, stop_at=7)
    config["checkpoint"]["keep_every"] = None
    jobs.fit(config)
    names = [f"step-{step:06d}" for step in (3, 6, 10, 11)]
    assert set(os.listdir(f"{config['output']}/checkpoints")) == {*names, "step-000004-mine"}
    assert jobs.saved_steps(config, "snapshots") == [4, 8]
    jobs.assert_identical(jobs.stored(config, step=4, kind="snapshots"), {f"model/{k}": v for k, v in weights.items()})
    with jobs.Job(1, jobs.command_line, "export", config["output"], "--step", 4, "--to", tmp_path / "out") as job:
        assert job.statuses() == [0], job.said()
    jobs.assert_identical(dict(plain.load(tmp_path / "out").named_parameters()), weights)
