"""A step's record: its metrics against plain PyTorch, its FLOPs against torch's counter, and its gauges."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from samestep import Callback, Trainer
from samestep.config.schema import Model
from samestep.engine import hardware
from samestep.engine.gauges import Gauges
from samestep.metrics import MEASURED
from samestep.models.cost import Cost
from samestep.models.structure import set_tensor
from samestep.models.trainable import choose_trainable

import families
import jobs
import plain

LENGTHS = [41, 3, 17, 30]
DOCUMENTS = plain.documents(LENGTHS)


def by_document(folder, documents):
    """Each document's summed loss, hits and targets."""
    model, found = plain.load(folder), []
    for document in documents:
        ids = torch.tensor(document["input_ids"])
        logits = model(ids[None]).logits[0, :-1].detach()
        hits = (logits.argmax(-1) == ids[1:]).sum().item()
        found.append((F.cross_entropy(logits, ids[1:], reduction="sum").item(), hits, len(ids) - 1))
    return found


@pytest.mark.parametrize(
    ("ranks", "average", "layout"),
    [
        (1, "document", {}),
        (3, "token", {}),
        jobs.slow(4, "token", {"layout__tensor": 2}),
        (4, "document", {"layout__pipeline": 2}),
    ],
)
def test_metrics_are_exact_on_any_layout(setup, model_of, ranks, average, layout):
    """Two documents, so two data-parallel ranks get one each, and a third gets none."""
    model, ids = plain.load(model_of("llama")), [5]
    for _ in range(11):  # a document that the model knows by heart, so that the accuracies differ
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    documents = [{"input_ids": DOCUMENTS[0]["input_ids"]}, {"input_ids": ids}]
    config = setup(documents, train__length=1, objective__average=average, log__peak_tflops=1e-3, **layout)
    jobs.fit(config, ranks)
    (record,), parts = jobs.records(config), by_document(model_of("llama"), documents)

    per_token, means = sum(loss for loss, _, _ in parts) / 51, [loss / count for loss, _, count in parts]
    expected = {"loss_per_token": per_token, "loss_per_document": sum(means) / 2, "perplexity": math.exp(per_token)}
    expected["loss"] = expected[f"loss_per_{average}"]
    expected["loss_worst_rank"] = max(means) if ranks > 1 else expected["loss"]
    expected["accuracy_worst_rank"] = parts[0][1] / 40 if ranks > 1 else (parts[0][1] + 11) / 51
    assert {name: record[name] for name in expected} == pytest.approx(expected, rel=2e-5)

    assert record["tokens_per_s"] == pytest.approx(53 / record["step_s"])
    assert record["tokens_per_s_per_device"] == pytest.approx(record["tokens_per_s"] / ranks)
    flops = 6 * 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) * 53 + 6 * 32 * 101 * 51
    flops += 12 * 2 * 32 * (41 * 42 / 2 + 12 * 13 / 2)
    assert record["tflops_per_device"] == pytest.approx(flops / 1e12 / record["step_s"] / ranks)
    assert record["mfu"] == pytest.approx(record["tflops_per_device"] / 1e-3)
    assert 0 < record["data_share"] < 1 and 0 < record["model_share"] < 1 and record["peak_memory_gib"] > 0
    assert [record[name] for name in ("allocator_retries", "gpu_temperature_c", "gpu_power_w")] == [None] * 3


class Poison(Callback):
    def on_before_update(self, state, gradients):
        if state.step in (1, 3):
            next(iter(gradients.values())).fill_(math.nan)


@pytest.mark.usefixtures("no_recovery")
def test_totals_continue_after_a_restart_which_is_recorded_with_its_change_of_layout(setup):
    class Crash(Callback):
        def on_step_end(self, state, requests):
            raise ZeroDivisionError

    config = setup(DOCUMENTS, train__length=5)
    jobs.fit(config, callbacks=[Poison()], stop_at=2)
    with pytest.raises(ZeroDivisionError):
        jobs.fit(config, callbacks=[Crash()])
    jobs.fit(config, 2, callbacks=[Poison()])
    assert jobs.column(config, "step") == [1, 2, 3, 4, 5]
    assert jobs.column(config, "tokens_seen") == [91, 182, 273, 364, 455]
    assert jobs.column(config, "skipped_steps") == [0, 1, 1, 2, 2]
    assert jobs.column(config, "step", "restart") == [2, 2]
    (moved,) = jobs.records(config, "layout")
    assert (moved["step"], moved["changes"]["processes"], moved["changes"]["shard"]) == (2, [1, 2], [1, 2])
    seconds, left = jobs.column(config, "step_s"), jobs.column(config, "time_left_s")
    assert left[2:] == pytest.approx([2 * seconds[2], seconds[3], 0])  # a start's first step is forgotten


