"""Parallel axes combined with resuming, evaluation, export, precision, compilation and LoRA, and refused layouts."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from samestep import Callback, InputError
from samestep.config import load_config, schema
from samestep.engine import divisibility
from samestep.models import layers
from samestep.models.architecture import Architecture

import families
import jobs
import plain
from layouts import UNEVEN, configure, named, processes


def on(config, layout):
    return config | {"layout": {"device": "cpu", "micro_batch_tokens": 48} | layout}


def test_one_run_through_four_layouts(setup, write):
    settings = {"train__length": 9, "train__batch_size": 5, "optimizer__lr": 3e-3, "optimizer__clip": 0.5}
    settings |= {"data__eval": write("eval.jsonl", plain.documents([20, 7, 33], seed=1)), "eval__every": 2}
    unbroken, broken = (setup(UNEVEN, "deep_moe", output=name, **settings) for name in ("unbroken", "broken"))
    jobs.fit(unbroken)
    jobs.fit(broken, stop_at=1)
    layouts = [
        {"pipeline": 2, "pipeline_schedule": "interleaved", "tensor": 2},
        {"context": 2, "expert": 2},
        {"tensor": 2, "shard": 2, "expert": 2},
        {"pipeline": 3, "pipeline_schedule": "zero_bubble"},
    ]
    for stop, layout in zip((3, 5, 7, None), layouts, strict=True):
        jobs.fit(on(broken, layout), processes(layout), stop_at=stop)
    assert max(jobs.column(unbroken, "grad_norm")) > 0.5
    for name, kind in (("loss", "train"), ("grad_norm", "train"), ("balance_loss", "train"), ("loss", "eval")):
        assert jobs.column(broken, name, kind) == pytest.approx(jobs.column(unbroken, name, kind), abs=1e-4)
    exported = plain.load(f"{broken['output']}/model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    loss, _ = plain.loss_of(exported, plain.documents([20, 7, 33], seed=1))
    assert loss.item() == pytest.approx(jobs.column(broken, "loss", "eval")[-1], rel=2e-5)
    assert f"step 9/9  loss {jobs.column(broken, 'loss')[-1]:.4f}" in jobs.said(broken)  # rank 0 has no output layer


@pytest.mark.slow
def test_a_resume_on_one_layout_is_bit_identical_with_dropout(setup):
    layout = {"context": 2, "context_exchange": "ring", "pipeline": 2}
    settings = {"train__length": 2, "model__overrides": {"attention_dropout": 0.2}, "model__init": "random"}
    unbroken, broken = (on(setup(UNEVEN, output=name, **settings), layout) for name in ("unbroken", "broken"))
    jobs.fit(unbroken, 4)
    jobs.fit(broken, 4, stop_at=1)
    jobs.fit(broken, 4)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(unbroken))


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor": 2, "pipeline": 2, "pipeline_schedule": "zero_bubble"},
        {"context": 2, "context_exchange": "ring", "reduce_dtype": "bf16"},
    ],
    ids=named,
)
def test_layouts_train_in_bf16(setup, layout):
    config = configure(setup, "llama", layout, train__precision="bf16")
    jobs.fit(config, processes(layout))
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], UNEVEN)[2], within=16 * 2**-8)
    assert "warning" not in jobs.said(config)


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("llama", {"tensor": 2, "context": 2, "pipeline": 2}, {"model__lora": {"rank": 3}}),
        ("deep", {"pipeline": 2}, {"model__freeze": ["embeddings", "layers 0-4", "*.norm.*"]}),  # all of a stage
        jobs.slow(
            "deep_moe",
            {"tensor": 2, "shard": 2, "expert": 2},
            {"optimizer__kind": "adafactor", "optimizer__momentum": "auto"},
        ),
    ],
    ids=["lora", "frozen-stage", "adafactor"],
)
def test_three_steps_match_one_process(setup, family, layout, settings):
    common = {"train__length": 3, "optimizer__lr": 0.1} | settings
    single = configure(setup, family, {}, output="single", **common)
    spread = configure(setup, family, layout, **common)
    jobs.fit(single)
    jobs.fit(spread, processes(layout))
    plain.assert_close(jobs.stored(spread, "optimizer/"), jobs.stored(single, "optimizer/"))
    name = "adapter_model.safetensors" if "model__lora" in settings else "model.safetensors"
    plain.assert_close(*(load_file(f"{config['output']}/model/{name}") for config in (spread, single)))


def test_one_process_offloads_too(setup):
    config = configure(setup, "llama", {"offload": True})
    with jobs.Job(1, jobs.fit, config) as job:  # apart, since it starts a process group
        assert job.statuses() == [0], job.said()
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], UNEVEN)[2])


class FailsBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("no kernel for that")


def fit_with_broken_layers(config):
    def fused(model, library):
        for name, norm in model.named_modules():
            if name.endswith("input_layernorm"):
                yield norm, lambda hidden, norm=norm: FailsBackwards.apply(type(norm).forward(norm, hidden))

    with mock.patch.object(layers, "fused", fused):
        jobs.fit(config)


@pytest.mark.parametrize("layout", [{"shard": 2}, {"pipeline": 2}], ids=named)
def test_a_kernel_that_fails_in_its_backward_pass_leaves_no_trace(setup, layout):
    config = configure(setup, "llama", layout)
    jobs.on_ranks(2, fit_with_broken_layers, config)
    assert "Not using lean layers: no kernel for that" in jobs.said(config)
    assert "no padding" in jobs.said(config)
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], UNEVEN)[2])


class NoRecompiles(Callback):
    def on_start(self, state):
        torch.compiler.set_stance("fail_on_recompile")


def traced(config, watch):
    """Traced and partitioned as for a GPU, without the minutes that the C++ compiler would take."""
    real = torch.compile
    torch.compile = lambda function, **options: real(function, **(options | {"backend": "aot_eager_decomp_partition"}))
    jobs.fit(config, callbacks=[NoRecompiles()] if watch else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tensor": 2, "recompute": "operations"}),
        ("llama", {"pipeline": 2, "pipeline_schedule": "zero_bubble", "swap_activations": True}),
        ("mixtral", {"context": 2, "expert": 2}),
    ],
    ids=named,
)
def test_compiled_layouts_keep_the_gradients(setup, family, layout):
    config = configure(setup, family, {"compile": True} | layout)
    # A context rank that had no target in the probe compiles its loss in the first step.
    jobs.on_ranks(2, traced, config, "context" not in layout)
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], UNEVEN)[2])
    assert "compiled blocks" in jobs.said(config)
    assert "warning: Not" not in jobs.said(config)


def captures(config):
    real = torch.compile
    torch.compile = lambda function, **options: real(function, **(options | {"backend": "eager"}))
    jobs.fit(config)
    return torch._dynamo.utils.counters["compiled_autograd"]["captures"]


@pytest.mark.slow
def test_compiled_autograd(setup):
    documents = plain.documents([40] * 4)
    config = configure(setup, "llama", {"shard": 2, "compiled_autograd": True}, documents)
    assert min(jobs.on_ranks(2, captures, config)) > 0
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], documents)[2])
    assert "warning: Not" not in jobs.said(config)


@pytest.mark.parametrize(
    ("family", "layout", "ranks", "reason", "nearest"),
    [
        ("llama", "tensor=4", 4, "does not divide the model's 2 key and value heads", "shard=2 tensor=2"),
        ("gpt2", "tensor=2", 2, "no tensor plan of its own", "shard=2 tensor=1"),
        ("llama", "tensor=2 tensor_plan={q_proj:\\ colwise}", 2, "have to come together", "shard=2 tensor=1"),
        (
            "phi3",
            "tensor=2 tensor_plan={gate_up_proj:\\ colwise,down_proj:\\ rowwise}",
            2,
            "side by side",
            "shard=2 tensor=1",
        ),
        ("lfm2", "context=2", 2, "recurrent or convolution layers", "shard=2 context=1"),
        ("bloom", "context=2", 2, "cannot be packed", "shard=2 context=1"),
        ("llama", "context=3 context_exchange=heads", 6, "a rank's 4 heads", "shard=3 context=2"),
        ("llama", "pipeline=2 pipeline_chunks=2", 2, "4 stages need a block each", "shard=2 pipeline=1"),
        ("llama", "expert=2", 2, "has no experts", "expert=1"),
        ("mixtral", "expert=3", 6, "the model's 4 experts", "expert=2"),
        ("mixtral", "expert=2 replicate=2", 2, "layout.shard x layout.context = 1", "expert=1"),
        ("llama", "tensor=2", 1, "job's 1 process; pass --nproc 2", "tensor=1"),
        ("llama", "replicate=2", 3, "job's 3 processes; pass --nproc 2", "replicate=1 shard=3"),
    ],
)
def test_an_impossible_layout_is_refused_from_the_config_alone(family, layout, ranks, reason, nearest):
    words = [f"layout.{word}".replace("\\", " ") for word in layout.replace("\\ ", "\\").split()]
    model = Architecture(families.config_of(family), None, "").meta_model()
    with pytest.raises(InputError) as refusal:
        divisibility.check_degrees(model, load_config(None, words).layout, ranks)
    assert reason in str(refusal.value)
    advice = [f"layout.{word}" for word in nearest.split()]
    assert str(refusal.value).endswith(f"is {' '.join(advice)}")
    kept = [word for word in words if word.partition("=")[0] not in str(advice).replace("=", "'").split("'")]
    divisibility.check_degrees(model, load_config(None, kept + advice).layout, ranks)


def test_a_plan_that_matches_nothing_is_an_error():
    model = Architecture(families.config_of("llama"), None, "").meta_model()
    with pytest.raises(InputError, match=r"did you mean mlp\.up_proj"):
        divisibility.check_degrees(model, schema.Layout(tensor=2, tensor_plan={"mlp.upproj": "colwise"}), 2)


def test_auto_axes_take_what_is_left():
    assert divisibility.resolve_degrees(schema.Layout(replicate="auto", shard=2), 6).replicate == 3
    assert divisibility.resolve_degrees(schema.Layout(replicate=2, tensor=2, context="auto"), 12).shard == 3


@pytest.mark.slow
def test_smollm_fine_tunes_on_real_chats(smollm, shared_data, tmp_path_factory):
    def losses(layout):
        config = {
            "output": str(tmp_path_factory.mktemp("smollm")),
            "model": {"name": smollm},
            "data": {"train": str(shared_data / "sharegpt_identity.json"), "seq_len": 96},
            "train": {"batch_size": 2, "length": 4},
            "optimizer": {"lr": 1e-4},
            "layout": {"device": "cpu"} | layout,
        }
        return jobs.on_ranks(processes(layout), three_losses, config)[0]

    single = losses({})
    for layout in ({"tensor": 3}, {"context": 2}, {"pipeline": 2}):
        assert losses(layout) == pytest.approx(single, abs=1e-4), layout


class Enough(Exception):
    pass


def three_losses(config):
    """Breaks off before the checkpoint, which would take longer than the steps."""

    class Watch(Callback):
        def on_metrics(self, state, record):
            losses.append(record["loss"])
            if len(losses) == 3:
                raise Enough

    losses = []
    with pytest.raises(Enough):
        jobs.fit(config, callbacks=[Watch()])
    return losses
