"""Where the time and the memory go."""

import gzip
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from samestep import Callback, RunError, Trainer, timers
from samestep.callbacks.time_split import summarize
from samestep.distributed import World
from samestep.engine.recorder import Recorder, RunInfo
from samestep.metrics import MetricSums
from samestep.models.network import Network
from samestep.timers import PHASES, Timers, phase
from samestep.types import Progress, StepData

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 30])


def read(config, name):
    return json.loads(Path(config["output"], name).read_text())


def test_a_gpus_phases_come_from_its_events_and_nothing_waits_until_they_are_read(monkeypatch):
    device = SimpleNamespace(now=0, waits=0, events=0)

    class Event:
        def __init__(self, on, enable_timing):
            device.events += 1

        def __del__(self):
            device.events -= 1

        def record(self):
            self.at = device.now

        def synchronize(self):
            device.waits += 1

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    def work(name, seconds, inner=None):
        with phase(name):
            device.now += seconds
            if inner:
                work(*inner)

    monkeypatch.setattr(torch, "Event", Event)
    clocks = Timers(torch.device("cuda"))
    recorder = Recorder(World(torch.device("cpu")), clocks, RunInfo(lambda *_: 0, 1, lambda: 50, staged=False))
    with clocks.running():
        for step in range(50):
            work("data", 1)
            work("forward", 2, ("waiting", 3))
            work("backward", 4)
            work("evaluation", 10, ("forward", 20))
            tally = MetricSums()
            tally.add_reduced(dict.fromkeys(("loss", "grad_norm"), torch.ones(())))
            recorder.add(Progress(step), StepData([], counts={"rows": 1, "tokens": 80}), 0.1, tally)
    assert device.waits == 0
    first, *_ = recorder.read()
    expected = {"step_s": 40, "tokens_per_s": 2, "data_share": 1 / 40, "model_share": 6 / 40, "time_left_s": 49 * 40}
    assert {name: first[name] for name in expected} == expected
    spent = {"data": 50, "forward": 100, "waiting": 150, "backward": 200, "evaluation": 1500}
    assert clocks.seconds == dict.fromkeys(PHASES, 0) | spent
    assert device.events == 1


def test_ranks_that_keep_pace_have_no_straggler():
    def rank(number, **seconds):
        return {"rank": number, "host": "here", "seconds": dict.fromkeys(PHASES, 0) | seconds}

    even = [rank(0, forward=30, backward=70), rank(1, forward=32, backward=68), rank(2, forward=31, waiting=69)]
    assert summarize(even)["straggler"] is None
    found = summarize([*even, rank(3, data=20, forward=31, backward=49)])
    assert found["straggler"] == {"rank": 3, "host": "here", "phase": "data", "behind_s": 20}
    assert found["phases"]["data"] == {"mean_s": 5, "min_s": 0, "max_s": 20, "slowest_rank": 3}


def fit_with_a_slow_rank(config):
    """Rank 1's clock jumps a day in each forward pass."""
    jumps, forward = [], Network.forward
    timers.time = SimpleNamespace(perf_counter=lambda: time.perf_counter() + 86400 * len(jumps))

    def slow(*arguments):
        jumps.extend([None] * (os.environ["LOCAL_RANK"] == "1" and torch.is_grad_enabled()))
        return forward(*arguments)

    Network.forward = slow
    Trainer(config).fit()


def test_the_time_is_saved_over_all_starts_and_the_straggler_is_named(setup, write):
    config = setup(DOCUMENTS, train__length=3, data__eval=write("held.jsonl", DOCUMENTS))
    jobs.fit(config, stop_at=1)
    jobs.on_ranks(3, fit_with_a_slow_rank, config)
    saved = read(config, "timers.json")
    first, second = saved["starts"]
    assert [(s["first_step"], s["last_step"], s["processes"]) for s in saved["starts"]] == [(1, 1, 1), (2, 3, 3)]
    assert first["straggler"] is None and first["phases"]["waiting"]["max_s"] == 0
    assert (second["straggler"]["rank"], second["straggler"]["phase"]) == (1, "forward")
    assert second["straggler"]["behind_s"] == pytest.approx(2 * 86400, rel=0.01)
    assert all(second["phases"][name]["min_s"] > 0 for name in PHASES if name not in ("sampling", "scoring"))
    assert saved["seconds"] == {n: first["phases"][n]["mean_s"] + second["phases"][n]["mean_s"] for n in PHASES}
    assert saved["format"] == 1 and [rank["rank"] for rank in saved["ranks"]] == [0, 1, 2]
    assert "Rank 1 on " in jobs.said(config) and "mostly in forward" in jobs.said(config)


