"""The default path on real accelerators. Each test skips without the device that it needs.

`make gpu-check` runs these. In its rehearsal on the null GPU they run too, and compare no values.
"""

import itertools
from pathlib import Path

import peft
import pytest
import same_bits
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from samestep import Callback, Trainer, null_gpu
from samestep.inference import sample
from samestep.kernels import attention
from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.kernels.cross_entropy import LogitRule, chunked_cross_entropy
from samestep.models.packed import KERNELS
from samestep.parallel.prefixes import SharedPrefixes

import families
import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 32, 8, 37, 4, 16])
FLASH = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
needs_flash = pytest.mark.skipif(not FLASH, reason="needs a GPU with flash attention")
needs_fp8 = pytest.mark.skipif(not FLASH or torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with fp8")
needs_card = pytest.mark.skipif(null_gpu.ACTIVE, reason="the null GPU has no stand-in for cuDNN's attention")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}
WITHIN = {precision: 16 * rounding for precision, rounding in ROUNDING.items()} | {"fp32": 2e-5}


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def wide(tmp_path):
    """The folder of a family's model whose heads are wide enough for every kernel."""

    def folder(family, change=lambda model: None):
        config = families.config_of(family)
        config.hidden_size, config.intermediate_size, config.head_dim = 128, 256, 64
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            change(model)
        model.save_pretrained(tmp_path / family)
        return str(tmp_path / family)

    return folder


def assert_close(found, reference, **tolerance):
    """Of two dicts of tensors. The null GPU has only their shapes."""
    assert {name: each.shape for name, each in found.items()} == {name: each.shape for name, each in reference.items()}
    if not null_gpu.ACTIVE:
        plain.assert_close(found, reference, **tolerance)


def kernels_of(config):
    return jobs.said(config).partition("Kernels: ")[2].splitlines()[0]


def step_on(setup, device, family, ranks=1, **settings):
    config = setup(
        DOCUMENTS, family, layout__device=device, layout__micro_batch_tokens=96, **settings, **jobs.KEEP_GRADIENTS
    )
    jobs.fit(config, ranks)
    return config, plain.step(config["model"]["name"], DOCUMENTS)[2]


@gpus(1)
def test_a_run_learns_resumes_evaluates_exports_and_generates(setup):
    """The smoke run, with the device's default precision and kernels."""
    model = {"model__name": str(Path(__file__).parents[2] / "examples/demo/model"), "model__init": "random"}
    steps = null_gpu.read_or_assume(40, 4)
    settings = {"model__tokenizer": "bytes", "train__precision": "auto", "train__length": steps, "optimizer__lr": 4e-3}
    config = setup(DOCUMENTS, layout__device="cuda", **model, **settings)
    config["data"]["eval"] = config["data"]["train"]
    jobs.fit(config, stop_at=steps // 2)
    jobs.fit(config)
    assert jobs.column(config, "step") == list(range(1, steps + 1)) and "no padding" in kernels_of(config)
    exported, _ = plain.loss_of(plain.load(Path(config["output"], "model")), DOCUMENTS)
    if not null_gpu.ACTIVE:
        first, last = jobs.column(config, "loss")[0], jobs.column(config, "loss", "eval")[-1]
        assert last < first / 2 and last == pytest.approx(exported.item(), rel=WITHIN["bf16"])
        assert sample(config["output"], "Hello", max_new_tokens=4, temperature=0, seed=0).startswith("Hello")


@gpus(1)
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "bloom"])
def test_fp32_keeps_the_promise(setup, family):
    config, gradients = step_on(setup, "cuda", family)
    assert_close(jobs.gradients(config), gradients)


@gpus(1)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=needs_flash), "fp16"])
@pytest.mark.parametrize("compile", [False, True])
def test_the_default_kernels_are_used_and_agree(setup, family, precision, compile):
    config, gradients = step_on(setup, "cuda", family, train__precision=precision, layout__compile=compile)
    kernels = kernels_of(config)
    assert f"chunked loss, {'compiled blocks' if compile else 'lean layers'}" in kernels
    assert kernels.startswith("no padding") and not (FLASH and "attention per document" in kernels)
    assert_close(jobs.gradients(config), gradients, within=WITHIN[precision])


