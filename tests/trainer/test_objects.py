"""Loaded models, tokenizers and datasets give the run that names and files give."""

import itertools
import json
import os

import datasets
import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from transformers import LlamaForCausalLM

from samestep import Callback, InputError, Trainer
from samestep.models.tokenizer import byte_tokenizer

import families
import jobs
import plain
from answering import chat, chat_model
from given import CHATS, assert_same_run, by_names, load, logits, settings, weights

LORA = {"rank": 2, "targets": ["q_proj", "down_proj"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    """A model without a chat template, and with a spare row in its embeddings."""
    model = families.make("llama")
    model.resize_token_embeddings(259, mean_resizing=False)
    for part in (model, byte_tokenizer()):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "base")
    return str(folder)


@pytest.fixture(scope="module")
def reference(folder, tmp_path_factory):
    return by_names(tmp_path_factory.mktemp("reference") / "run", folder, CHATS, CHATS[:2])


CONTAINERS = {
    "list": list,
    "dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
    "iterable dataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "frame": lambda rows: pd.DataFrame(rows, index=range(7, 7 + len(rows))).assign(day=pd.Timestamp(0), note=None),
    "frame from arrow": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    "generator": iter,
}


@pytest.mark.parametrize(
    "container", ["dataset", "frame", "generator", *map(jobs.slow, ("list", "iterable dataset", "frame from arrow"))]
)
def test_a_loaded_model_and_records_give_the_run_of_a_name_and_files(folder, reference, tmp_path, container):
    config, model, make = settings(tmp_path), load(folder), CONTAINERS[container]
    parts = {"tokenizer": hf.AutoTokenizer.from_pretrained(folder)} if container == "dataset" else {}
    before = list(model.parameters())
    trainer = Trainer(config, model=model, train_data=make(CHATS), eval_data=make(CHATS[:2]), **parts)
    trainer.fit()
    assert_same_run(config, reference)
    assert trainer.model is model and list(map(id, model.parameters())) == list(map(id, before))
    jobs.assert_identical(weights(model), jobs.stored(config, "model/"))
    assert "Copying the model" not in jobs.said(config)


def test_objects_mix_with_names_and_files(folder, reference, tmp_path):
    config = settings(tmp_path / "a", data={"eval": reference["data"]["eval"]})
    trainer = Trainer(config, model=folder, train_data=pd.DataFrame(CHATS))
    trainer.fit()
    assert_same_run(config, reference)
    jobs.assert_identical(weights(trainer.model), jobs.stored(config, "model/"))

    config = settings(tmp_path / "b", data={"train": reference["data"]["train"]})
    Trainer(config, model=torch.compile(load(folder)), eval_data=CHATS[:2]).fit()
    assert_same_run(config, reference)


@pytest.mark.parametrize("is_loaded", [False, jobs.slow(True)])
def test_records_are_tokenized_beside_a_metrics_function(folder, reference, tmp_path, is_loaded):
    def metrics(model, batch):
        return {"length": (batch["attention_mask"].sum(), len(batch["input_ids"]))}

    config, model = settings(tmp_path), load(folder) if is_loaded else folder
    Trainer(config, model=model, train_data=CHATS, eval_data=CHATS[:2], metrics=metrics).fit()
    assert jobs.column(config, "loss") == pytest.approx(jobs.column(reference, "loss"), rel=1e-5)
    assert jobs.column(config, "length", "eval")[0] > 10


def test_a_long_iterable_is_streamed_and_resumed(folder, tmp_path):
    def endless():
        return ({"text": f"number {n}" * (1 + n % 3)} for n in itertools.count())

    sections = {"data": {"stream_block": 4, "packing": "none"}, "train": {"length": 4}}
    config, streamed = settings(tmp_path / "run", **sections), sections["data"] | {"stream": True}
    for stop_at in (2, None):
        Trainer(config, model=folder, train_data=endless()).fit(stop_at=stop_at)
    records = list(itertools.islice(endless(), 40))
    assert_same_run(config, by_names(tmp_path / "file", folder, records, **sections | {"data": streamed}))


def test_a_changed_model_trains_from_its_own_weights_and_settings(folder, tmp_path):
    model = load(folder)
    model.model.norm.weight.data *= 2
    model.model.norm.weight.requires_grad_(False)
    model.generation_config.repetition_penalty = 1.5
    for part in (model, hf.AutoTokenizer.from_pretrained(folder)):
        part.save_pretrained(tmp_path / "saved")
    Trainer(config := settings(tmp_path / "run"), model=model, train_data=CHATS).fit()
    frozen = {"freeze": "model.norm.weight"}
    assert_same_run(config, by_names(tmp_path / "names", str(tmp_path / "saved"), CHATS, model=frozen))
    assert hf.GenerationConfig.from_pretrained(tmp_path / "run" / "model").repetition_penalty == 1.5
    assert os.environ["SAMESTEP_CACHE"] not in (tmp_path / "run" / "model" / "README.md").read_text()


@pytest.mark.slow
def test_changes_to_the_configs_need_no_copy_of_the_weights(folder, tmp_path):
    model = load(folder, rms_norm_eps=0.1, use_cache=False)
    model.generation_config.repetition_penalty = 1.5
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    Trainer(config := settings(tmp_path / "run"), model=model, train_data=CHATS).fit()
    assert_same_run(config, by_names(tmp_path / "names", folder, CHATS, model={"overrides": {"rms_norm_eps": 0.1}}))
    export = load(tmp_path / "run" / "model")
    assert export.config.use_cache and export.generation_config.repetition_penalty == 1.5
    assert "Copying the model" not in jobs.said(config)


def test_lora_wraps_the_loaded_model_and_the_same_cell_resumes(folder, tmp_path):
    config, model = settings(tmp_path / "run", model={"lora": LORA}), load(folder)
    for stop_at in (1, None):
        trainer = Trainer(config, model=model, train_data=CHATS)
        trainer.fit(stop_at=stop_at)
        assert isinstance(trainer.model, peft.PeftModel) and trainer.model.get_base_model() is model
    assert_same_run(config, named := by_names(tmp_path / "names", folder, CHATS, model={"lora": LORA}))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    assert not torch.equal(logits(adapted), logits(load(folder)))
    for other in (trainer.model, Trainer(named).model):
        assert torch.equal(logits(other), logits(adapted))
    Trainer(second := settings(tmp_path / "second"), model=model, train_data=CHATS).fit(stop_at=1)
    assert "still has the adapters" in jobs.said(second) and "still has the adapters" not in jobs.said(config)


def with_adapter(folder, **options):
    return peft.get_peft_model(load(folder), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options))


