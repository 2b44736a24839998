"""An export can replace its base model: it has the same class, tensor names and files."""

import json
import logging
import resource
import shutil
import stat
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.pytorch_utils import Conv1D

from samestep import Trainer
from samestep.checkpoint.run_folder import RunFolder
from samestep.errors import RunError
from samestep.export.base_files import BaseFiles
from samestep.export.check import differences
from samestep.export.convert import export_checkpoint
from samestep.inference import sample

import families
import jobs
import media_models
import plain

DOCUMENTS = plain.documents([21, 9, 14])
IDS = torch.tensor([DOCUMENTS[1]["input_ids"]])
TEXT = "Who's there, at 12:45?</s>"
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
LORA = {"rank": 2, "alpha": 8}

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": families.VOCABULARY, "pad_token_id": 0}
_QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, **_TEXT}
_QWEN_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}
_LLAMA4_VISION = {**_SHAPE, "num_hidden_layers": 1, "image_size": 8, "patch_size": 2, "vision_output_dim": 16}
_LLAMA4_VISION |= {"projector_input_dim": 16, "projector_output_dim": 16}
MULTIMODAL = {
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN, "vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": _QWEN | _QWEN_MOE, "vision_config": _QWEN_VISION}),
    "whole_llama4": (
        "llama4",
        {"text_config": families.config_of("llama4").to_dict(), "vision_config": _LLAMA4_VISION},
    ),
    "gemma3": (
        "gemma3",
        {"text_config": _TEXT, "vision_config": {**_SHAPE, "image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
}


def read(file):
    return json.loads(Path(file).read_text())


def edit(file, without=(), **fields):
    Path(file).write_text(json.dumps({k: v for k, v in read(file).items() if k not in without} | fields))


def tensors(folder):
    return {key: t for file in Path(folder).glob("model*.safetensors") for key, t in load_file(file).items()}


def add_tensors(folder, more):
    save_file({key: t.clone() for key, t in tensors(folder).items()} | more, folder / "model.safetensors")


def add_tokenizer(folder):
    """In the files that transformers 4 wrote, as most published models have it."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    letters = [*special.values(), *map(chr, range(33, 127)), "Ġ", "Ċ", "ĉ", "Ã"]
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, merges=[]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special.values()))
    core.save(str(folder / "tokenizer.json"))
    special["unk_token"] = "<pad>"  # or Qwen's class adds one
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    (folder / "tokenizer.model").write_bytes(b"tokenizer.json is read in its place")


@pytest.fixture
def published(tmp_path, model_of):
    """The folder of a family's tiny model, with the other files of a published one."""

    def make(family):
        folder = tmp_path / "base"
        if family in MULTIMODAL:
            torch.manual_seed(0)
            kind, fields = MULTIMODAL[family]
            model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(kind, **fields))
            for weight in model.parameters():
                weight.data.add_(torch.randn_like(weight) * 0.1)
            model.save_pretrained(folder)
            (folder / "preprocessor_config.json").write_text('{"size": 8}')
            if family.startswith("qwen"):
                add_tensors(folder, {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
        else:
            shutil.copytree(model_of(family), folder)
        add_tokenizer(folder)
        (folder / "LICENSE").write_text("Do as you like.")
        return folder

    return make


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Those of an export that is written outside a run."""
    monkeypatch.setattr(logging.getLogger("samestep"), "propagate", True)
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


def export(config, to, **options):
    return export_checkpoint(RunFolder(config["output"]).checkpoint(), to, **options)


def trained_model(config):
    """The base in plain transformers, with the checkpoint's tensors put in or added by hand."""
    model, stored = plain.load(config["model"]["name"]), jobs.stored(config, "model/")
    for name, tensor in stored.items():
        if ".lora_A." in name:
            layer = model.get_submodule(name.partition(".lora_A.")[0])
            change = stored[name.replace("lora_A", "lora_B")] @ tensor * LORA["alpha"] / LORA["rank"]
            layer.weight.data.add_(change.T if isinstance(layer, Conv1D) else change)
        elif ".lora_B." not in name:
            model.get_parameter_or_buffer(name).data.copy_(tensor)
    return model


@torch.no_grad()
def behavior(model):
    greedy = model.generate(input_ids=IDS, max_new_tokens=2, do_sample=False, use_cache=False)
    return model(input_ids=IDS, use_cache=False).logits, greedy.tolist()


def assert_behaves(model, wanted):
    logits, greedy = behavior(model)
    torch.testing.assert_close(logits, wanted[0], rtol=1e-5, atol=1e-5)
    assert greedy == wanted[1]


def own_class(base):
    return getattr(hf, read(base / "config.json")["architectures"][0])


def assert_replaces(folder, base, wanted):
    assert {key: t.shape for key, t in tensors(folder).items()} == {key: t.shape for key, t in tensors(base).items()}
    assert read(folder / "config.json") == read(base / "config.json")
    for kind in (own_class(base), hf.AutoModelForCausalLM):
        model, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        assert_behaves(model, wanted)
    assert_same_files(folder, base)


def assert_same_files(folder, base, *but):
    for file in base.iterdir():
        if file.name not in ("config.json", "generation_config.json", "model.safetensors", *but):
            assert (folder / file.name).read_bytes() == file.read_bytes()
    ours, theirs = (hf.AutoTokenizer.from_pretrained(each)(TEXT).input_ids for each in (folder, base))
    assert ours == theirs and len(ours) > 20


def every_family(*quick):
    return [family if family in quick else jobs.slow(family) for family in (*families.FAMILIES, *MULTIMODAL)]


@pytest.mark.parametrize("family", every_family("mixtral", "qwen3_5"))
def test_a_full_export_replaces_its_base(setup, published, family):
    base = published(family)
    config = setup(DOCUMENTS, model__name=str(base), train__length=2)
    jobs.fit(config)
    folder, wanted = Path(config["output"], "model"), behavior(trained_model(config))
    assert not torch.allclose(wanted[0], behavior(plain.load(base))[0], atol=1e-2)
    assert_replaces(folder, base, wanted)
    untrained = {
        key: t for key, t in tensors(base).items() if key.startswith(("mtp.", "model.visual.", "vision_model."))
    }
    jobs.assert_identical({key: t for key, t in tensors(folder).items() if key in untrained}, untrained)
    assert f"The export matches {base} in its class, tensors and files" in jobs.said(config)


@pytest.mark.parametrize("family", every_family("gpt2", "qwen3_5"))
def test_an_adapter_loads_onto_its_base_and_its_merge_replaces_it(setup, published, tmp_path, family):
    base = published(family)
    lora = LORA | ({"targets": ["in_proj", "x_proj"]} if family == "mamba" else {})
    config = setup(DOCUMENTS, model__name=str(base), model__lora=lora, train__length=2)
    jobs.fit(config)
    adapter, wanted = Path(config["output"], "model"), behavior(trained_model(config))
    assert not torch.allclose(wanted[0], behavior(plain.load(base))[0], atol=1e-3)
    assert_behaves(peft.PeftModel.from_pretrained(own_class(base).from_pretrained(base), adapter), wanted)
    assert_behaves(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), wanted)
    assert_behaves(own_class(base).from_pretrained(adapter), wanted)
    causal = hf.AutoModelForCausalLM.from_pretrained(base)
    if isinstance(causal, own_class(base)):
        assert_behaves(hf.AutoModelForCausalLM.from_pretrained(adapter), wanted)
    else:  # it is the language model alone, onto which the adapter must not load as nothing
        assert_behaves(hf.AutoModelForImageTextToText.from_pretrained(adapter), wanted)
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(causal, adapter)
    assert_same_files(adapter, base, "tokenizer_config.json")  # which takes over what config.json implied
    assert_replaces(merged := export(config, tmp_path / "merged", merge=True), base, wanted)
    if family in MULTIMODAL:
        # One seed gives every model the same noise, so a low temperature is needed for the adapter to show.
        ours, whole, before = (sample(str(folder), "hi", 48, 0.1, 0) for folder in (adapter, merged, base))
        assert ours == whole != before


def untrained(setup, base, **settings):
    """A config with a checkpoint of step 0."""
    config = setup(DOCUMENTS, model__name=str(base), **settings)
    Trainer(config).save()
    return config


@pytest.mark.parametrize("form", ["no prefix", "both tied names", "fused experts", "an archive with more"])
def test_tensors_keep_the_form_that_the_base_has_them_in(setup, model_of, tmp_path, form):
    family = {"no prefix": "gpt2", "fused experts": "mixtral"}.get(form, "llama")
    base, model = tmp_path / "base", plain.load(model_of(family))
    stored = {key: t.clone() for key, t in (model.transformer if form == "no prefix" else model).state_dict().items()}
    model.config.save_pretrained(base)
    if form == "an archive with more":
        torch.save(stored := stored | {"model.layers.2.eh_proj.weight": torch.randn(3, 3)}, base / "pytorch_model.bin")
    else:
        save_file(stored, base / "model.safetensors")
    config = setup(DOCUMENTS, model__name=str(base), train__length=1)
    jobs.fit(config)
    found = tensors(folder := Path(config["output"], "model"))
    assert found.keys() == stored.keys()
    assert_behaves(plain.load(folder), behavior(trained_model(config)))
    if family == "llama":
        assert torch.equal(found["lm_head.weight"], found["model.embed_tokens.weight"])


def test_layers_that_a_run_cuts_off_are_not_carried_over(setup, published, tmp_path, warnings):
    config = untrained(setup, published("llama"), model__overrides={"num_hidden_layers": 1})
    folder = export(config, tmp_path / "out")
    assert not any("layers.1" in key for key in tensors(folder))
    assert read(folder / "config.json")["num_hidden_layers"] == 1
    assert "lacks the tensors model.layers.1." in warnings()


def test_a_vision_language_model_tuned_on_text_keeps_its_processor(setup, tmp_path):
    pytest.importorskip("PIL")
    base = media_models.folder_of("gemma3", tmp_path)
    folder = export(untrained(setup, base), tmp_path / "out")
    chat = media_models.chat([media_models.picture(0), "What?"], "That.")
    ours, theirs = (media_models.encode(hf.AutoProcessor.from_pretrained(each), chat) for each in (folder, base))
    jobs.assert_identical(dict(ours), dict(theirs))
    assert "pipeline_tag: image-text-to-text" in (folder / "README.md").read_text()


def test_a_processors_options_are_written_into_the_bases_older_file_too(setup, write, tmp_path):
    pytest.importorskip("PIL")
    base = Path(media_models.folder_of("llava", tmp_path))
    old = read(base / "processor_config.json")["image_processor"]
    (base / "preprocessor_config.json").write_text(json.dumps(old))
    edit(base / "processor_config.json", without=["image_processor"])
    chats = write("chats.jsonl", [{"messages": CHAT}] * 3)
    folder = export(
        untrained(setup, base, model__processor={"do_normalize": False}, data__train=chats), tmp_path / "out"
    )
    assert old["do_normalize"] and read(folder / "preprocessor_config.json") == old | {"do_normalize": False}
    assert not hf.AutoProcessor.from_pretrained(folder).image_processor.do_normalize


@pytest.mark.slow
def test_added_tokens_reach_the_adapter_and_the_merge_of_a_multimodal_base(setup, published, write, tmp_path):
    base, chats = published("qwen3_5"), write("chats.jsonl", [{"messages": CHAT}] * 3)
    settings = {"model__lora": LORA, "model__chat_template": "chatml", "data__train": chats, "train__length": 2}
    jobs.fit(config := setup(DOCUMENTS, model__name=str(base), **settings))
    merged = export(config, tmp_path / "merged", merge=True)
    wanted = behavior(plain.load(merged))
    assert wanted[0].shape[-1] == 103
    assert torch.equal(tensors(merged)["lm_head.weight"], jobs.stored(config)["model/lm_head.weight"])
    assert_behaves(own_class(base).from_pretrained(merged), wanted)
    assert_behaves(peft.AutoPeftModelForCausalLM.from_pretrained(Path(config["output"], "model")), wanted)


def test_code_that_auto_map_names_is_copied_and_never_run(setup, published, tmp_path, warnings):
    base = published("llama")
    edit(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling_x.X", "AutoModel": "org/other--far.Y"})
    (base / "modeling_x.py").write_text("from .helpers import a\nraise SystemExit\n")
    for name in ("helpers.py", "my_training_script.py"):
        (base / name).write_text("raise SystemExit\n")
    folder = export(config := untrained(setup, base), tmp_path / "out")
    assert sorted(file.name for file in folder.glob("*.py")) == ["helpers.py", "modeling_x.py"]
    assert read(folder / "config.json") == read(base / "config.json") and not warnings()
    (base / "modeling_x.py").unlink()
    assert "auto_map" not in read(export(config, tmp_path / "other") / "config.json")
    assert "modeling_x.py is not there" in warnings()


@pytest.mark.parametrize(
    ("overrides", "theta"),
    [({}, 5e5), ({"rope_theta": 1e6}, 1e6), ({"rope_parameters": {"rope_type": "default", "rope_theta": 2e6}}, 2e6)],
)
def test_the_config_keeps_the_spelling_that_older_readers_know(setup, published, tmp_path, overrides, theta):
    base = published("llama")
    old = {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "float32", "its_own_field": 1}
    edit(base / "config.json", without=("rope_parameters", "dtype"), **old)
    folder = export(untrained(setup, base, model__overrides=overrides), tmp_path / "out", precision="bf16")
    assert read(folder / "config.json") == read(base / "config.json") | overrides | {
        "rope_theta": theta,
        "torch_dtype": "bfloat16",
    }
    assert hf.AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"] == theta


def test_a_new_template_and_its_tokens_are_written_into_the_bases_files(setup, published, write, tmp_path, warnings):
    base = published("llama")
    edit(base / "tokenizer_config.json", chat_template="the old one")
    (base / "chat_template.json").write_text('{"chat_template": "the old one"}')
    (base / "added_tokens.json").write_text("{}")
    chats = write("chats.jsonl", [{"messages": CHAT}] * 3)
    config = untrained(setup, base, model__chat_template="chatml", data__train=chats)
    folder = export(config, tmp_path / "out")
    ours, runs = map(hf.AutoTokenizer.from_pretrained, (folder, RunFolder(config["output"]).checkpoint().model_files))
    ids = ours.apply_chat_template(CHAT)["input_ids"]
    assert ids == runs.apply_chat_template(CHAT)["input_ids"] and {101, 102} < set(ids)
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode("<|im_end|>").ids == [102]
    assert read(folder / "added_tokens.json") == {"<|im_start|>": 101, "<|im_end|>": 102}
    for file in ("tokenizer_config.json", "chat_template.json"):
        assert read(folder / file)["chat_template"] == runs.chat_template
    assert (folder / "tokenizer.model").exists() and read(folder / "config.json")["vocab_size"] == 103
    assert not warnings()


@pytest.mark.parametrize("fate", ["gone", "config", "tokenizer"])
def test_a_base_that_is_gone_or_changed_is_not_copied_from(setup, published, tmp_path, warnings, fate):
    base = published("llama")
    config, before = untrained(setup, base), hf.AutoTokenizer.from_pretrained(base)(TEXT).input_ids
    wanted = behavior(plain.load(base))
    if fate == "gone":
        shutil.rmtree(base)
    elif fate == "config":
        edit(base / "config.json", rms_norm_eps=0.5)
    else:
        edit(base / "tokenizer.json", normalizer={"type": "Lowercase"})
    folder = export(config, tmp_path / "out")
    assert "The export is written without" in warnings()
    assert_behaves(plain.load(folder), wanted)
    assert hf.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == before
    assert read(folder / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert fate == "tokenizer" or read(folder / "config.json")["rope_theta"] == 1e4


@pytest.mark.parametrize("family", ["gpt_oss", jobs.slow("deepseek_v3"), "qwen3_5"])
def test_random_weights_from_a_quantised_config_export(setup, published, tmp_path, family):
    base = published(family)
    edit(base / "config.json", quantization_config={"quant_method": "mxfp4" if family == "gpt_oss" else "fp8"})
    config = untrained(setup, base, model__init="random")
    folder = export(config, tmp_path / "out")
    assert "quantization_config" not in (folder / "config.json").read_text()
    jobs.assert_identical(dict(plain.load(folder).named_parameters()), {
        name: t for name, t in jobs.stored(config, "model/").items() if "e_score" not in name
    })  # fmt: skip


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5", jobs.slow("gpt2")])
def test_a_loaded_model_that_is_given_to_the_trainer_replaces_its_base(setup, published, family):
    base = published(family)
    edit(base / "generation_config.json", without=["_from_model_config"], do_sample=True, top_k=7)
    config, model = setup(DOCUMENTS, train__length=1), hf.AutoModelForCausalLM.from_pretrained(base)
    del config["model"]
    Trainer(config, model=model).fit()
    assert_replaces(folder := Path(config["output"], "model"), base, behavior(model.eval()))
    assert hf.GenerationConfig.from_pretrained(folder).top_k == 7


def test_a_given_model_with_random_weights_takes_no_tensor_from_the_folder_of_its_config(setup, published, tmp_path):
    add_tensors(base := published("llama"), {"mtp.fc.weight": torch.ones(1)})
    config, model = setup(DOCUMENTS), hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base))
    del config["model"]
    folder = Trainer(config, model=model).export(tmp_path / "out")
    assert tensors(folder).keys() == tensors(base).keys() - {"mtp.fc.weight"}
    assert "Random weights, with the shape of `base`" in (folder / "README.md").read_text()


def test_a_classifier_gets_its_bases_tokenizer_or_a_warning(published, tmp_path, warnings):
    def saved(name, model):
        config = {"output": str(tmp_path / name), "layout": {"device": "cpu"}, "log": {"to": []}}
        rows = [{"input_ids": [5, 6, 7], "labels": 1}] * 16
        return Trainer(config, model=model, train_data=rows).export(tmp_path / f"{name}-out")

    base, labels = published("llama"), {0: "no", 1: "yes", 2: "maybe"}
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, id2label=labels).eval()
    folder = saved("first", model)
    scores = model(**hf.AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt")).logits[0].softmax(-1)
    (answer,) = hf.pipeline("text-classification", model=str(folder), device="cpu")(TEXT)
    assert answer == {"label": labels[scores.argmax().item()], "score": pytest.approx(scores.max().item())}
    assert "pipeline_tag: text-classification" in (folder / "README.md").read_text()
    assert "its class is LlamaForSequenceClassification" in warnings()

    model.resize_token_embeddings(110, mean_resizing=False)
    assert not (saved("resized", model) / "tokenizer.json").exists()
    assert "without a tokenizer: the module's vocabulary is not that of" in warnings()
    model.extra = torch.nn.Linear(2, 2)
    assert "extra.weight" in tensors(saved("altered", model)) and "in extra.bias, extra.weight" in warnings()


def test_the_check_says_what_differs(published, tmp_path):
    base = published("llama")
    folder = shutil.copytree(base, tmp_path / "out")
    assert differences(BaseFiles(str(base)), folder, tensors=True, tokenizer=True) == ([], [])
    add_tensors(base, {"mtp.fc.weight": torch.ones(1)})
    add_tensors(folder, {"model.norm.weight": torch.ones(5), "new": torch.ones(1)})
    edit(folder / "config.json", architectures=["LlamaModel"])
    for name in ("tokenizer.model", "LICENSE"):
        (folder / name).unlink()
    assert differences(BaseFiles(str(base)), folder, tensors=True, tokenizer=True) == (
        [
            "its class is LlamaModel, and the base's is LlamaForCausalLM",
            "it lacks the tensors mtp.fc.weight",
            "it adds the tensors new",
            "it resizes model.norm.weight from (32,) to (5,)",
            "it lacks the files tokenizer.model",
        ],
        ["LICENSE"],
    )


def test_a_later_export_removes_the_tokenizer_files_of_an_earlier_one(setup, published, tmp_path):
    base = published("llama")
    folder = export(untrained(setup, base), tmp_path / "out")
    other = {"model__init": "random", "model__tokenizer": "bytes", "model__overrides": {"vocab_size": 258}}
    export(untrained(setup, base, output="bytes", **other), folder)
    assert sorted(file.name for file in folder.glob("*token*")) == ["tokenizer.json", "tokenizer_config.json"]
    assert hf.AutoTokenizer.from_pretrained(folder)("a").input_ids == [256, 97]


def test_an_export_of_a_read_only_run_and_base_can_be_written_to(setup, published, tmp_path):
    config = untrained(setup, base := published("llama"))
    locked = [path for root in (base, Path(config["output"])) for path in (root, *root.rglob("*"))]
    for path in locked:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        folder = export(config, tmp_path / "out")
        assert sample(config["output"], "hi", 2, 0, 0).startswith("hi")
    finally:
        for path in locked:
            path.chmod(0o755)
    # root may write anywhere, so the permissions themselves are the evidence.
    assert all(path.stat().st_mode & stat.S_IWUSR for path in (folder, *folder.iterdir()))


def test_a_failed_write_of_the_weights_is_one_message_and_leaves_nothing(setup, published, tmp_path):
    config, limits = untrained(setup, published("llama")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot write the export .*out: .*File too large"):
            export(config, tmp_path / "exports" / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((tmp_path / "exports").iterdir()) == []
