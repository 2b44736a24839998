"""metrics.jsonl when something other than the run has changed it."""

import errno
import json
import random
from pathlib import Path

import pytest

from samestep import Callback, RunError, State
from samestep.callbacks.metrics_file import MetricsFile
from samestep.checkpoint.run_folder import RunFolder

import jobs
import plain

DOCUMENTS = plain.documents([9, 3, 14, 20])
EDITS = {
    "nothing": lambda lines, rng: lines,
    "crlf": lambda lines, rng: [line.replace(b"\n", b"\r\n") for line in lines],
    "a line removed": lambda lines, rng: [line for line in lines if line is not lines[1]],
    "a note added": lambda lines, rng: [b"# first try\n", *lines],
    "cut": lambda lines, rng: [b"".join(lines)[: rng.randrange(sum(map(len, lines)))]],
    "zeros at the end": lambda lines, rng: [b"".join(lines)[: rng.randrange(sum(map(len, lines)))], bytes(999)],
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_resume_keeps_exactly_the_surviving_records_from_before_its_checkpoint(tmp_path, edit):
    for seed in range(30):
        rng, folder = random.Random(seed), RunFolder(tmp_path / str(seed))
        folder.path.mkdir()
        kinds = [(step, kind) for step in range(1, 13) for kind in ["train", *["eval"] * rng.randrange(3)]]
        records = [{"kind": kind, "step": step, "loss": rng.random()} for step, kind in kinds]
        saved_after, writer = rng.randrange(3, len(records)), MetricsFile(folder)
        writer.on_start(State())
        for count, record in enumerate(records, start=1):
            writer.on_metrics(State(), record)
            if count == saved_after:
                saved = writer.state_dict()
        writer.on_end(State())
        content = b"".join(EDITS[edit](folder.metrics.read_bytes().splitlines(keepends=True), rng))
        folder.metrics.write_bytes(content)

        resumed, state = MetricsFile(folder), State(step=records[saved_after - 1]["step"])
        resumed.load_state_dict(saved)
        resumed.on_start(state)
        resumed.on_metrics(state, later := {"kind": "train", "step": 99})
        resumed.on_end(state)
        surviving = [record for record in records[:saved_after] if json.dumps(record).encode() in content]
        assert folder.metrics.read_text() == "".join(json.dumps(record) + "\n" for record in [*surviving, later])
        assert len(surviving) == saved_after or (folder.aside / "metrics.jsonl").read_bytes() == content
        assert edit != "nothing" or not folder.aside.exists()


def test_a_run_resumes_after_its_line_endings_were_converted_and_says_so(setup):
    config = setup(DOCUMENTS, train__length=4)
    jobs.fit(config, stop_at=2)
    file = Path(config["output"], "metrics.jsonl")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    jobs.fit(config)
    assert jobs.column(config, "step") == [1, 2, 3, 4]
    assert "it is rebuilt" in jobs.said(config) and "are lost" not in jobs.said(config)


def test_records_are_not_lost_when_an_editor_replaces_the_file_during_the_run(setup):
    config = setup(DOCUMENTS, train__length=4)
    file = Path(config["output"], "metrics.jsonl")

    class Editor(Callback):
        def on_step_start(self, state):
            if state.step == 2:
                file.unlink()
                file.write_text("edited")

    jobs.fit(config, callbacks=[Editor()])
    assert jobs.column(config, "step") == [1, 2, 3, 4]
    assert Path(config["output"], "set-aside", "metrics.jsonl").read_text() == "edited"


def test_a_read_only_file_stops_the_run_with_one_message(setup, monkeypatch):
    config, real_open = setup(DOCUMENTS, train__length=4), Path.open
    jobs.fit(config, stop_at=2)

    def read_only(path, mode="r", *arguments, **options):  # Permission bits would not stop root.
        if path.name == "metrics.jsonl" and "a" in mode:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", read_only)
    with pytest.raises(RunError, match=r"cannot write .*metrics\.jsonl.*Permission denied"):
        jobs.fit(config)
    assert jobs.saved_steps(config) == [2] and jobs.column(config, "step") == [1, 2]