@pytest.mark.parametrize("options", [{}, jobs.slow({"use_dora": True, "modules_to_save": ["model.norm"]})])
def test_a_peft_model_trains_its_adapter_and_resumes_from_a_new_one(folder, tmp_path, options):
    config, model = settings(tmp_path / "run", optimizer={"lr": "auto"}), with_adapter(folder, **options)
    model.save_pretrained(tmp_path / "adapter")
    Trainer(config, model=model, train_data=CHATS).fit(stop_at=1)
    with pytest.raises(InputError, match="another recipe"):
        Trainer(config, model=with_adapter(folder, lora_alpha=3, **options), train_data=CHATS).fit()
    trainer = Trainer(config, model=(model := with_adapter(folder, **options)), train_data=CHATS)
    trainer.fit()
    named = by_names(tmp_path / "names", str(tmp_path / "adapter"), CHATS, optimizer={"lr": "auto"})
    assert_same_run(config, named)
    assert "it is 0.0002: the default for LoRA" in jobs.said(config)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    assert adapted.peft_config["default"].base_model_name_or_path == folder
    assert trainer.model is model and torch.equal(logits(model), logits(adapted))
    assert trainer.generate(["1 and 1?"], max_new_tokens=4) == Trainer(named).generate(["1 and 1?"], max_new_tokens=4)


def test_a_peft_model_with_a_loss_of_its_own_is_told_of_loras_default_rate(folder, tmp_path):
    config = settings(tmp_path, optimizer={"lr": "auto"}, train={"length": 1})
    loss = lambda model, ids: (model(ids).logits.square().mean() * len(ids), len(ids))  # noqa: E731
    Trainer(config, model=with_adapter(folder), train_data=torch.ones(3, 4, dtype=torch.long), loss=loss).fit()
    assert "it is 2e-05" in jobs.said(config) and "you may want 0.0002" in jobs.said(config)


