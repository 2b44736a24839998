"""The rewards of a run that trains on its own samples."""

import json
import re

import pytest
import sampled

from samestep.errors import RunError
from samestep.report import page
from samestep.report.charts import curves
from samestep.report.run import read_runs

import jobs
from answering import chat

FRAGILE = """
import os, random, time
def fragile(prompts, completion_ids, kind, trainer_state, log_metric, log_extra, **columns):
    if trainer_state.global_step == 1 and "partly" in kind and os.path.exists(__file__ + ".broken"):
        {failure}
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("first", [ids[0] for ids in completion_ids])
    return [sum(ids) % 7 + random.random() for ids in completion_ids]
"""


@pytest.mark.parametrize(
    ("failure", "message", "ranks"),
    [
        ("time.sleep(60)", "did not return in 1 s", 2),
        jobs.slow("raise KeyError(1)", "raised KeyError", 1),
        jobs.slow("return [0.0] * (len(prompts) + 1)", "returned a list of 17", 2),
    ],
)
def test_a_reward_that_fails_stops_with_a_checkpoint_and_the_run_goes_on_exactly(
    setup, tmp_path, write, failure, message, ranks
):
    file = write("fragile.py", FRAGILE.format(failure=failure))
    settings = {"train__length": 3, "checkpoint__every": None, "timeout__scorer_s": 1}
    config, whole = (
        sampled.grpo(setup, tmp_path, options={"rewards": f"{file}:fragile"}, output=output, **settings)
        for output in ("run", "whole")
    )
    (tmp_path / "fragile.py.broken").touch()
    with pytest.raises(RunError, match=f"the scorer fragile {message}.*jsonl, line 4, whose answer is"):
        jobs.fit(config, ranks)
    assert jobs.saved_steps(config) == [1]
    (tmp_path / "fragile.py.broken").unlink()
    for run in (config, whole):
        jobs.fit(run, ranks)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))
    assert jobs.results(config) == jobs.results(whole)
    assert jobs.column(config, "scorer/progress") == [0, 1 / 3, 2 / 3]
    assert all(record["notes"]["first"].isdigit() for record in jobs.records(config, "rollout"))


TRIED = """
def constant(completions, **columns): return [1] * len(completions)
def never(completions, **columns): return [None] * len(completions)
def backwards(completions, answer, **columns): return [c[0]["content"] != a for c, a in zip(completions, answer)]
def strict(completions, **columns): return [int(c[0]["content"]) for c in completions]
"""


def test_the_data_command_shows_the_prompts_and_tries_the_rewards(setup, tmp_path, write):
    file, records = write("tried.py", TRIED), [{"prompt": chat(f"{n} + 1?"), "answer": str(n + 1)} for n in range(5)]
    rewards = ["exact_match", *(f"{file}:{name}" for name in ("constant", "never", "backwards"))]
    config = write(
        "config.json", json.dumps(sampled.grpo(setup, tmp_path, records=records, options={"rewards": rewards}))
    )
    shown = jobs.forked_command("data", config)
    assert "as the model gets it:\n<|im_start|>user\n0 + 1?<|im_end|>\n<|im_start|>assistant\n" in shown.stdout
    assert ["exact_match", "1", "0", "0%"] in map(str.split, shown.stdout.splitlines())
    warnings = [line.partition("The reward ")[2] for line in (shown.stdout + shown.stderr).splitlines()]
    assert [warning[:25] for warning in warnings if warning] == [
        "constant gives 1 to right", "never returns None for ev", "backwards does not favor ",
    ]  # fmt: skip
    failed = jobs.forked_command("data", config, f"objective.rewards={file}:strict", status=1)
    assert "the scorer strict raised ValueError" in failed.stderr and "line 1, whose answer is" in failed.stderr


def test_the_report_and_the_console_show_the_rewards_and_samples_as_text(setup, tmp_path):
    records = [{"prompt": "<script>a</script>\x1b[2J", "kind": "varied"}]
    config = sampled.grpo(setup, tmp_path, records=records, train__length=2, log__every=1)
    jobs.fit(config)
    (run,) = read_runs([config["output"]])
    html, log, best = page.render([run], ""), jobs.said(config), jobs.records(config, "rollout")[0]
    titles = [chart.title.partition(",")[0] for charts in curves([run]).values() for chart in charts]
    assert titles[:7] == [
        "Reward", "Reward by scorer", "Answer length", "Share of answers cut off", "Share of groups without signal",
        "Entropy per token", "Gap between sampler and trainer",
    ]  # fmt: skip
    assert [trace["name"] for trace in curves([run])["speed"][0].traces] == ["sampling", "scoring", "training"]
    assert "&lt;script&gt;a" in html and "<script>a" not in html and not run.records.events
    assert f"reward {best['reward']:.4g}\nvaried {best['reward']:.4g}" in html
    fields = "reward/varied", "answer length", "cut off", "no signal", "entropy", "sampler gap", "sampling", "scoring"
    assert re.search(r"step 2/2  " + ".*".join([*fields, "training"]), log)
    assert f"reward {best['reward']:.3f}  '<script>a</script>\\x1b[2J' -> " in log
