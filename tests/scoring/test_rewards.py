"""The rewards of a run that trains on its own samples."""

import pytest
import sampled

from samestep.errors import RunError

import jobs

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