def _fit_with_own_adapter(config, folder):
    torch.manual_seed(torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
    Trainer(config, model=(model := with_adapter(folder)), train_data=CHATS).fit()
    return weights(model)


@pytest.mark.slow
def test_every_rank_gets_the_weights_that_began_as_rank_0s_on_a_parallel_axis(folder, tmp_path):
    sgd = {"kind": "sgd", "lr": 0.5}
    alone = _fit_with_own_adapter(settings(tmp_path / "a", optimizer=sgd), folder)
    config = settings(tmp_path / "b", optimizer=sgd, layout={"tensor": 2})
    for found in jobs.on_ranks(2, _fit_with_own_adapter, config, folder):
        plain.assert_close(found, alone)


@pytest.mark.parametrize("has_loss", [False, True])
def test_a_model_in_bf16_computes_in_fp32_if_asked(folder, tmp_path, has_loss):
    def loss(model, batch):
        count = batch["input_ids"][:, 1:].numel()
        return model(**batch, labels=batch["input_ids"]).loss * count, count

    config, model = settings(tmp_path, train={"precision": "fp32", "length": 1}), load(folder, dtype=torch.bfloat16)
    records = plain.documents([9, 9, 9], masked=False)
    expected = plain.loss_of(load(folder, dtype=torch.bfloat16).float(), records)[0].item()
    rows = [{"input_ids": record["input_ids"]} for record in records]
    Trainer(config, model=model, train_data=rows, loss=loss if has_loss else None).fit()
    assert jobs.column(config, "loss") == pytest.approx([expected], rel=1e-6)
    dtype = torch.bfloat16 if has_loss else torch.float32
    jobs.assert_identical(weights(model), {name: t.to(dtype) for name, t in jobs.stored(config, "model/").items()})
    assert model.dtype == dtype


def test_a_base_model_grows_for_chats(base_folder, tmp_path):
    config, model = settings(tmp_path / "run"), load(base_folder)
    for stop_at in (1, None):
        (trainer := Trainer(config, model=model, train_data=CHATS)).fit(stop_at=stop_at)
    assert_same_run(config, named := by_names(tmp_path / "names", base_folder, CHATS))
    assert model.config.vocab_size == len(trainer.tokenizer) == 260
    assert trainer.tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id
    jobs.assert_identical(weights(model), jobs.stored(config, "model/"))

    own = settings(tmp_path / "own", layout={"micro_batch_rows": 2})
    Trainer(own, model=load(base_folder), train_data=CHATS).fit()
    assert jobs.column(own, "loss") == pytest.approx(jobs.column(named, "loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("tags", "resizes"), [(["<a>"], False), jobs.slow(["<a>", "<b>"], False), jobs.slow(["<a>", "<b>"], True)]
)
def test_a_tokenizers_added_tokens_train_under_lora(base_folder, tmp_path, tags, resizes):
    model, tokenizer = load(base_folder), hf.AutoTokenizer.from_pretrained(base_folder)
    tokenizer.add_tokens(tags)
    tokenizer("a text", truncation=True, max_length=2)  # which the tokenizer remembers
    if resizes:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = settings(tmp_path, model={"lora": LORA}, optimizer={"weight_decay": 0}, data={"packing": "none"})
    trainer = Trainer(config, model=model, tokenizer=tokenizer, train_data=["x" + "".join(tags) + "y"] * 3)
    trainer.save()
    before = jobs.stored(config, "model/")["model.embed_tokens.weight"]
    assert trainer.fit().tokens == 6 * (4 + len(tags))
    after = model.get_input_embeddings().weight
    assert len(after) == len(tokenizer) and (after != before)[258:].any(dim=1).all()
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model")
    assert adapted.peft_config["default"].base_model_name_or_path == base_folder
    assert torch.equal(logits(adapted), logits(trainer.model))


def test_another_model_or_dataset_is_refused_and_left_as_it_is(folder, tmp_path):
    config, other = settings(tmp_path), load(folder)
    Trainer(config, model=load(folder), train_data=CHATS).fit(stop_at=1)
    other.model.embed_tokens.weight.data[7, 3] += 1
    before, trainer = weights(other), Trainer(config, model=other, train_data=CHATS, eval_data=CHATS)
    with pytest.raises(InputError, match=r"another recipe(.|\n)*its initial weights.*\nTo train this model, set"):
        trainer.fit()
    with pytest.raises(InputError, match="from another model"):
        trainer.evaluate()
    jobs.assert_identical(weights(other), before)
    with pytest.raises(InputError, match=r"data.train \(its tokens"):
        Trainer(config, model=load(folder), train_data=CHATS[1:] + CHATS[1:2]).fit()
    assert Trainer(config, model=load(folder), train_data=pd.DataFrame(CHATS)).fit().finished


@pytest.mark.parametrize("container", ["list", "dataset"])
def test_a_bad_record_is_named_by_its_index(folder, tmp_path, container):
    records = CONTAINERS[container]([{"text": "Fine"}, {"text": None}, {"text": "Fine too"}])
    with pytest.raises(InputError, match=r"train_data\[1\]: "):
        Trainer(settings(tmp_path), model=folder, train_data=records).fit()


def test_a_program_that_draws_its_model_without_a_seed_resumes(tmp_path):
    def fit(name, seed, **options):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(families.config_of("llama"))
        records = [{"input_ids": list(range(start, start + 6))} for start in range(4)]
        Trainer(settings(tmp_path / name), model=model, train_data=records).fit(**options)
        return weights(model)

    fit("paused", 0, stop_at=1)
    jobs.assert_identical(fit("paused", 1), fit("whole", 0))
    assert "has other weights than the run began with" in jobs.said(settings(tmp_path / "paused"))
    with pytest.raises(InputError, match=r"initial weights.*\n.*manual_seed"):  # it would only overwrite the model
        fit("paused", 2)


def test_a_module_of_ones_own_is_not_overwritten_silently(folder, tmp_path):
    def fit(name, model, data, **options):
        loss = lambda model, x: (getattr(out := model(x), "logits", out).square().sum(), len(x))  # noqa: E731
        return Trainer(settings(tmp_path / name), model=model, train_data=data, loss=loss).fit(**options)

    points, ids = torch.ones(3, 2), torch.ones(3, 4, dtype=torch.long)
    fit("random", torch.nn.Linear(2, 2), points, stop_at=1)
    assert fit("random", model := torch.nn.Linear(2, 2), points).finished  # as a program without a seed does
    assert "has other weights than the run began with" in jobs.said(settings(tmp_path / "random"))
    assert fit("random", model, points).finished
    with pytest.raises(InputError, match="its initial weights"):
        fit("random", torch.nn.Linear(2, 2), points)

    fit("pretrained", with_adapter(folder), ids, stop_at=1)
    (other := with_adapter(folder)).get_input_embeddings().weight.data += 1
    with pytest.raises(InputError, match="its initial weights"):
        fit("pretrained", other, ids)
    assert fit("pretrained", with_adapter(folder), ids).finished


def test_the_weights_are_freed_during_a_run_and_come_back_after_an_error(folder, tmp_path):
    class Fails(Callback):
        def on_start(self, state):
            assert all(weight.is_meta for weight in model.parameters()) and not any(map(torch.numel, held))
            raise KeyError("mine")

    model = load(folder)
    before, held = weights(model), list(model.parameters())
    with pytest.raises(KeyError, match="mine"):
        Trainer(settings(tmp_path), model=model, train_data=CHATS, callbacks=[Fails()]).fit()
    jobs.assert_identical(weights(model), before)


@pytest.mark.slow
def test_a_trained_model_goes_on_to_another_run_and_is_verified_and_replayed(folder, tmp_path):
    config, model = settings(tmp_path / "first", train={"bitwise": True}, model={"lora": LORA}), load(folder)
    (trainer := Trainer(config, model=model, train_data=CHATS)).fit()
    trained = weights(model)
    assert trainer.replay() and trainer.verify(steps=1)
    following = settings(tmp_path / "second", model={"lora": LORA}, resume={"run": config["output"], "without": "data"})
    Trainer(following, model=model, eval_data=CHATS).evaluate()
    jobs.assert_identical(weights(model), trained)

    merged = trainer.model.merge_and_unload().requires_grad_()
    expected = Trainer(config, model=folder, eval_data=CHATS).evaluate()[0]["loss"]
    Trainer(config := settings(tmp_path / "third", train={"batch_size": 6}), model=merged, train_data=CHATS).fit()
    assert jobs.column(config, "loss")[0] == pytest.approx(expected, rel=1e-5)


class Subclass(hf.LlamaForCausalLM):
    pass


def hooked(folder):
    (model := load(folder)).model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class Crops:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"input_ids": torch.randint(3, 50, (6,))}


IDS = [{"input_ids": [5, 6, 7]}] * 3


@pytest.mark.parametrize(
    ("make", "parts"),
    [
        (Subclass.from_pretrained, {"train_data": CHATS}),
        (hooked, {"train_data": CHATS}),
        (lambda folder: with_adapter(folder, rank_pattern={"q_proj": 3}), {"train_data": CHATS}),
        (load, {"train_data": Crops()}),
        (load, {"train_data": IDS, "callbacks": [Callback()]}),
        (load, {"train_data": [{"input_ids": [5, 6, 7], "labels": [5, 9, 9]}] * 3}),
    ],
)
def test_what_files_cannot_stand_for_trains_in_place(folder, tmp_path, make, parts):
    trainer = Trainer(settings(tmp_path), model=make(folder), **parts)
    assert json.loads((trainer.save() / "state.json").read_text())["own_model"]


def test_a_run_that_began_with_a_module_of_ones_own_goes_on_as_it_began(folder, tmp_path):
    rows = [{"input_ids": record["input_ids"]} for record in plain.documents([9, 3, 14, 5])]
    whole, resumed = settings(tmp_path / "whole"), settings(tmp_path / "resumed")
    for config, stop_at in ((whole, None), (resumed, 1)):
        Trainer(config, model=load(folder), train_data=rows, callbacks=[Callback()]).fit(stop_at=stop_at)
    Trainer(resumed, model=load(folder), train_data=rows).fit()
    assert_same_run(resumed, whole)


def test_labels_of_another_length_train_an_encoder_decoder_and_are_refused_elsewhere(folder, tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8][:n], "labels": [9, 8, 7, 6, 5][n - 2 :]} for n in (2, 3, 4)]
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=10, decoder_start_token_id=0, **sizes))
    sums = [model(**{k: torch.tensor([v]) for k, v in row.items()}).loss.item() * len(row["labels"]) for row in rows]
    Trainer(config := settings(tmp_path / "t5", train={"length": 1}), model=model, train_data=rows).fit()
    assert jobs.column(config, "loss") == pytest.approx([sum(sums) / 12], rel=1e-5)
    for causal in (folder, load(folder)):
        with pytest.raises(InputError, match=r"labels has 5 entries and input_ids has \d"):
            Trainer(settings(tmp_path / "causal"), model=causal, train_data=rows).fit()


