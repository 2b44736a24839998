"""Damaged cache entries, and source files that change while they are prepared or trained on."""

import os
import pickle
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from samestep.config import load_config
from samestep.data import cache, checked_array, snapshot, summary, tokenizing
from samestep.data.cache_writer import CacheWriter
from samestep.errors import InputError, RunError
from samestep.modalities.datasets import Datasets

import jobs

RECORDS = [{"input_ids": [3 + n % 50] * 9, "labels": [-100] * 4 + [3 + n % 50] * 5} for n in range(300)]
DAMAGES = {
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-8]),
    "deleted": lambda file: file.unlink(),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "one bit": lambda file: flip(file, 0),
}


def flip(file, offset):
    with open(file, "r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1]))


def sampler_of(path, **data):
    return Datasets(load_config({"data": {"train": path, "seq_len": 16, **data}})).train


def read_rows(source, first=0, count=None):
    rows = source.take(first, count or source.size, 0)
    return [[array.tolist() for document in row for array in document.read()] for row in rows]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mapped(monkeypatch):
    """Every array is memory-mapped and checked as it is read, as a large one is."""
    monkeypatch.setattr(cache, "_MAX_IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_entry_with_any_damaged_file_is_prepared_again(write, root, caplog, damage):
    path = write("a.jsonl", RECORDS)
    expected = read_rows(sampler_of(path).sources[0])
    files = sorted(root.glob("*/*/*"))
    assert {"weights", "tokens", "edges", "manifest"} <= {file.name for file in files}
    for file in files:
        DAMAGES[damage](file)
        assert read_rows(sampler_of(path).sources[0]) == expected
        assert f"{file} in the cache is damaged" in caplog.text


@pytest.mark.parametrize("name", ["tokens", "weights", "starts", "bounds", "edges"])
@pytest.mark.parametrize("damage", ["emptied", "zeroed", "one bit"])
def test_damage_during_a_run_stops_it_and_the_next_start_repairs_it(write, root, mapped, name, damage):
    path = write("a.jsonl", RECORDS)
    (source,) = sampler_of(path).sources
    expected = read_rows(source)
    (file,) = root.glob(f"*/*/{name}")
    DAMAGES[damage](file)
    with pytest.raises(RunError, match=f"{file} in the cache is damaged"):
        read_rows(source)
    assert read_rows(sampler_of(path).sources[0]) == expected


@pytest.mark.parametrize("packing", ["concat", "whole", "none"])
def test_mapped_arrays_give_the_same_rows_and_outlive_the_cache(write, root, monkeypatch, packing):
    path, options = write("a.jsonl", RECORDS), {"packing": packing, "eval": 0.1, "shuffle": False}
    expected = sampler_of(path, **options)
    shutil.rmtree(root)
    monkeypatch.setattr(cache, "_MAX_IN_MEMORY_BYTES", 0)
    sampler = sampler_of(path, **options)
    shutil.rmtree(root)
    assert list(summary.examples(sampler)) == list(summary.examples(expected))
    (source,), (in_memory,) = sampler.sources, expected.sources
    assert read_rows(source) == read_rows(in_memory)
    assert (source.tokens(3, 40), source.done(9)) == (in_memory.tokens(3, 40), in_memory.done(9))


def test_a_read_is_either_right_or_refused_and_checks_only_its_own_blocks(mapped):
    draw, values = random.Random(0), np.arange(0, 15_000, 3, np.int64)
    per_block = checked_array.BLOCK_BYTES // 8
    for trial in range(300):
        entry = cache.cached("test", 0, lambda folder: values.tofile(folder / "values"))
        array, damaged = pickle.loads(pickle.dumps(entry.array("values", np.int64))), draw.randrange(len(values))
        flip(entry.folder / "values", offset := 8 * damaged + draw.randrange(8))
        start = draw.choice([damaged, draw.randrange(len(values))])
        span, many = slice(start, start + draw.randrange(900)), np.array([start, 7, -1])
        read, touched = [
            (lambda source, at=start: source[at], [start]),
            (lambda source, at=span: source[at], np.arange(len(values))[span]),
            (lambda source, at=many: source[at], many % len(values)),
            (lambda source, at=start: source.searchsorted(3 * at + 1), None),
        ][trial % 4]
        try:
            assert np.array_equal(read(array), read(values))
            flip(entry.folder / "values", offset)
        except RunError:
            assert touched is None or damaged // per_block in [*np.array(touched) // per_block, start // per_block]


def test_an_entry_without_checksums_is_prepared_again_with_a_message(write, root, caplog):
    (old := root / "tokens" / ("0" * 32)).mkdir(parents=True)
    (old / "facts.json").write_text("{}")
    with caplog.at_level("INFO"):
        assert sampler_of(write("a.jsonl", RECORDS)).sources[0].size == len(RECORDS)
    assert "an earlier samestep prepared without checksums" in caplog.text and old.is_dir()


@pytest.mark.parametrize("remembered_from", [0, 1 << 20])
@pytest.mark.parametrize("kind", ["jsonl", "bin"])
def test_a_source_that_is_rewritten_while_it_is_prepared_is_not_cached(write, root, monkeypatch, kind, remembered_from):
    monkeypatch.setattr(snapshot, "_MIN_REMEMBERED_BYTES", remembered_from)
    before, after = [RECORDS, RECORDS[::-1]] if kind == "jsonl" else [b"\1\0" * 99, b"\2\0" * 99]
    path, add = write(f"a.{kind}", before), CacheWriter.add
    with monkeypatch.context() as patch:
        patch.setattr(CacheWriter, "add", lambda *args, **kwargs: write(f"a.{kind}", after) and add(*args, **kwargs))
        with pytest.raises(InputError, match=rf"a\.{kind} changed while it was being prepared"):
            sampler_of(path, token_dtype="uint16")
    assert not list(root.glob("tokens/*/*"))
    first_id = next(summary.examples(sampler_of(path, token_dtype="uint16")))["input_ids"][0]
    assert first_id == (RECORDS[-1]["input_ids"][0] if kind == "jsonl" else 2)


def test_a_later_start_reads_no_source_file_and_still_notices_a_change(write, monkeypatch):
    monkeypatch.setattr(snapshot, "_MIN_REMEMBERED_BYTES", 0)
    path = write("a.jsonl", RECORDS)
    fingerprint = sampler_of(path).sources[0].fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(snapshot.File, "open", None)
        assert sampler_of(path).sources[0].fingerprint == fingerprint
    assert sampler_of(write("a.jsonl", RECORDS[::-1])).sources[0].fingerprint != fingerprint


def rename_over(path, content):
    Path(f"{path}.new").write_bytes(content)
    os.replace(f"{path}.new", path)


CHANGES = {
    "overwritten": lambda path, other: Path(path).write_bytes(other),
    "renamed over": rename_over,
    "cut": lambda path, other: os.truncate(path, 10),
    "deleted": lambda path, other: os.unlink(path),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_token_file_that_changes_under_a_run_is_named(write, change):
    tokens = np.arange(9000, dtype=np.uint16)
    path = write("a.bin", tokens.tobytes())
    (source,) = sampler_of(path, token_dtype="uint16").sources
    expected = read_rows(source)
    rename_over(path, tokens.tobytes())  # the same content is no change
    assert read_rows(source) == expected
    CHANGES[change](path, tokens[::-1].tobytes())
    with pytest.raises(InputError, match=f"{path} has changed"):
        read_rows(source, count=1)


@pytest.mark.parametrize("change", CHANGES)
def test_a_streamed_file_that_changes_under_a_run_is_named_at_the_next_step(write, change):
    paths = [write(f"parts/{n}.jsonl", RECORDS) for n in range(3)]
    (source,) = sampler_of(str(Path(paths[0]).parent), stream=True, stream_block=50).sources
    read_rows(source, 0, 2)
    CHANGES[change](paths[1], Path(paths[1]).read_bytes().replace(b"3", b"4"))
    with pytest.raises(InputError, match=paths[1]):
        read_rows(source, 2, 2)


def test_a_remote_streamed_file_is_checked_as_it_is_read():
    system, line = snapshot.fsspec.filesystem("memory"), b'{"input_ids": [3, 4, 5]}\n'
    system.pipe({"/changing/a.jsonl": line * 40, "/changing/b.jsonl": line * 40})
    try:
        (source,) = sampler_of("memory://changing", stream=True, stream_block=5, shuffle=False, packing="none").sources
        system.pipe("/changing/b.jsonl", line * 41)
        with pytest.raises(InputError, match=r"b\.jsonl has changed during the run"):
            read_rows(source, 0, 41)
    finally:
        system.rm("/changing", recursive=True)


def test_a_run_stops_without_training_on_a_replaced_token_file(setup, write):
    tokens = np.arange(3, 99, dtype=np.uint16).repeat(20)
    path = write("a.bin", tokens.tobytes())
    settings = {"data__train": path, "data__token_dtype": "uint16", "data__packing": "concat", "train__length": 9}
    unbroken, config = (setup([{}], output=name, checkpoint__every=1, **settings) for name in ("unbroken", "run"))
    jobs.fit(unbroken)

    class Replace(jobs.Callback):
        def on_step_end(self, state, *args, **kwargs):
            Path(path).write_bytes(tokens[::-1].tobytes())

    with pytest.raises(InputError, match=r"a\.bin has changed"):
        jobs.fit(config, callbacks=[Replace()])
    write("a.bin", tokens.tobytes())
    jobs.fit(config)
    assert jobs.column(config, "loss") == jobs.column(unbroken, "loss")


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="counts file descriptors in /proc")
def test_sources_keep_no_file_open(write, mapped):
    paths = [write(f"{n}.jsonl", RECORDS[n : n + 2]) for n in range(10)]
    paths += [write(f"ids{n}.bin", bytes([n, 0] * 40)) for n in range(10)]
    before = len(os.listdir("/proc/self/fd"))
    sampler = sampler_of(paths, token_dtype="uint16")
    assert all(read_rows(source) for source in sampler.sources)
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="workers are forked on Linux only")
def test_a_killed_worker_gives_one_message_and_no_entry(write, root, monkeypatch):
    path, parent = write("a.jsonl", RECORDS), os.getpid()
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
        patch.setattr(tokenizing, "CHUNK_RECORDS", 10)
        patch.setattr(tokenizing, "read_as", lambda *args: os.getpid() == parent or signal.raise_signal(signal.SIGKILL))
        with pytest.raises(RunError, match="a process that prepares the data was killed"):
            sampler_of(path)
    assert not list(root.glob("tokens/*/*"))
    assert sampler_of(path).sources[0].size == len(RECORDS)
