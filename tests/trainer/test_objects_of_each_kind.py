"""Each objective and each kind of model takes objects."""

import functools

import classifiers
import datasets
import encoder_decoders
import peft
import pytest
import torch
import transformers as hf

from samestep import InputError, Trainer

import families
import jobs
import media_models
import plain
from answering import chat, chat_model
from given import CHATS, assert_same_run, by_names, load, logits, settings, weights

PAIRS = [{"prompt": f"{n} and {n}?", "chosen": f" {2 * n}", "rejected": " No idea"} for n in range(6)]
FEEDBACK = [{"prompt": f"{n} and {n}?", "completion": f" {n}" * n, "label": n % 2 == 0} for n in range(1, 7)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.mark.parametrize(("kind", "records"), [("dpo", PAIRS), jobs.slow("kto", FEEDBACK), jobs.slow("distill", CHATS)])
def test_an_objective_resumes_with_the_model_that_it_has_trained(folder, tmp_path, kind, records):
    objective = {"kind": kind} | ({"teacher": chat_model(tmp_path, "qwen3")} if kind == "distill" else {})
    config, model = settings(tmp_path / "run", objective=objective), load(folder)
    for stop_at in (1, None):
        Trainer(config, model=model, train_data=datasets.Dataset.from_list(records)).fit(stop_at=stop_at)
    assert_same_run(config, by_names(tmp_path / "names", folder, records, objective=objective))
    jobs.assert_identical(weights(model), jobs.stored(config, "model/"))


REWARDS = """
def remainder(completion_ids, divisor=3, **columns):
    return [sum(ids) % divisor for ids in completion_ids]

def first(completion_ids, offset, **columns):
    return [(ids[0] + more) % 2 for ids, more in zip(completion_ids, offset)]

def fifths(completion_ids, **columns):
    return remainder(completion_ids, 5)
"""


def test_rewards_are_functions_lambdas_and_partials(folder, tmp_path):
    exec(REWARDS, defined := {})  # as in a notebook, they have no file
    (file := tmp_path / "rewards.py").write_text(REWARDS)
    records = [{"prompt": chat(f"Say {n}"), "offset": n} for n in range(6)]
    sections = {"objective": {"kind": "grpo", "group_size": 2}, "sampling": {"max_new_tokens": 4}}
    rewards = [
        defined["remainder"],
        {"scorer": lambda **arguments: defined["first"](**arguments), "weight": 0.5},
        functools.partial(defined["remainder"], divisor=5),
    ]
    config = settings(tmp_path / "run", **sections)
    trainer = Trainer(config, model=load(folder), train_data=records, rewards=rewards)
    Trainer(config, model=folder, train_data=records, rewards=[lambda **arguments: 1 / 0])  # is never called
    trainer.fit(stop_at=1)
    with pytest.raises(InputError, match=r"objective.rewards: .*'lambda': \['lambda', 0.5\], 'remainder_3'"):
        Trainer(config, model=load(folder), train_data=records, rewards=rewards[0]).fit()
    with pytest.raises(InputError, match="remainder is a function that was given to a Trainer"):
        Trainer(tmp_path / "run" / "config.yaml").fit()
    trainer.fit()

    in_file = [f"{file}:remainder", {"scorer": f"{file}:first", "weight": 0.5, "name": "lambda"}]
    sections["objective"] |= {"rewards": [*in_file, {"scorer": f"{file}:fifths", "name": "remainder_3"}]}
    assert_same_run(config, by_names(tmp_path / "names", folder, records, **sections))


LABELED = classifiers.labeled(["dog", "cat", "eel", "cat", "dog", "dog"])


def scores(model):
    return model.eval()(torch.arange(5, 20)[None]).logits


@pytest.mark.parametrize(
    ("family", "outputs", "lora"), [jobs.slow("bert", 3, None), ("llama", 2, {}), jobs.slow("distilbert", 2, {})]
)
def test_a_loaded_classifier_gets_the_labels_and_the_head_of_the_run(tmp_path, family, outputs, lora):
    name, sections = (
        classifiers.folder_of(tmp_path, family),
        {"objective": {"kind": "classify"}, "model": {"lora": lora}},
    )
    config, dataset = settings(tmp_path / "run", **sections), datasets.Dataset.from_list(LABELED)
    for stop_at in (1, None):  # Each load draws another head.
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=outputs)
        trainer = Trainer(config, model=model, train_data=dataset.class_encode_column("label"))
        trainer.fit(stop_at=stop_at)
    assert model.config.id2label == {0: "cat", 1: "dog", 2: "eel"}
    merged = hf.AutoModelForSequenceClassification.from_pretrained(trainer.export(tmp_path / "out", merge=True))
    plain.assert_close({"scores": scores(trainer.model)}, {"scores": scores(merged)})
    if family == "llama":  # BERT's pooler is drawn at the load
        assert_same_run(config, by_names(tmp_path / "names", name, LABELED, **sections))