def test_a_custom_module_has_the_same_fields_and_a_callback_may_fill_them(setup):
    class Perplexity(Callback):
        def add_metrics(self, state, record):
            return {"perplexity": 7}

    language = setup(DOCUMENTS, output="language", train__length=1)
    jobs.fit(language)
    config = {key: language[key] for key in ("train", "layout", "log")} | {"output": language["output"] + "-own"}
    parts = {"train_data": torch.ones(4, 3), "loss": lambda model, batch: (model(batch).square().sum(), len(batch))}
    Trainer(config, model=torch.nn.Linear(3, 1), callbacks=[Perplexity()], **parts).fit()
    (record,) = jobs.records(config)
    assert jobs.records(language)[0].keys() - record.keys() == {"accuracy", "target_tokens"}
    assert record.keys() >= MEASURED - {"eval_s", "sampling_s", "scoring_s", "training_s"}
    assert record["rows_per_s"] == pytest.approx(4 / record["step_s"])
    assert (record["loss_worst_rank"], record["perplexity"]) == (record["loss"], 7)
    assert [record[name] for name in ("loss_per_token", "tflops_per_device", "mfu")] == [None] * 3


def test_a_custom_causal_model_has_its_flops_counted(setup, model_of):
    config = setup(DOCUMENTS, train__length=1, layout__micro_batch_rows=8)
    del config["model"]
    Trainer(config, model=plain.load(model_of("llama"))).fit()
    (record,) = jobs.records(config)
    flops = 6 * (2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 32 * 101) * sum(LENGTHS)
    flops += 12 * 2 * 32 * sum(n * (n + 1) / 2 for n in LENGTHS)
    assert record["tflops_per_device"] * 1e12 * record["step_s"] == pytest.approx(flops)


FIRST_BLOCK = ["model.embed_tokens.*", "model.layers.0.*"]


@pytest.mark.parametrize(
    ("family", "spec", "uncounted"),
    [
        ("qwen3", {}, 0),
        ("gpt2", {}, 0),
        ("qwen2_moe", {}, 0),  # with a shared expert
        ("gpt_oss", {}, 0),  # whose experts have biases
        ("deepseek_v3", {}, 0),  # whose keys are wider than its values
        ("qwen3", {"freeze": ["*.mlp.*", "lm_head.*"]}, 0),
        ("mixtral", {"freeze": ["*.experts.*"]}, 0),
        ("qwen3", {"freeze": FIRST_BLOCK}, 0),
        ("qwen3", {"freeze": ["model.*"]}, 0),
        # The first block's query, key and value need no gradient for their input, and nor do their adapters.
        ("qwen3", {"lora": {"rank": 4}}, 2 * 32 * (32 + 16 + 16 + 3 * 4)),
    ],
)
def test_the_flops_are_those_that_torch_counts(family, spec, uncounted):
    model, tokens = families.make(family), 6
    model.set_attn_implementation("eager")  # which takes every pair, and not just the causal ones
    model.set_experts_implementation("eager")
    choose_trainable(model, Model(**spec), new_tokens=False)
    for name, weight in list(model.named_parameters()):
        if weight.is_meta:  # an adapter
            set_tensor(model, name, torch.nn.Parameter(torch.ones(weight.shape)))
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * math.prod(left) * right[1]}  # torch omits it
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(torch.arange(3, 3 + tokens)[None]).logits.sum().backward()
    positions = sum(sum(ops.values()) for name, ops in counter.get_flop_counts().items() if name.endswith("rotary_emb"))
    assert Cost.of(model).flops(tokens, tokens, tokens**2) == counter.get_total_flops() - positions + uncounted * tokens


def test_layers_without_attention_have_no_attention_flops():
    assert [Cost.of(families.make(family)).flops(0, 0, 1) for family in ("mamba", "lfm2", "bloom")] == [0, 384, 768]


def test_peak_flops_match_a_gpu_name_by_whole_words(monkeypatch):
    peaks = {"NVIDIA A100-SXM4-80GB": 312, "NVIDIA H100 PCIe": 756, "NVIDIA L4": 121, "NVIDIA RTX A1000": math.nan}
    peaks |= {"Tesla V100-PCIE-32GB": 112, "Tesla V100-SXM2-16GB": 125, "Tesla V100S-PCIE-32GB": 130}
    monkeypatch.setattr(hardware, "device_name", str)
    assert {name: hardware.peak_tflops(name, "bf16") for name in peaks} == pytest.approx(peaks, nan_ok=True)


class NVML:
    """A stand-in for pynvml, with one card."""

    NVML_TEMPERATURE_GPU = 0
    NVMLError = OSError

    def __init__(self, milliwatts):
        self.milliwatts = milliwatts

    def nvmlInit(self):
        self.cards = {"GPU-1234": "card"}

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self.cards[uuid]

    def nvmlDeviceGetTemperature(self, handle, sensor):
        return {("card", 0): 71}[handle, sensor]

    def nvmlDeviceGetPowerUsage(self, handle):
        if self.milliwatts is None:
            raise self.NVMLError("not supported")
        return self.milliwatts


@pytest.mark.parametrize(
    ("nvml", "sensed"), [(NVML(650_500), [71, 650.5]), (NVML(None), [71, math.nan]), (None, [math.nan, math.nan])]
)
def test_gpu_gauges_report_the_sensors_that_exist(monkeypatch, nvml, sensed):
    stats = {"allocated_bytes": {"all": {"peak": 3 << 29}}, "num_alloc_retries": 2}
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    assert list(Gauges(torch.device("cuda", 1)).read().values()) == pytest.approx([1.5, 2, *sensed], nan_ok=True)