def plain_attention(query, key, value, sinks=None, *, lengths, window=None, chunk=None, softcap=None):
    """Each document alone, with all of its scores."""
    outputs = []
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    for q, k, v in zip(*(each[0].split(lengths, dim=1) for each in (query, key, value)), strict=True):
        heads, length, width = q.shape
        keys = torch.arange(length, device=q.device)
        queries = keys[:, None]
        seen = (keys <= queries) & (queries - keys < (window or length))
        seen &= keys // (chunk or length) == queries // (chunk or length)
        scores = q @ k.mT / width**0.5
        scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(heads, length, 1)], dim=2)
        outputs.append(scores.softmax(dim=2)[..., :length] @ v)
    return torch.cat(outputs, dim=1).transpose(0, 1)[None]


ON_ANY_CARD = ("efficient", "per_document")


def attention_cases():
    """Every kernel that samestep has, with all that it can do."""
    for name in KERNELS:
        marks = [needs_card] * (name == "cudnn")
        for precision in ["bf16"] * FLASH + ["fp16"] + ["fp32"] * (name in ON_ANY_CARD):
            yield pytest.param(name, precision, 64, {}, marks=marks, id=f"{name}-{precision}")
        if name != "cudnn":
            yield pytest.param(name, "bf16" if FLASH else "fp16", 64, {"window": 200}, id=f"{name}-window")
        if name in ("flex", "per_document"):  # with Gemma's heads, which need the most shared memory
            special = {"chunk": 256, "softcap": 3.0}
            yield pytest.param(name, "bf16" if FLASH else "fp16", 256, special, id=f"{name}-chunks-cap-sinks")


@gpus(1)
@pytest.mark.parametrize(("name", "precision", "width", "options"), list(attention_cases()))
def test_each_attention_kernel_with_and_without_gradients(name, precision, width, options):
    dtype, lengths, softcap = DTYPES[precision], [700, 2, 129, 1024, 61], options.get("softcap")
    if name not in ON_ANY_CARD and not attention.is_available(name, torch.device("cuda"), dtype):
        pytest.skip(f"{name} is not installed, or not for this GPU")
    torch.manual_seed(0)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    sees = AttentionMask(bounds.cuda(), bounds, 1024, window=options.get("window"), chunk=options.get("chunk"))
    shapes = [(1, heads, sum(lengths), width) for heads in (8, 2, 2)] + [(8,)] * bool(softcap)  # the last are sinks
    half = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
    exact = [tensor.detach().float().requires_grad_() for tensor in half]

    def kernel(query, key, value, sinks=None):
        return KERNELS[name](query, key, value, sees, ScoreMod(softcap=softcap, sinks=sinks))

    def results(output, inputs):
        gradients = torch.autograd.grad(output.float().sin().sum(), inputs)
        return {"output": output} | dict(zip(["query", "key", "value", "sinks"], gradients, strict=False))

    expected = results(plain_attention(*exact, lengths=lengths, **options), exact)
    attention.activate(name)
    try:
        found = results(kernel(*half), half)
        with torch.no_grad():
            found["without gradients"] = kernel(*(tensor.detach() for tensor in half))
    finally:
        attention.set_flash_version(None)
    assert_close(found, expected | {"without gradients": expected["output"]}, within=WITHIN[precision])


@gpus(1)
@pytest.mark.parametrize(("precision", "cap"), [pytest.param("bf16", None, marks=needs_flash), ("fp16", 5.0)])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_loss_with_and_without_gradients(precision, cap, compiled):
    vocabulary = 50257  # GPT-2's: longer than a kernel's block, and no multiple of a vector's length
    torch.manual_seed(0)
    half = [(torch.randn(n, 64, device="cuda") / 2).to(DTYPES[precision]).requires_grad_() for n in (300, vocabulary)]
    exact = [tensor.detach().float().requires_grad_() for tensor in half]
    ids, weights = torch.randint(vocabulary, (300,), device="cuda"), torch.rand(300, device="cuda")
    logits = exact[0] @ exact[1].T
    logits = cap * (logits / cap).tanh() if cap else logits
    ids[:100] = logits[:100].argmax(dim=1)
    expected = F.cross_entropy(logits, ids, reduction="none")
    top_two = logits.detach().topk(2).values
    clear = top_two[:, 0] - top_two[:, 1] > WITHIN[precision] * top_two[:, 0]  # no rounding changes the top choice

    for learning in (False, True):
        with torch.set_grad_enabled(learning):
            loss, losses, hits = chunked_cross_entropy(
                *half, None, ids, weights, LogitRule(cap=cap), compiled=compiled, chunk_rows=128
            )
        assert_close({"sum": loss}, {"sum": expected @ weights}, within=ROUNDING[precision])
        assert_close({"losses": losses}, {"losses": expected}, within=2 * ROUNDING[precision])
        assert_close({"hits": (hits & clear).float()}, {"hits": ((logits.argmax(dim=1) == ids) & clear).float()})
    found, wanted = torch.autograd.grad(loss, half), torch.autograd.grad(expected @ weights, exact)
    assert_close(dict(enumerate(found)), dict(enumerate(wanted)), within=WITHIN[precision])