@pytest.mark.parametrize(("content", "said"), [('{"format": 2}', "left as it is"), ('{"form', "starts afresh")])
def test_timers_that_cannot_be_read_stop_no_run(setup, content, said):
    config = setup(DOCUMENTS, train__length=2)
    jobs.fit(config, stop_at=1)
    Path(config["output"], "timers.json").write_text(content)
    assert jobs.fit(config).finished and said in jobs.said(config)
    assert read(config, "timers.json")["format"] == (2 if "left" in said else 1)


def test_chosen_steps_leave_a_labelled_trace_and_a_snapshot_and_change_nothing(setup):
    watched = setup(DOCUMENTS, train__length=3, log__profile_steps=[2, 3, 9], log__memory_steps=3)
    unwatched = setup(DOCUMENTS, output="unwatched", train__length=3)
    for config in (watched, unwatched):
        jobs.fit(config, 2)
    assert jobs.results(watched) == jobs.results(unwatched)
    traces = sorted(Path(watched["output"], "profiles").iterdir())
    assert [trace.name for trace in traces] == [f"step-00000{s}-rank-{r}.json.gz" for s in (2, 3) for r in (0, 1)]
    events = json.loads(gzip.decompress(traces[3].read_bytes()))["traceEvents"]
    labels = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert {"data", "forward", "backward", "waiting"} <= set(labels) and labels.count("optimizer") == 1
    assert "no step 9" in jobs.said(watched)
    assert read(watched, "memory/step-000003-rank-1.json")["tensor_bytes"] > 0


def test_no_label_outlives_its_profiler(setup, monkeypatch):
    """It would end under the next step's profiler, and corrupt the heap."""
    labels, at_stops, stop = [], [], torch.profiler.profile.stop

    @contextmanager
    def label(name):
        labels.append(name)
        yield
        assert labels.pop() == name

    monkeypatch.setattr(torch.profiler, "record_function", label)
    monkeypatch.setattr(torch.profiler.profile, "stop", lambda self: (at_stops.append(list(labels)), stop(self)))
    jobs.fit(setup(DOCUMENTS, train__length=2, log__profile_steps=[1, 2]))
    assert at_stops == [[], []]


def test_running_out_of_memory_leaves_a_snapshot_of_that_moment_and_a_layout_event(setup, monkeypatch):
    config, forward = setup(DOCUMENTS, train__length=2, layout__micro_batch_tokens=96), Network.forward

    def greedy(*arguments):
        monkeypatch.undo()
        culprit = torch.zeros(4099, 1021)  # noqa: F841
        raise torch.OutOfMemoryError("no room")

    class Arm(Callback):
        def on_step_start(self, state):
            monkeypatch.setattr(Network, "forward", greedy if state.step == 1 else forward)

    assert jobs.fit(config, callbacks=[Arm()]).finished
    culprit = {"device": "cpu", "dtype": "float32", "shape": [4099, 1021], "count": 1, "bytes": 4 * 4099 * 1021}
    assert culprit in read(config, "memory/out-of-memory-step-000002-rank-0.json")["tensors"]
    assert jobs.records(config, "layout") == [
        {"kind": "layout", "step": 1, "changes": {"micro_batch_tokens": [96, 48]}}
    ]


def test_a_custom_module_that_runs_out_of_memory_leaves_a_snapshot(tmp_path):
    def loss(model, batch):
        return torch.empty(1 << 60, dtype=torch.uint8), 1

    config = {"output": str(tmp_path / "run"), "layout": {"device": "cpu"}, "log": {"to": []}}
    with pytest.raises(RunError, match="out of memory"):
        Trainer(config, model=torch.nn.Linear(3, 1), train_data=torch.ones(4, 3), loss=loss).fit()
    assert read(config, "memory/out-of-memory-step-000001-rank-0.json")["format"] == 1