def test_generate_answers_as_transformers_does_in_the_runs_format(folder, tmp_path):
    def expected(model, text):
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        answer = model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(answer, skip_special_tokens=True)

    def in_template(messages):
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    tokenizer, model, turns = hf.AutoTokenizer.from_pretrained(folder), load(folder), chat("a", "b", "c")
    trainer = Trainer(settings(tmp_path / "chats"), model=model, train_data=CHATS)
    assert trainer.generate("Hi", max_new_tokens=5) == expected(model, in_template(chat("Hi")))
    trainer.fit()
    answers = trainer.generate(["Hi", turns, CHATS[0]], max_new_tokens=5)
    chats = [chat("Hi"), turns, CHATS[0]["messages"][:1]]
    assert answers == [expected(model, in_template(messages)) for messages in chats]
    with pytest.raises(InputError, match="wrap a chat in a list"):
        trainer.generate(turns)

    trainer = Trainer(settings(tmp_path / "text"), model=model, train_data=["Some text"] * 3)
    trainer.fit()
    assert trainer.generate(["Some"], max_new_tokens=5) == [expected(model, tokenizer.bos_token + "Some")]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"tokenizer": "bytes"}, "a name goes in model.tokenizer"),
        ({"train_data": datasets.DatasetDict(train=datasets.Dataset.from_list(CHATS))}, "has the splits train"),
        ({"train_data": [{"text": "a", "other": object()}]}, r"train_data\[0\] is not a plain record"),
        ({"config": object()}, "config should be a path"),
    ],
)
def test_a_wrong_argument_is_named(folder, tmp_path, parts, message):
    with pytest.raises(InputError, match=message):
        Trainer(**{"config": settings(tmp_path), "model": folder, "train_data": CHATS} | parts)


@pytest.mark.parametrize("metric", ["lenght", "length"])
def test_an_unknown_metric_of_ones_own_is_refused_before_the_first_step(tmp_path, metric):
    def metrics(model, x):
        return {"length": (x.norm(), 1)} if x.max() > 1 else {}  # which the first rows lack

    config, data = settings(tmp_path, eval={"best": {"a": {"metric": metric, "mode": "min"}}}), torch.ones(6, 2)
    data[5] = 2
    parts = {"train_data": data, "eval_data": data, "loss": lambda model, x: (model(x).sum(), len(x))}
    trainer = Trainer(config, model=torch.nn.Linear(2, 1), metrics=metrics, **parts)
    if metric == "length":
        assert trainer.fit().best["a"]["step"] == 2
    else:
        with pytest.raises(InputError, match="has no lenght; did you mean length"):
            trainer.fit()
        assert jobs.last_step(config) == 0