HALF_PRECISION = [
    pytest.param("bf16", False, marks=needs_flash),
    pytest.param("bf16", True, marks=needs_flash),
    ("fp16", False),
]


@gpus(1)
@pytest.mark.parametrize(("precision", "compile"), HALF_PRECISION)
def test_lora_has_the_gradients_of_peft(setup, wide, tmp_path, precision, compile):
    """The second step is compared, since in the first B is zero and so is A's gradient."""
    settings = jobs.KEEP_GRADIENTS | {"train__length": 2, "train__precision": precision, "optimizer__lr": 1.0}
    settings |= {"layout__device": "cuda", "layout__compile": compile, "layout__micro_batch_tokens": 96}
    config = setup(DOCUMENTS, model__name=wide("llama"), model__lora={"rank": 16, "alpha": 32}, **settings)
    jobs.fit(config, stop_at=1)
    first, adapter = jobs.gradients(config), Trainer(config).export(tmp_path / "first")
    jobs.fit(config)
    assert ("compiled blocks" in kernels_of(config)) == compile
    base = plain.load(config["model"]["name"])
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, torch_device="cpu")
    plain.loss_of(model, DOCUMENTS)[0].backward()
    expected = {name: p.grad for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    second = {name: both - 0.5 * first[name] for name, both in jobs.gradients(config).items()}
    assert_close(second, expected, within=WITHIN[precision])


@gpus(1)
@pytest.mark.parametrize(("precision", "compile"), HALF_PRECISION)
def test_a_shared_prefix_has_the_gradients_of_its_copies(setup, wide, monkeypatch, precision, compile):
    (prefix,) = plain.documents([12], seed=1)
    documents = [{key: prefix[key] + document[key][:30] for key in prefix} for document in DOCUMENTS]
    settings = {"train__precision": precision, "layout__device": "cuda", "layout__compile": compile}
    config = setup(documents, model__name=wide("llama"), **settings, **jobs.KEEP_GRADIENTS)
    divide, batches = SharedPrefixes.divide, []
    monkeypatch.setattr(SharedPrefixes, "divide", lambda *both: batches.append(divide(*both)) or batches[-1])
    jobs.fit(config)
    assert batches[-1].part is not None and ("compiled blocks" in kernels_of(config)) == compile
    assert_close(jobs.gradients(config), plain.step(config["model"]["name"], documents)[2], within=WITHIN[precision])


def route_by_token(model):
    """Rounding must not change a token's experts, so the routers read four well-spaced numbers of its embedding."""
    for embedding in model.get_input_embeddings().weight:
        embedding[:4] = 0.02 * torch.randperm(4)
    for block in model.model.layers:
        block.mlp.gate.weight.copy_(torch.eye(4, model.config.hidden_size))
        block.self_attn.o_proj.weight[:4] = block.mlp.experts.down_proj[:, :4] = 0  # so no block changes them


@gpus(1)
@pytest.mark.parametrize(("precision", "compile"), HALF_PRECISION)
def test_a_mixture_of_experts_in_half_precision(setup, wide, precision, compile):
    settings = {"model__name": wide("mixtral", route_by_token), "train__precision": precision}
    config, gradients = step_on(setup, "cuda", "mixtral", layout__compile=compile, **settings)
    assert "grouped experts" in kernels_of(config) or not FLASH
    assert ("compiled blocks" in kernels_of(config)) == compile
    assert_close(jobs.gradients(config), gradients, within=WITHIN[precision])


@needs_flash
@pytest.mark.parametrize(
    ("family", "kernels", "said"),
    [
        ("gemma2", {}, "FlexAttention"),
        ("gpt_oss", {}, "FlexAttention"),
        pytest.param("llama", {"attention": "cudnn"}, "cuDNN attention", marks=needs_card, id="cudnn"),
        ("llama", {"attention": ["flash", "flex"]}, "compiled blocks"),
        ("llama", {"merge_products": True}, "merged products"),
        ("llama", {"cuda_graphs": True}, "CUDA graphs"),
        ("llama", {"layers": "liger"}, "liger layers"),
    ],
)
def test_each_option_is_used_and_agrees(setup, wide, family, kernels, said):
    liger = "layers" in kernels and pytest.importorskip("liger_kernel")
    settings = {"train__precision": "bf16", "layout__compile": not liger, "layout__kernels": kernels}
    config, gradients = step_on(setup, "cuda", family, model__name=wide(family), **settings)
    assert said in kernels_of(config)
    assert_close(jobs.gradients(config), gradients, within=WITHIN["bf16"])


@needs_fp8
def test_fp8_is_near_the_exact_step(setup, wide):
    pytest.importorskip("torchao")
    settings = {"model__name": wide("llama"), "train__precision": "fp8", "layout__compile": True}
    config, exact = step_on(setup, "cuda", "llama", **settings)
    assert "compiled blocks, fp8 products" in jobs.said(config) and "emulated" not in jobs.said(config)
    found = jobs.gradients(config)
    assert null_gpu.ACTIVE or max((found[name] - exact[name]).norm() / exact[name].norm() for name in exact) < 0.25


@needs_flash
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_deterministic_mode_repeats_and_resumes_bit_for_bit(setup, wide, family):
    documents = plain.documents([1500, 900, 2048, 300] * 2)  # long, so that attention adds over many blocks
    settings = {"model__name": wide(family), "data__seq_len": 2048, "train__precision": "bf16", "train__length": 4}
    settings |= {"layout__device": "cuda", "layout__compile": True, "layout__kernels": {"deterministic": True}}
    straight, resumed = (setup(documents, family, output=name, **settings) for name in ("straight", "resumed"))
    jobs.fit(straight)
    jobs.fit(resumed, stop_at=2)
    torch.compiler.reset()
    jobs.fit(resumed)
    jobs.assert_identical(jobs.stored(resumed), jobs.stored(straight))


@pytest.mark.parametrize("ranks", [pytest.param(count, marks=gpus(count)) for count in (1, 2, 3, 4)])
@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=needs_flash), "fp32"])
def test_a_bitwise_run_exports_the_same_bytes_on_any_number_of_gpus(setup, wide, ranks, precision):
    """It is paused, and goes on with another number of them and with recomputation."""
    documents = plain.documents([1500, 900, 2048, 300, 700, 41] * 2)  # long, so that attention adds over many blocks
    settings = {"model__name": wide("llama"), "model__lora": {"dropout": 0.1}, "model__keep_trainable": ["head"]}
    settings |= {"data__seq_len": 2048, "train__precision": precision, "train__length": 4, "train__bitwise": True}
    straight, resized = (
        setup(documents, output=name, layout__device="cuda", **settings) for name in ("one", "resized")
    )
    jobs.fit(straight)
    jobs.fit(resized | {"train": resized["train"] | {"cross_check_every": 1}}, ranks, stop_at=2)
    jobs.fit(resized | {"layout": {"device": "cuda", "recompute": "full"}}, max(1, ranks - 1))
    if not null_gpu.ACTIVE:
        same_bits.assert_same(resized, straight)
    assert Trainer(resized).replay() or null_gpu.ACTIVE


