"""A run's length and last epoch, what an evaluation records, and the switches for prefetching, garbage and the log."""

import gc
import re
import threading
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from samestep import Callback, InputError, Trainer
from samestep.config import schema
from samestep.data import prefetch
from samestep.engine import hardware

import jobs
import plain

DOCUMENTS = plain.documents([11, 3, 17, 30, 5, 9, 20])
HELD_OUT = plain.documents([33, 2, 48, 11, 20], seed=2)


class Epochs(Callback):
    def __init__(self):
        self.at_start, self.at_end = [], []

    def on_epoch_start(self, state):
        self.at_start.append(state.last_epoch)

    def on_epoch_end(self, state, requests):
        self.at_end.append(state.last_epoch)


def test_the_short_last_step_is_dropped_and_counted_and_the_first_length_ends_the_run(setup):
    config = setup(DOCUMENTS, train__batch_size=3, train__drop_last=True, train__length=["3 epochs", 100])
    jobs.fit(config, callbacks=[epochs := Epochs()], stop_at=3)
    state = jobs.fit(config, callbacks=[epochs])
    assert (state.rows, state.epoch, jobs.column(config, "rows")) == (18, 3, [3] * 6)
    assert epochs.at_start == epochs.at_end == [False, False, True]
    assert "train.drop_last leaves out 1 of each epoch's 7 rows, other ones each time" in jobs.said(config)


def test_an_extended_run_says_what_its_learning_rate_jumps_to(setup):
    config = setup(DOCUMENTS[:2], train__length=1, schedule__kind="linear", schedule__warmup=0)
    jobs.fit(config)
    assert "Training for 1 step of 2 rows" in jobs.said(config) and "after 1 step and" in jobs.said(config)
    config["train"]["length"] = 4
    jobs.fit(config, accept_changes=True, stop_at=2)
    Path(config["output"], "control.yaml").write_text("train.length: [30, 5 epochs]")
    assert jobs.fit(config).step == 5
    assert jobs.column(config, "lr") == pytest.approx([0.01, 0.0075, 0.005, 0.004, 0.002])
    assert re.findall("The run is .*", jobs.said(config)) == [
        "The run is extended from 1 to 4 steps. At step 2, the learning rate goes from 0.01 to 0.0075",
        "The run is extended from 4 to 5 steps. At step 4, the learning rate goes from 0.005 to 0.004",
    ]


class Batches(Callback):
    def __init__(self):
        self.tokens = {}

    def on_evaluation_batch(self, state, set_name, micro_batches):
        self.tokens.setdefault(set_name, []).extend(batch.tokens for batch in micro_batches)


def test_an_evaluation_has_its_own_micro_batches_and_records_documents_gaps_and_time(setup, write):
    class Predictions(TrainerCallback):
        steps = 0

        def on_prediction_step(self, args, state, control, **parts):
            self.steps += 1

        def on_evaluate(self, args, state, control, metrics, **parts):
            self.seconds = metrics["eval_runtime"]

    rules = {"train_rows": 7, "micro_batch_tokens": 48, "best": {"general": {"metric": "accuracy_gap"}}}
    config = setup(DOCUMENTS, data__eval=write("held.jsonl", HELD_OUT), train__length=2, eval=rules)
    state = jobs.fit(config, callbacks=[batches := Batches(), predictions := Predictions()])
    assert sum(batches.tokens["eval"]) == 114 and max(batches.tokens["eval"]) <= 48
    assert (sum(batches.tokens["train_sample"]), predictions.steps, state.micro_step) == (95, 2, 2)

    held, seen = jobs.records(config, "eval", timed=True)
    model = plain.load(Path(config["output"], "model"))
    alone = [plain.loss_of(model, [document])[0].item() for document in HELD_OUT]
    assert held["loss_per_document"] == pytest.approx(sum(alone) / len(alone), rel=2e-5)
    assert held["loss"] == pytest.approx(plain.loss_of(model, HELD_OUT)[0].item(), rel=2e-5)
    assert held["accuracy_gap"] == seen["accuracy"] - held["accuracy"] == state.best["general"]["value"] > 0
    assert held["perplexity_gap"] == held["perplexity"] - seen["perplexity"] > 0
    assert held["eval_s"] == predictions.seconds > 0 and state.best["general"]["mode"] == "min"


def test_a_users_set_is_evaluated_in_micro_batches_of_its_own(tmp_path):
    sizes = {True: set(), False: set()}

    def loss(model, batch):
        sizes[model.training].add(len(batch))
        return model(batch).sum(), len(batch)

    config = {"output": str(tmp_path), "train": {"batch_size": 4}, "log": {"to": []}}
    config |= {"layout": {"device": "cpu", "micro_batch_rows": 2}, "eval": {"micro_batch_rows": 70}}
    data = {"train_data": list(torch.ones(4, 2)), "eval_data": list(torch.ones(75, 2))}
    Trainer(config, model=torch.nn.Linear(2, 1), loss=loss, **data).fit()
    assert sizes == {True: {2}, False: {70, 5}}


