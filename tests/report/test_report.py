"""`samestep report`, as the command writes it and as a browser shows it."""

import io
import json
import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
import yaml

from samestep import InputError, storage
from samestep.cli import report
from samestep.report import comparison, records, tables
from samestep.report.curves import MAX_BUCKETS, Curve
from samestep.report.run import read_runs

import browser as pages
import jobs
import plain

RELEASED = Path(__file__).parents[1] / "released" / "format1" / "run"
MARKUP = '<a href="x"><b>b</b></a> &amp; %{x} $y$ </script><!-- <img src=x>'


def lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items)


def train(step, **metrics):
    return {"kind": "train", "step": step, "tokens": 10, "loss": 1 / step, **metrics}


def chart_data(page):
    return json.loads(page.partition('id="chart-data">')[2].partition("</script>")[0])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with pages.chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_each_buckets_mean_and_extremes_however_the_steps_arrive(seed):
    draw = np.random.default_rng(seed)
    steps = draw.integers(10**6) + np.cumsum(draw.integers(1, 2 + seed, draw.integers(1, 6000))).astype(float)
    values = np.where(draw.random(len(steps)) < 0.05, np.nan, draw.standard_cauchy(len(steps)))
    curve = Curve()
    parts = np.split(np.arange(len(steps)), np.sort(draw.integers(len(steps), size=5)))
    for part in parts[:: -1 if seed % 3 else 1]:
        curve.add(steps[part], values[part])

    buckets = {}
    for step, value in zip(steps, values, strict=True):
        if not np.isnan(value):
            buckets.setdefault(step // curve.width, []).append((value, step))
    assert len(buckets) <= MAX_BUCKETS
    assert curve.width == 1 or len({step // (curve.width // 2) for step in steps[~np.isnan(values)]}) > MAX_BUCKETS
    assert np.allclose(np.stack(curve.means()[::-1], 1), [np.mean(each, 0) for each in buckets.values()])
    extremes = {pick(each) for each in buckets.values() for pick in (min, max)}
    assert set(zip(*curve.extremes()[::-1], strict=True)) == extremes


@pytest.mark.parametrize("block", [7, 300, 1 << 20])
def test_a_half_written_line_is_not_an_error_and_a_damaged_one_is_counted(block, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", block)
    good = [train(1), train(2, loss=None, skipped=True), train(3, loss=4, late=0.5), train(4, late="text")]
    held_out = {"kind": "eval", "step": 4, "set": "dev", "loss": 2.5}
    damaged = '{"kind": "train", "st\n\0\0\n[1]\n{"kind": "train", "loss": 1}\n\n'
    for between, faults in (("", 0), (damaged, 4)):
        read = records.Records()
        read.read(io.BytesIO((lines(*good[:2]) + between + lines(*good[2:], held_out) + lines(train(5))[:-9]).encode()))
        assert (read.step, read.tokens, read.skipped, read.unreadable) == (4, 40, [2], faults)
        assert np.stack(read.curves["loss", None].means()).tolist() == [[1, 3, 4], [1, 4, 0.25]]
        assert read.curves["loss", "dev"].last == 2.5


def test_a_metric_may_change_its_type_or_begin_late():
    values = [None] * 20_000 + [1] * 20_000 + [0.5] * 20_000
    read = records.Records()
    read.read(io.BytesIO(lines(*(train(step, x=x) for step, x in enumerate(values, start=1))).encode()))
    steps, extremes = read.curves["x", None].extremes()
    assert (steps[extremes == 1].min(), steps[extremes == 0.5].min(), read.tokens) == (20_001, 40_001, 600_000)


def test_many_samples_and_events_are_thinned_and_counted(write, tmp_path):
    samples = [{"kind": "sample", "step": step, "prompt": "p", "text": ""} for step in range(100)]
    skipped = [train(step, skipped=True) for step in (*range(1, 1200, 2), 1200, 1201)]
    write("run/metrics.jsonl", lines(*samples, *skipped))
    (run,) = read_runs([str(tmp_path / "run")])
    assert [sample["step"] for sample in run.records.samples["p"].kept] == [*range(0, 100, 8), 99]
    assert (tables.events_left_out(run), tables.events(run)[-1]) == (100, (1199, "skipped", "3 steps, to 1,201"))


def test_the_command_reads_a_released_run_and_one_at_a_url_without_torch(tmp_path):
    shutil.copytree(RELEASED, tmp_path / "a" / "run")
    words = "report", RELEASED, f"local://{tmp_path}/a/run", "--to", tmp_path / "new" / "page.html"
    done = jobs.command(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "samestep.report.page" in imported and not imported & {"torch", "transformers"}
    traces = chart_data((tmp_path / "new" / "page.html").read_text())["learning"][0]["traces"]
    losses = pytest.approx(jobs.column({"output": RELEASED}, "loss"), rel=1e-6)
    assert [(trace["name"], trace["y"]) for trace in traces] == [("format1/run", losses), ("a/run", losses)]


def test_bad_input_is_one_message_and_a_damaged_part_is_named(write, tmp_path):
    write("newer/run.json", '{"format": 2}')
    metrics = write("run/metrics.jsonl", lines(train(1)))
    for run, to, message in [
        (tmp_path / "none", "a.html", "is not a run folder"),
        (metrics, "a.html", "is not a run folder"),
        (tmp_path / "newer", "a.html", "has format 2"),
        (tmp_path / "run", metrics, "should end in .html"),
        (tmp_path / "run", f"{metrics}/a.html", "cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            report.command([str(run)], str(tmp_path / to))
    write("run/config.yaml", "a: [")
    write("run/timers.json", '{"format": 2}')
    write("starting/run.json", '{"format": 1}')
    write("starting/timers.json", '{"format": 1, "seconds": [1]}')
    page = storage.place(f"memory://{uuid.uuid4().hex}/page.html")
    report.command([str(tmp_path / "run"), str(tmp_path / "starting")], page.url)
    assert all(words in page.read_text() for words in ("config.yaml cannot", "has format 2", "json is damaged"))


def test_a_real_run_in_a_browser(setup, write, tmp_path, browser):
    documents = plain.documents([9, 5, 17, 8, 6, 12])
    sources = [{"path": write(f"{name}.jsonl", documents), "name": name} for name in ("web", "code")]
    config = setup(documents, data__train=sources, data__eval=sources[0]["path"], train__length=6, eval__every=3)
    other = config | {"output": str(tmp_path / "live"), "seed": 1}
    jobs.fit(config, stop_at=2)
    write("run/control.yaml", "optimizer.lr: 0.5e-2")
    jobs.fit(config)
    jobs.fit(other, stop_at=4)
    with open(tmp_path / "live" / "metrics.jsonl", "a") as stream:
        stream.write('{"kind": "train", "step": 5, "lo')
    report.command([config["output"], other["output"]], str(page := tmp_path / "page.html"))

    pages.show(browser, page)
    drawn = browser.execute_script("return document.querySelector('.plot').data.map(t => [t.name, t.x, t.y])")
    assert drawn[0] == ["run: training", [1, 2, 3, 4, 5, 6], pytest.approx(jobs.column(config, "loss"), rel=1e-6)]
    assert drawn[1] == ["run: eval", [3, 6], pytest.approx(jobs.column(config, "loss", "eval"), rel=1e-6)]
    assert drawn[2][:2] == ["live: training", [1, 2, 3, 4]]
    assert {"run: web", "live: code"} <= set(pages.texts(browser, ".legendtext"))
    states = zip(*(pages.texts(browser, f"#runs td:nth-child({column})") for column in (1, 2)), strict=True)
    assert dict(states) == {"run": "finished", "live": "not finished"}
    assert pages.texts(browser, "#differences td:first-child") == ["output", "seed"]
    assert {"restart", "control", "optimizer.lr: 0.005"} <= set(pages.texts(browser, "#events td"))
    assert {"data", "forward", "backward", "optimizer"} <= set(pages.texts(browser, ".bars .legendtext"))

    browser.find_element("css selector", "figure input").click()
    pages.until(browser, "document.querySelector('.plot').layout.yaxis.type == 'log'")
    browser.find_element("css selector", "#more summary").click()
    pages.until(browser, "[...document.querySelectorAll('.plot')].every(plot => plot.querySelector('.trace'))")
    assert not browser.find_elements("css selector", ".modebar-btn")
    assert (pages.requests(browser), browser.get_log("browser")) == ([page.as_uri()], [])


def sweep(write, tmp_path):
    """Runs that differ in the learning rate. One has no evaluation yet."""
    results = {"a": (1e-3, 2.0, 0.9), "b": (2e-5, 1.5, 0.5), "c": (3e-4, None, None), "d": (1e-4, 3.0, 0.7)}
    for name, (lr, loss, accuracy) in results.items():
        write(f"{name}/config.yaml", yaml.dump({"output": name, "seed": 3, "optimizer": {"lr": lr}}))
        held_out = [{"kind": "eval", "step": 1, "set": "eval", "loss": loss, "accuracy": accuracy}] if loss else []
        write(f"{name}/metrics.jsonl", [train(1, loss=lr), *held_out])
    return [str(tmp_path / name) for name in results]


@pytest.mark.parametrize(("sort", "order"), [(None, "badc"), ("eval_accuracy", "adbc"), ("train_loss", "bdca")])
def test_a_sweep_shows_the_keys_that_differ_with_the_best_run_first(sort, order, write, tmp_path):
    runs = read_runs(sweep(write, tmp_path))
    rows = comparison.rows(runs, sort)
    assert "".join(row.run.name for row in rows) == order
    cells = {name: cell.text for name, cell in rows[order.index("a")].cells.items()}
    assert cells["optimizer.lr"] == "0.001" and cells["Held-out accuracy"] == "0.9"
    assert not cells.keys() & {"seed", "output"}
    with pytest.raises(InputError, match="did you mean accuracy"):
        comparison.rows(runs, "acuracy")


def test_a_click_sorts_the_runs_by_number(write, tmp_path, browser):
    report.command(sweep(write, tmp_path), str(page := tmp_path / "page.html"))
    pages.show(browser, page)
    buttons = {button.text: button for button in browser.find_elements("css selector", "#runs button")}
    for column, order in [("optimizer.lr", "bdca"), ("optimizer.lr", "acdb"), ("Held-out accuracy", "bdac")]:
        buttons[column].click()
        assert "".join(pages.texts(browser, "#runs td:first-child")) == order


def test_names_and_samples_stay_text_and_credentials_stay_out(write, tmp_path, browser):
    name = MARKUP.replace("/", "")
    config = {
        "data": {"train": "s3://me:hush@bucket/a.txt?sig=hush"},
        "hooks": {"end": ["send", "hush"]},
        "callbacks": {"mine": {"key": "hush"}},
        "model": {"overrides": {"token": "hush", "pad_token_id": 77, MARKUP: MARKUP}},
    }
    slow = {"rank": 1, "host": MARKUP, "phase": "data", "behind_s": 4}
    start = {"first_step": 1, "last_step": 2, "processes": 2, "straggler": slow}
    write(f"{name}/config.yaml", yaml.dump(config))
    write(f"{name}/timers.json", json.dumps({"format": 1, "seconds": {"data": 1, MARKUP: 3}, "starts": [start]}))
    write(
        f"{name}/metrics.jsonl",
        [
            *(train(step, **{f"loss/{MARKUP}": 1.0, name: 2.0}) for step in (1, 2)),
            {"kind": "eval", "step": 2, "set": MARKUP, "loss": 3.0},
            {"kind": "sample", "step": 2, "prompt": MARKUP, "text": f"{MARKUP}\n  二 \ud83d"},
            {"kind": "change", "step": 1, "changes": {"data.train": ["a", config["data"]["train"]]}},
            {"kind": MARKUP, "step": 2},
        ],
    )
    report.command([str(tmp_path / name), str(RELEASED)], str(page := tmp_path / "page.html"))
    assert "hush" not in page.read_text().partition("<script>")[0]

    pages.show(browser, page)
    assert pages.texts(browser, "#samples td") == [f"{MARKUP}\n  二 \\ud83d"]
    assert {f"{name}: {MARKUP}", MARKUP} <= set(pages.texts(browser, ".legendtext"))
    assert name in pages.texts(browser, ".ytick") and name in pages.texts(browser, "figcaption span")
    assert "data.train: a → s3://bucket/a.txt" in pages.texts(browser, "#events td")
    assert {"77", MARKUP} <= set(pages.texts(browser, "#differences td"))
    assert (
        "3 s 75%" in pages.texts(browser, "#time td") and f"(on {MARKUP}) was 4.0 s" in pages.texts(browser, "#time")[0]
    )
    hover = "Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: arguments[0], pointNumber: arguments[1]}], arguments[2])"  # noqa: E501
    for where, words in [((1, 0, "xy"), f"{name}: {MARKUP}"), ((3, 1, "xy2"), f"step 2: {MARKUP}")]:
        browser.execute_script(hover, *where)
        pages.until(browser, f"document.querySelector('.hoverlayer').textContent.includes({json.dumps(words)})")
        assert not browser.find_elements("css selector", "body a, body b, body img")
    assert (pages.requests(browser), browser.get_log("browser")) == ([page.as_uri()], [])


@pytest.mark.parametrize("steps", [50_000, jobs.slow(1_000_000)])
def test_a_long_run_gives_a_small_page_with_its_spikes(steps, tmp_path):
    losses = 2 + np.random.default_rng(0).random(steps)
    losses[[12_344, 43_210]] = 99.5, 0.25
    (tmp_path / "run").mkdir()
    with open(tmp_path / "run" / "metrics.jsonl", "w") as stream:
        stream.writelines(f'{{"kind": "train", "step": {n}, "loss": {x}}}\n' for n, x in enumerate(losses, start=1))
    report.command([str(tmp_path / "run")], str(tmp_path / "page.html"))
    extremes, means = chart_data((tmp_path / "page.html").read_text())["learning"][0]["traces"]
    assert {(12_345, 99.5), (43_211, 0.25)} <= set(zip(extremes["x"], extremes["y"], strict=True))
    assert MAX_BUCKETS // 2 <= len(means["x"]) <= MAX_BUCKETS >= len(extremes["x"]) / 2