@gpus(2)
@pytest.mark.parametrize("replicate", [1, 2])
def test_two_gpus(setup, replicate):
    config, gradients = step_on(setup, "cuda", "llama", ranks=2, layout__replicate=replicate)
    assert_close(jobs.gradients(config), gradients)


class Undisturbed(Callback):
    """Steps 3 to 8 raise if they wait for the device or compile."""

    def on_step_end(self, state, requests):
        self.watch(2 <= state.step < 8)

    def on_end(self, state):
        self.watch(False)

    def watch(self, on):
        torch.cuda.set_sync_debug_mode("error" if on else "default")
        torch.compiler.set_stance("fail_on_recompile" if on else "default")


@needs_flash
@pytest.mark.parametrize(
    ("precision", "kernel"), [("bf16", "flash"), ("bf16", "flex"), pytest.param("fp8", "flash", marks=needs_fp8)]
)
def test_steps_between_logs_neither_wait_nor_compile(setup, wide, precision, kernel, monkeypatch):
    monkeypatch.setattr("samestep.trainer.optimization._SMALLEST_CAST", 1 << 14)
    settings = {"train__precision": precision, "train__batch_size": 3, "train__length": 9, "log__every": 100}
    layout = {"layout__device": "cuda", "layout__compile": True, "layout__kernels": {"attention": kernel}}
    config = setup(DOCUMENTS, model__name=wide("llama"), **settings, **layout)
    jobs.fit(config, callbacks=[Undisturbed()])
    assert jobs.column(config, "step") == list(range(1, 10))
    assert "one compiled kernel clips, updates and casts" in jobs.said(config)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_mps(setup):
    config, gradients = step_on(setup, "mps", "llama")
    plain.assert_close(jobs.gradients(config), gradients)