@pytest.mark.slow
def test_a_loaded_classifier_keeps_its_head_and_is_not_taken_for_a_language_model(tmp_path):
    name = classifiers.folder_of(tmp_path, "bert", ["eel", "cat", "dog"])
    model, objective = hf.AutoModelForSequenceClassification.from_pretrained(name), {"kind": "classify"}
    with pytest.raises(InputError, match=r"set objective\.kind=classify"):
        Trainer(settings(tmp_path / "run"), model=model, train_data=LABELED)
    Trainer(config := settings(tmp_path / "run", objective=objective), model=model, train_data=LABELED).fit()
    assert_same_run(config, by_names(tmp_path / "names", name, LABELED, objective=objective))
    jobs.assert_identical(weights(model), jobs.stored(config, "model/"))


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_reward_model_from_a_language_model_or_from_pefts_classifier(folder, tmp_path, has_adapter):
    config, model = settings(tmp_path / "run", objective={"kind": "reward"}), load(folder)
    if has_adapter:
        model = hf.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    (trainer := Trainer(config, model=model, train_data=PAIRS)).fit()
    merged = hf.AutoModelForSequenceClassification.from_pretrained(trainer.export(tmp_path / "out", merge=True))
    plain.assert_close({"scores": scores(trainer.model)}, {"scores": scores(merged)})
    assert (trainer.model is model) == has_adapter
    if not has_adapter:
        assert_same_run(config, by_names(tmp_path / "names", folder, PAIRS, objective={"kind": "reward"}))
        jobs.assert_identical(weights(model.model), weights(merged.model))


@pytest.mark.slow
def test_a_mixture_of_experts_that_was_never_saved_trains_with_lora(tmp_path):
    name = chat_model(tmp_path, "mixtral")
    (model := hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(name))).load_state_dict(
        load(name).state_dict()
    )
    trainer = Trainer(config := settings(tmp_path / "run", model={"lora": {}}), model=model, train_data=CHATS)
    trainer.fit()
    assert_same_run(config, by_names(tmp_path / "names", name, CHATS, model={"lora": {}}))
    assert "export it merged" in jobs.said(config)
    merged = load(trainer.export(tmp_path / "merged", merge=True))
    plain.assert_close({"logits": logits(trainer.model)}, {"logits": logits(merged)})


@pytest.mark.slow
def test_an_encoder_decoder(tmp_path):
    name, records = encoder_decoders.folder_of("flan", tmp_path), [{"prompt": "a b", "completion": "b a"}] * 3
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    Trainer(config := settings(tmp_path / "run"), model=model, train_data=records).fit()
    assert_same_run(config, by_names(tmp_path / "names", name, records))
    jobs.assert_identical(weights(model), jobs.stored(config, "model/"))


@pytest.mark.slow
def test_a_processor_and_pictures_in_a_dataset(tmp_path):
    name, records = media_models.folder_of("llava", tmp_path), []
    for number, row in enumerate(CHATS[:3]):
        media_models.picture(number).save(file := tmp_path / f"{number}.png")
        records.append(row | {"image": str(file)})
    dataset = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
    parts = {"model": media_models.load(name)[0], "tokenizer": hf.AutoProcessor.from_pretrained(name)}
    trainer = Trainer(config := settings(tmp_path / "run"), train_data=dataset, **parts)
    trainer.fit()
    assert_same_run(config, named := by_names(tmp_path / "names", name, records))
    jobs.assert_identical(weights(trainer.model), jobs.stored(config, "model/"))
    assert trainer.generate(dataset, max_new_tokens=3) == Trainer(named).generate(records, max_new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"targets": "q_proj"}])
def test_a_multimodal_model_gets_the_weights_of_its_language_model(tmp_path, lora):
    shape = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    parts = {"text_config": families.config_of("qwen3_5_text").to_dict(), "vision_config": shape}
    hf.AutoModelForMultimodalLM.from_config(hf.Qwen3_5Config(**parts)).save_pretrained(name := tmp_path / "base")
    config, model = settings(tmp_path / "run", model={"lora": lora}), hf.AutoModelForMultimodalLM.from_pretrained(name)
    (trainer := Trainer(config, model=model, train_data=plain.documents([9, 3, 14]))).fit()
    assert trainer.model is model or trainer.model.get_base_model() is model
    exported = hf.AutoModelForMultimodalLM.from_pretrained(trainer.export(tmp_path / "out", merge=True))
    plain.assert_close(weights(trainer.model.merge_and_unload() if lora else model), weights(exported))


@pytest.mark.slow
def test_a_model_that_bitsandbytes_has_loaded_trains_as_with_model_quantize(folder, tmp_path):
    model = load(folder, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    model.save_pretrained(tmp_path / "adapter")
    Trainer(config := settings(tmp_path / "run"), model=model, train_data=CHATS).fit()
    quantized = {"quantize": "nf4", "lora": {}}
    assert_same_run(config, by_names(tmp_path / "names", str(tmp_path / "adapter"), CHATS, model=quantized))
    adapter = {name: weight for name, weight in weights(model.get_base_model()).items() if "lora_" in name}
    jobs.assert_identical(adapter, jobs.stored(config, "model/"))