def test_the_loader_is_as_many_steps_ahead_as_asked_and_garbage_is_collected_at_its_interval(setup, monkeypatch):
    depths, collections, in_thread = [], [], prefetch.in_thread
    monkeypatch.setattr(prefetch, "in_thread", lambda *given: depths.append(given[-1]) or in_thread(*given))
    monkeypatch.setattr(gc, "collect", lambda generation=None: collections.append(generation))

    class Watches(Callback):
        def on_step_end(self, state, requests):
            seen.append((collections.count(1), gc.isenabled()))

    seen, config = [], setup(DOCUMENTS[:2], train__length=5, layout__prefetch_steps=5, layout__gc_every_steps=2)
    jobs.fit(config, callbacks=[Watches()], stop_at=4)
    config["layout"] |= {"prefetch_steps": 1, "gc_every_steps": None}
    jobs.fit(config, callbacks=[Watches()])
    assert seen == [(0, False), (1, False), (1, False), (2, False), (2, True)] and depths == [5, 1]

    prepared = threading.Semaphore(0)
    values = in_thread((prepared.release() or number for number in range(100)), torch.device("cpu"), 5)
    assert next(values) == 0 and all(prepared.acquire(timeout=60) for _ in range(6))
    values.close()
    assert not prepared.acquire(blocking=False)


def test_the_log_has_the_note_the_modules_with_their_counts_and_loras_line_once(setup, model_of):
    log = {"log__note": "rank 2, to compare", "log__model_summary": True}
    config = setup(DOCUMENTS, train__length=1, model__lora={"rank": 2, "targets": "q_proj"}, **log)
    jobs.fit(config)
    said, model = jobs.said(config), plain.load(model_of("llama"))
    found = re.findall(r"(\S.*?) {2,}([\d,]+) {2,}([\d,]+)\n", said)
    rows = {label: [int(count.replace(",", "")) for count in counts] for label, *counts in found}
    query, layers = model.model.layers[0].self_attn.q_proj, len(model.model.layers)
    adapter, block = 2 * sum(query.weight.shape), sum(w.numel() for w in model.model.layers[0].parameters())
    assert rows["LlamaForCausalLM"] == [model.num_parameters() + layers * adapter, layers * adapter]
    assert rows[f"0-{layers - 1}: {layers} x LlamaDecoderLayer"] == [block + adapter, adapter]
    assert rows["lm_head: Linear (tied)"] == [0, 0]
    assert said.count("LoRA: rank 2") == 1 and "Note: rank 2, to compare\n" in said


def test_full_precision_reductions_last_as_long_as_the_run():
    matmul, cpu = torch.backends.cuda.matmul, torch.device("cpu")
    for is_full in (False, True):
        with hardware.process_settings(
            cpu, schema.Layout(), schema.Train(precision="bf16", full_precision_reductions=is_full)
        ):
            assert matmul.allow_bf16_reduced_precision_reduction == (not is_full)
            assert matmul.allow_fp16_reduced_precision_reduction == (not is_full)
        assert matmul.allow_bf16_reduced_precision_reduction and matmul.allow_fp16_reduced_precision_reduction


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__length": []}, "at least one duration"),
        ({"train__length": [5, "10%"]}, "cannot be given in percent"),
        ({"train__length": [5, 6], "train__batch_ramp": {"length": "10%"}}, "with several lengths"),
        ({"train__drop_last": True, "train__batch_ramp": {"length": 2}}, "needs one batch size"),
        ({"train__drop_last": True, "train__batch_size": 8}, "an epoch has 7 rows, and a step 8"),
        ({"train__drop_last": True, "data__stream": True, "train__length": 1}, "data of unknown size"),
        ({"schedule__kind": "constant", "schedule__decay_end": 3}, "a constant rate has no decay"),
        ({"train__precision": "tf32"}, "tf32, which the cpu lacks"),
        ({"train__full_precision_reductions": True}, "is for half precision"),
        ({"eval__micro_batch_tokens": 48}, "needs data.eval"),
        ({"eval__micro_batch_tokens": 29, "data__eval": 0.3}, "at least 30, the longest row"),
        ({"eval__micro_batch_rows": 2, "data__eval": 0.3}, "set eval.micro_batch_tokens"),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused(setup, settings, message):
    with pytest.raises(InputError, match=message):
        jobs.fit(setup(DOCUMENTS, **settings))
