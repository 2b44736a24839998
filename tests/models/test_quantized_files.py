"""Published quantized checkpoints. Each is written, and dequantized for the reference, by its format's library."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.pytorch_utils import Conv1D

from samestep import InputError
from samestep.checkpoint.run_folder import RunFolder
from samestep.config.schema import Model
from samestep.export.convert import export_checkpoint
from samestep.models.architecture import Architecture
from samestep.models.pretrained import pretrained_weights
from samestep.models.quantized_files import FileFormat

import families
import jobs
import plain
import quantized

DOCUMENTS = plain.documents([41, 3, 17, 26, 9])
TWO_STEPS = jobs.KEEP_GRADIENTS | {"train__length": 2, "optimizer__lr": 1.0, "model__lora": {"rank": 3}}


def with_bitsandbytes(source, folder, **options):
    """Each writer returns a plain model with the dequantized weights."""
    from bitsandbytes import functional, nn

    settings = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder, max_shard_size="4KB")  # so that a weight's parts are in several files
    reference = plain.load(source)
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear4bit):
            weight, target = (
                functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state),
                reference.get_submodule(path),
            )
            target.weight.data.copy_(weight.T if isinstance(target, Conv1D) else weight)
    return reference


def nf4(source, folder):
    options = {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
    return with_bitsandbytes(source, folder, bnb_4bit_quant_type="nf4", **options)


def fp4(source, folder):
    return with_bitsandbytes(source, folder, bnb_4bit_quant_type="fp4", bnb_4bit_quant_storage="bfloat16")


def save(source, folder, tensors, settings):
    folder.mkdir()
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads(Path(source, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))


def fp8_blocks(source, folder):
    """transformers' quantizer needs a GPU, but its conversions run on a CPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(8, 16)))
    tensors = load_file(Path(source, "model.safetensors"))
    dequantized = dict(tensors)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors |= (parts := Fp8Quantize(quantizer).convert({key: tensors[key]}))
        dequantized[key] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    save(source, folder, tensors, quantizer.quantization_config.to_dict())
    save(source, folder.with_name("dequantized"), dequantized, None)
    return plain.load(folder.with_name("dequantized"))


def fp8_channels(source, folder):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model, reference = plain.load(source), plain.load(source)
    settings = quantization.QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    for path, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            extremes = layer.weight.data.aminmax(dim=1, keepdim=True)
            scale, zero = quantization.utils.calculate_qparams(*extremes, scheme.weights)
            layer.weight_scale.data.copy_(scale)
            rounded = quantization.fake_quantize(layer.weight.data, scale, zero, scheme.weights)
            reference.get_submodule(path).weight.data.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return reference


def mxfp4(source, folder):
    """OpenAI's quantizer needs a GPU, so torchao quantizes, and transformers reads the result as the reference."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    config = families.config_of("gpt_oss")
    config.intermediate_size = 64  # blocks have 32 values
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    model.bfloat16().save_pretrained(source := folder.with_name("unquantized"))
    tensors = load_file(source / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        scales, codes = to_mx(tensors.pop(key).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = codes.unflatten(-1, (-1, 16)), scales.view(torch.uint8)
    save(source, folder, tensors, {"quant_method": "mxfp4", "dequantize": True})
    return plain.load(folder)


@pytest.mark.parametrize(
    ("write_files", "family", "ranks", "held"),
    [
        (nf4, "llama", 2, "10,752 frozen parameters are held in NF4"),  # without the MLP that the file leaves out
        (fp4, "gpt2", 1, None),
        (fp8_blocks, "qwen2_moe", 1, None),
        (fp8_channels, "qwen3", 1, None),
        (mxfp4, "gpt_oss", 1, "49,152 frozen parameters are held in MXFP4"),
    ],
)
def test_a_published_checkpoint_is_a_frozen_base_or_trains_in_full(
    setup, model_of, tmp_path, write_files, family, ranks, held
):
    reference = write_files(model_of(family), base := tmp_path / "base")
    expected = {name: weight.detach().clone() for name, weight in reference.named_parameters()}
    loss = plain.loss_of(reference, DOCUMENTS)[0].item()

    full = setup(DOCUMENTS, output="full", model__name=str(base), train__length=1, optimizer__lr=0)
    jobs.fit(full)
    assert jobs.column(full, "loss") == pytest.approx([loss], rel=2e-5)
    exported = plain.load(tmp_path / "full" / "model")
    torch.testing.assert_close(dict(exported.named_parameters()), expected, rtol=1e-6, atol=0)
    assert "The export matches" in jobs.said(full) and "no place for" not in jobs.said(full)

    config = setup(DOCUMENTS, model__name=str(base), **TWO_STEPS)
    quantized.assert_trains_on(reference, config, DOCUMENTS, ranks)
    assert held in jobs.said(config) if held else "are held in" not in jobs.said(config)


def test_quantize_rounds_only_what_is_not_yet_in_4_bits(setup, tmp_path):
    reference = quantized.round_to_nf4(mxfp4(None, base := tmp_path / "base"), leave_out=["experts"])
    config = setup(DOCUMENTS, model__name=str(base), model__quantize="nf4", **TWO_STEPS)
    experts = reference.model.layers[0].mlp.experts.down_proj.detach().clone()
    quantized.assert_trains_on(reference, config, DOCUMENTS)
    assert "held in MXFP4 and NF4" in jobs.said(config)
    merged = export_checkpoint(RunFolder(config["output"]).checkpoints.newest(), tmp_path / "merged", merge=True)
    assert torch.equal(plain.load(merged).model.layers[0].mlp.experts.down_proj, experts)


@pytest.mark.slow
def test_a_published_base_is_dequantized_for_expert_parallelism(setup, tmp_path):
    reference = mxfp4(None, base := tmp_path / "base")
    config = setup(DOCUMENTS, model__name=str(base), layout__expert=2, **TWO_STEPS)
    quantized.assert_trains_on(reference, config, DOCUMENTS, 2)


@pytest.mark.parametrize(("scales", "block"), [((2, 3), (128, 128)), ((192, 1), (1, 320)), ((), (192, 320))])
def test_an_fp8_scale_covers_its_block_even_if_the_last_is_partial(scales, block):
    values, scales = torch.randn(192, 320).to(torch.float8_e4m3fn), torch.rand(scales)
    weight = FileFormat("fp8", (128, 128)).dequantize("w", {"": values, "_scale_inv": scales})
    rows, columns = torch.arange(192)[:, None] // block[0], torch.arange(320) // block[1]
    assert torch.equal(weight, values.float() * torch.atleast_2d(scales)[rows, columns])


def test_an_fp8_weight_without_its_scale_is_refused(model_of, tmp_path):
    fp8_blocks(model_of("llama"), base := tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(InputError, match=r"1\.mlp\.up_proj\.weight is stored in fp8, and no scale"):
        list(pretrained_weights(Architecture.load(Model(name=str(base))).meta_model(), str(base)))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "int", "num_bits": 8}}}},
    ],
)
def test_another_format_is_refused_by_name(settings):
    with pytest.raises(InputError, match=f"is quantized with {settings['quant_method']}"):
        FileFormat.from_config("base", {"quantization_config": settings})
