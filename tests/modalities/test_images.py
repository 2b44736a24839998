import base64
import io
import json
import math
import random
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from samestep import Trainer
from samestep.config import load_config
from samestep.data import summary
from samestep.data.examples import Tokens
from samestep.errors import InputError
from samestep.inference import sample
from samestep.modalities.images import decode
from samestep.modalities.places import BadMedia
from samestep.modalities.processor.encoding import aligned
from samestep.modalities.text import TextModality
from samestep.models import media_network
from samestep.planner.cluster import Cluster
from samestep.planner.report import Plan

import building
import jobs
import media_models as tiny
import plain
import quantized
from layouts import memory_for

Image = pytest.importorskip("PIL.Image")

#: `make test-cuda` has torchvision, and runs the tests with these names on the CPU.
TORCHVISION_FAMILIES = ("qwen3_vl", "qwen2_5_vl", "mistral3")
needs_torchvision = pytest.mark.skipif(find_spec("torchvision") is None, reason="its processor needs torchvision")


def png(picture, **options):
    picture.save(stream := io.BytesIO(), "PNG", **options)
    return stream.getvalue()


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def text(words):
    return {"type": "text", "text": words}


def asking(image="0.png", question="What?", answer="Noise"):
    return {"messages": turns(question, answer), "images": [image]}


def inputs_of(config):
    return building.modality_of(config).datasets


def dump(config):
    return list(summary.examples(inputs_of(config).train))


@pytest.fixture
def seeing(setup, tmp_path_factory):
    def config(records, family="idefics3", **settings):
        folder = tiny.folder_of(family, tmp_path_factory.getbasetemp())
        return setup(records, **{"model__name": folder, "data__seq_len": 512, "data__packing": "auto"} | settings)

    return config


@pytest.fixture
def mixed(write):
    """Records in every spelling, and the same as plain chats."""
    p = [tiny.picture(0), tiny.picture(1, 16, 40), tiny.picture(2, 9, 9)]
    for at, picture in enumerate(p):
        write(f"{at}.png", png(picture))
    uri = "data:image/png;base64," + base64.b64encode(png(p[2])).decode()
    bare = {"type": "image"}
    pairs = [
        ({"messages": turns("No picture.", "Fine")}, tiny.chat("No picture.", "Fine")),
        (asking(), tiny.chat([p[0], "What?"], "Noise")),
        (
            {
                "messages": turns([text("A\n"), bare, bare], "Two", [bare, text("\nAnd?")], "Two"),
                "images": ["1.png", uri, "0.png"],
            },
            tiny.chat(["A\n", p[1], p[2]], "Two", [p[0], "\nAnd?"], "Two"),
        ),
        (
            {
                "messages": turns(
                    [{"type": "image_url", "image_url": {"url": uri}}, {"type": "image", "path": "1.png"}], "é"
                )
            },
            tiny.chat([p[2], p[1]], "é"),
        ),
        (
            {
                "conversations": [{"from": "human", "value": "See <image>."}, {"from": "gpt", "value": "Yes"}],
                "image": "2.png",
            },
            tiny.chat(["See ", p[2], "."], "Yes"),
        ),
        ({"prompt": "True?", "completion": "No", "image": "1.png"}, tiny.chat([p[1], "True?"], "No")),
        ({"prompt": "True?", "completion": "Who knows", "image": None}, tiny.chat("True?", "Who knows")),
    ]
    return tuple(map(list, zip(*pairs, strict=True)))


def assert_same_step(config, chats, prepare=lambda model: None, **options):
    model, processor = tiny.load(config["model"]["name"], **options)
    prepare(model)
    expected, gradients = tiny.step(model, processor, chats)
    (record,) = jobs.records(config)
    assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    plain.assert_close(jobs.gradients(config), gradients)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("idefics3", 2, {"shard": 2}),
        ("idefics3", 1, {"micro_batch_rows": 2, "recompute": "full", "loader_workers": 2}),
        ("llava", 1, {}),
        ("gemma3", 1, {}),
        ("gemma3", 2, {"reshard": False, "micro_batch_rows": 1}),
        *(
            pytest.param(family, ranks, layout, marks=needs_torchvision)
            for family in TORCHVISION_FAMILIES
            for ranks, layout in ((1, {}), (2, {"recompute": "selective", "recompute_blocks": 1}))
        ),
    ],
)
def test_every_gradient_is_that_of_plain_pytorch(seeing, mixed, family, ranks, layout):
    config = seeing(mixed[0], family, **jobs.KEEP_GRADIENTS)
    config["layout"] |= layout
    jobs.fit(config, ranks)
    assert_same_step(config, mixed[1])
    assert "Kernels: no padding, attention per document, chunked loss" in jobs.said(config)


def test_an_image_on_one_rank_text_on_another_and_nothing_on_a_third(seeing, mixed):
    config = seeing(mixed[0][:2], layout__replicate=3, **jobs.KEEP_GRADIENTS)
    jobs.fit(config, 3)
    assert_same_step(config, mixed[1][:2])


@pytest.mark.parametrize("freeze", [[], ["vision", "*language_model*", "head"]])
def test_a_step_without_images_leaves_the_tower_alone_on_any_layout(seeing, mixed, freeze):
    """Weight decay and momentum would move a weight that got a gradient of zero. A frozen decoder needs no backward."""
    settings = {"model__freeze": freeze, "train__batch_size": 2, "train__length": 4, "optimizer__weight_decay": 0.5}
    settings |= {"optimizer__kind": "sgd", "optimizer__momentum": 0.5, "optimizer__lr": 0.1}
    records = [mixed[0][1], *[mixed[0][0]] * 3]
    one, two, resumed = (seeing(records, "llava", output=name, **settings) for name in ("one", "two", "resumed"))
    jobs.fit(one), jobs.fit(two, 2)
    plain.assert_close(jobs.stored(two, "model/"), jobs.stored(one, "model/"))
    if not freeze:
        jobs.fit(resumed, 2, stop_at=2), jobs.fit(resumed, 2)
        jobs.assert_identical(jobs.stored(resumed), jobs.stored(two))


def test_a_frozen_tower_and_the_processors_options_reach_the_export(seeing, mixed, tmp_path):
    options = {"do_image_splitting": False}
    config = seeing(mixed[0], model__freeze="vision", model__processor=options, **jobs.KEEP_GRADIENTS)
    config["data"]["eval"] = config["data"]["train"]
    jobs.fit(config)
    assert_same_step(config, mixed[1], lambda model: model.model.vision_model.requires_grad_(False), **options)

    model, processor = tiny.load(Path(config["output"], "model"))
    expected, (record,) = tiny.scores(model, processor, mixed[1]), jobs.records(config, "eval")
    assert record["loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert record["perplexity"] == pytest.approx(math.exp(record["loss"]))
    assert (record["accuracy"], record["target_tokens"]) == (expected["accuracy"], expected["target_tokens"])
    assert jobs.evaluate(config) == [record]

    question = "What?", 9, 2.0, 0, [str(tmp_path / "0.png")]
    assert sample(config["output"], *question) == sample(str(Path(config["output"], "model")), *question) != ""


@pytest.mark.parametrize("family", ["idefics3", jobs.slow("llava")])
def test_lora_exports_an_adapter_or_a_merged_model(seeing, mixed, tmp_path, family):
    from peft import PeftModel

    config = seeing(mixed[0], family, model__lora={"rank": 2}, train__length=2)
    config["data"]["eval"] = config["data"]["train"]
    jobs.fit(config)
    (record,), adapter = jobs.records(config, "eval"), str(Path(config["output"], "model"))
    assert record["loss"] < jobs.records(config)[0]["loss"]
    merged, processor = tiny.load(Trainer(config).export(tmp_path / "merged", merge=True))
    adapted = PeftModel.from_pretrained(tiny.load(config["model"]["name"])[0], adapter)
    for model in (merged, adapted):
        assert tiny.scores(model, processor, mixed[1])["loss"].item() == pytest.approx(record["loss"], rel=1e-5)
    question = ("What?", 5, 0, 0, [str(tmp_path / "0.png")])
    assert sample(adapter, *question) == sample(str(tmp_path / "merged"), *question)


@pytest.mark.parametrize("ranks", [1, jobs.slow(2)])
def test_qlora_has_the_gradients_of_the_dequantized_base(seeing, mixed, tmp_path, ranks):
    from peft import PeftModel

    qlora = {"model__lora": {"rank": 2}, "model__quantize": "nf4", "train__length": 2, "optimizer__lr": 1.0}
    config = seeing(mixed[0], **jobs.KEEP_GRADIENTS | qlora)
    adapter, gradients = quantized.second_step(config, ranks)
    base, processor = tiny.load(config["model"]["name"])
    model = PeftModel.from_pretrained(quantized.round_to_nf4(base), adapter, is_trainable=True)
    tiny.scores(model, processor, mixed[1])["loss"].backward()
    plain.assert_close(gradients, {name: p.grad for name, p in base.named_parameters() if p.requires_grad})


def test_a_resumed_mixture_takes_the_same_rows_on_other_ranks(seeing, mixed, write):
    sources = [{"path": write("a.jsonl", mixed[0]), "weight": 2}, {"path": write("b.jsonl", mixed[0][:1]), "weight": 1}]
    settings = {"data__train": sources, "data__eval": 0.2, "train__batch_size": 3, "train__length": 4}
    whole, broken = (seeing([], output=name, optimizer__kind="sgd", **settings) for name in ("whole", "broken"))
    jobs.fit(whole)
    jobs.fit(broken, 2, stop_at=2)
    jobs.fit(broken)
    for name in ("tokens/a", "tokens/b", "target_tokens", "loss", "loss/a"):
        assert jobs.column(broken, name) == pytest.approx(jobs.column(whole, name), rel=1e-5)
    assert jobs.column(broken, "loss", "eval") == pytest.approx(jobs.column(whole, "loss", "eval"), rel=1e-5)

    write("1.png", png(tiny.picture(7, 16, 40)))  # other pixels, and the same tokens
    with pytest.raises(InputError, match=r"another recipe:\s+data\.train"):
        jobs.fit(broken)


def test_the_dump_has_the_processors_tokens_and_the_answers_weights(seeing, mixed):
    config = seeing(mixed[0])
    processor = tiny.load(config["model"]["name"])[1]
    expected = [tiny.chat_inputs(processor, chat) for chat in mixed[1]]
    assert dump(config) == [{"input_ids": i["input_ids"][0].tolist(), "weights": t.tolist()} for i, t in expected]
    first = dump(config)[0]
    assert processor.decode(np.array(first["input_ids"])[np.array(first["weights"]) > 0]) == "Fine" + tiny.END


def test_bytes_in_parquet_and_a_table_of_paths_are_the_same_data(seeing, mixed, write, tmp_path):
    import pyarrow.parquet

    record = {"q": "What?", "a": "Noise", "picture": {"bytes": png(tiny.picture(0)), "path": "gone.png"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "rows.parquet")
    columns = {"prompt": "q", "completion": "a", "images": "picture"}
    files = str(tmp_path / "rows.parquet"), write("deep/rows.csv", "q,a,picture\nWhat?,Noise,../0.png\n")
    configs = [
        seeing([asking()]),
        *(seeing([{}], output="b", data__train=file, data__columns=columns) for file in files),
    ]
    assert len({inputs_of(config).train.sources[0].fingerprint for config in configs}) == 1
    configs[1] |= {"output": str(tmp_path / "bytes")}
    jobs.fit(configs[0]), jobs.fit(configs[1])
    assert jobs.column(configs[0], "loss") == jobs.column(configs[1], "loss")


def test_records_from_python_may_hold_pictures_bytes_and_relative_paths(seeing, mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = {"messages": tiny.chat([tiny.picture(0), "What?"], "Noise")}
    records = [chat, *map(asking, (tiny.picture(0), png(tiny.picture(0)), "0.png", Path("0.png")))]
    config = seeing([asking()] * 5)
    given, written = (inputs_of(each).train.sources[0] for each in (Trainer(config, train_data=records).config, config))
    assert given.fingerprint == written.fingerprint


def test_a_long_row_is_cut_after_its_images_or_dropped(seeing, mixed):
    late = {"messages": turns("Hi", "Ho", [text("x" * 50), {"type": "image"}], "Late"), "images": ["0.png"]}
    records = [asking(answer="y" * 80), late, asking()]
    config = seeing(records, "llava", data__seq_len=80, **jobs.KEEP_GRADIENTS)
    counts = summary.counts(inputs_of(config).train)
    assert (counts["records"], counts["examples"], counts["cut"], counts["dropped"]) == (3, 2, 1, 1)
    jobs.fit(config)
    assert "1 cut, being longer than data.seq_len = 80; 1 dropped, being longer" in jobs.said(config)

    model, processor = tiny.load(config["model"]["name"])
    losses = []
    for answer in ("y" * 80, "Noise"):
        inputs, targets = tiny.chat_inputs(processor, tiny.chat([tiny.picture(0), "What?"], answer))
        each = torch.nn.functional.cross_entropy(
            model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none"
        )
        losses.append(each[:79][targets[1:80]])
    assert jobs.column(config, "loss") == pytest.approx([torch.cat(losses).mean().item()], rel=1e-5)
    with pytest.raises(InputError, match=r"line 1: \d+ tokens are more than data.seq_len = 80"):
        dump(seeing(records, "llava", data__seq_len=80, data__overlong="error"))


def test_no_cut_goes_through_an_image(seeing, mixed):
    late = {"messages": turns("Hi", "Ho", [{"type": "image"}], "Late"), "images": ["0.png"]}
    (whole,) = dump(seeing([late], "gemma3"))
    first = whole["input_ids"].index(262)  # of its four, which follow a token that begins the image
    for seq_len, dropped in ((first + 3, 1), (first + 4, 0)):
        config = seeing([late, {"text": "a"}], "gemma3", data__seq_len=seq_len)
        assert summary.counts(inputs_of(config).train)["dropped"] == dropped


def test_a_named_column_is_the_only_one_of_its_kind(seeing, mixed):
    record = {"prompt": "What?", "completion": "Noise", "photo": "0.png", "image": "1.png", "images": 1, "video": "id"}
    roles = {"prompt": "prompt", "completion": "completion", "images": "photo"}
    expected = dump(seeing([asking()]))
    assert dump(seeing([record], data__columns={"images": "photo"})) == expected
    config = seeing([record | {"audio": "a.wav"}], data__columns=roles)
    assert dump(config) == expected
    jobs.fit(config)
    assert "columns not used: audio, image, images, video" in jobs.said(config)
    assert "No record has an image" not in jobs.said(config)


def test_images_in_a_column_that_is_not_named_are_not_passed_over_quietly(seeing):
    records = [{"messages": turns("What?", "Noise"), "photo": "0.png"}]
    jobs.fit(config := seeing(records))
    assert "No record has an image or a clip" in jobs.said(config)


def test_a_bad_record_names_its_line(seeing, mixed, write):
    write("empty.png", b""), write("words.png", "no picture"), write("short.png", png(tiny.picture(0))[:200])
    causes = {
        r"the image file .*gone.png does not exist": asking("gone.png"),
        r"the image file .*empty.png is empty": asking("empty.png"),
        r"the image file .*words.png cannot be decoded": asking("words.png"),
        r"the image file .*short.png cannot be decoded": asking("short.png"),
        "the image 'unknown://place/a.png' is a URL": asking("unknown://place/a.png"),
        "its image is not valid base64": asking("data:image/png;base64,?"),
        "an image should be a path": asking(3),
        "its messages have 2 places for an image, and it has 1": asking(question="<image><image>"),
        "its messages have 1 image parts without a file": {"messages": turns([{"type": "image"}], "?")},
        "an assistant's turn holds an image": asking(answer="<image>"),
        ".*a message spells out such a token": {"messages": turns("<image>", "?")},
        "this model takes no audio": {"messages": turns("?", "!"), "audio": "a.wav"},
        "samestep cannot train on video": {"messages": turns("?", "!"), "videos": ["a.mp4"]},
        "token ids leave no way": {"input_ids": [1, 2], "images": ["0.png"]},
    }
    for cause, record in causes.items():
        with pytest.raises(InputError, match=f"run.jsonl, line 2: {cause}"):
            dump(seeing([asking(), record]))
    counts = summary.counts(inputs_of(seeing([asking(), *causes.values()], data__bad_records="skip")).train)
    assert (counts["examples"], counts["dropped"]) == (1, len(causes))


def _lose_a_file(config, file):
    setup, sampler = building.setup_of(config)
    setup.engine.world.on_rank0(Path(file).unlink)
    with pytest.raises(InputError) as caught:
        next(setup.steps(sampler, sampler.timeline.origin))
    return str(caught.value)


def test_a_file_that_goes_missing_on_one_rank_stops_all(seeing, mixed, tmp_path):
    first, second = jobs.on_ranks(2, _lose_a_file, seeing(mixed[0][:2]), tmp_path / "0.png")
    assert first == second == f"{tmp_path}/run.jsonl, line 2: the image file {tmp_path}/0.png does not exist"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layout__tensor": 2}, "layout.tensor = 2 is not possible with a model that takes images"),
        ({"layout__compiled_autograd": True}, "layout.compiled_autograd = True does not apply"),
        ({"data__packing": "whole"}, "a row is one record"),
        ({"data__overlong": "split"}, "use cut, drop or error"),
        ({"data__stream": True}, "data.stream is not possible"),
        ({"data__train_on": "all"}, "would train on the placeholders of its image"),
        ({"data__audio": {"max_seconds": 3}}, "data.audio does not apply"),
        ({"data__columns": {"images": "picture"}}, "no record of .* has anything in a column 'picture'"),
        ({"model__processor": {"do_image_spliting": False}}, "did you mean do_image_splitting"),
        ({"model__processor": {"size": "big"}}, "processor"),
        ({"model__chat_template": "chatml"}, "no place for images"),
        ({"eval__prompts": ["Hi"]}, "eval.prompts does not apply"),
    ],
)
def test_what_does_not_work_is_refused(seeing, mixed, settings, message):
    with pytest.raises(InputError, match=message):
        jobs.fit(seeing([asking()], **settings))


def test_a_missing_extra_names_its_command(seeing, mixed, monkeypatch):
    config = seeing([asking()])
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InputError, match="pip install pillow"):
        dump(config)


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="torchvision is installed")
def test_a_processor_that_also_takes_video_names_the_package_that_it_needs(seeing, tmp_path):
    config = seeing([asking()], "llava")
    config["model"]["name"] = str(shutil.copytree(config["model"]["name"], tmp_path / "model"))
    file = tmp_path / "model" / "processor_config.json"
    video = {
        "processor_class": "Qwen2VLProcessor",
        "video_processor": {"video_processor_type": "Qwen2VLVideoProcessor"},
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | video))
    with pytest.raises(InputError, match=r"pip install torchvision$"):
        dump(config)


def test_a_causal_model_stays_one_until_a_record_has_an_image(seeing, setup, mixed, caplog):
    words = [{"text": "a"}] * 300

    def is_language(config):
        return type(building.modality_of(config)) is TextModality

    assert is_language(seeing(words, "gemma3"))
    assert not is_language(seeing([*words, asking()], "gemma3"))
    assert is_language(seeing([{"text": "a", "image": "0.png"}], "gemma3", data__columns={"text": "text"}))
    assert caplog.text.count("has images, which data.columns does not name") == 1
    assert not is_language(seeing(words, "idefics3"))
    with pytest.raises(InputError, match=r"model\.processor is for"):
        jobs.fit(setup(words, model__processor={"size": 3}))


def test_weights_follow_their_tokens_through_any_expansion():
    draw, place = random.Random(0), 9
    for _ in range(300):
        written, expanded, end = [], [], 0
        for _ in range(draw.randint(1, 5)):  # turns, which are often alike
            for _ in range(draw.randint(0, 3)):
                words = [(draw.randint(1, 2), 0)] * draw.randint(0, 3)
                written += [*words, (place, 0)]
                expanded += [*words, (3, 0), *[(place, 0)] * draw.randint(1, 4)]
                end = len(expanded)
                expanded += [(3, 0)] * draw.randint(0, 2)
            weight = draw.choice([0, 0.5, 1])
            answer = [(4, 0), (5, 0), (6, 0), *[(draw.randint(1, 2), weight)] * draw.randint(0, 2), (7, weight), (8, 0)]
            written, expanded = written + answer, expanded + answer
        ids, weights = map(np.array, zip(*written, strict=True))
        found, found_end = aligned(Tokens(ids, weights), np.array([token for token, _ in expanded]), {place})
        assert (found.tolist(), found_end) == ([weight for _, weight in expanded], end)


def test_a_picture_is_turned_upright_and_made_rgb():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert decode(png(tiny.picture(0, 4, 2), exif=turned), "it").size == (2, 4)
    assert decode(png(Image.new("RGBA", (1, 1), (9, 9, 9, 0))), "it").getpixel((0, 0)) == (255, 255, 255)
    assert decode(png(Image.new("I;16", (1, 1), 257 * 100)), "it").getpixel((0, 0)) == (100, 100, 100)
    assert decode(b"P5 1 1 65535 " + bytes([100, 100]), "it").getpixel((0, 0)) == (100, 100, 100)
    Image.new("F", (1, 1), 0.5).save(stream := io.BytesIO(), "TIFF")
    with pytest.raises(BadMedia, match="save it with 8 or 16 bits"):
        decode(stream.getvalue(), "it")


@pytest.mark.slow
def test_smolvlm_trains_and_reloads_in_plain_transformers(shared_data, tmp_path, write):
    from transformers.utils import cached_file

    example = Path(__file__).parents[2] / "examples" / "images.yaml"
    try:
        cached_file("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")
    except OSError:
        pytest.skip("SmolVLM cannot be downloaded")
    lines = (shared_data / "vqa_nlvr" / "manifest.jsonl").read_text().splitlines()[:10]
    rows = [row | {"image": str(shared_data / "vqa_nlvr" / row["image"])} for row in map(json.loads, lines)]
    settings = [f"data.train={write('train.jsonl', rows[:8])}", f"data.eval={write('eval.jsonl', rows[8:])}"]
    settings += [f"output={tmp_path / 'run'}", "train.batch_size=2", "train.length=4", "eval.at_start=true"]
    with jobs.Job(1, jobs.command_line, "train", example, *settings, "layout.device=cpu") as job:
        assert job.statuses(900) == [0], job.said()
    before, after = jobs.column({"output": tmp_path / "run"}, "loss", "eval")
    model, processor = tiny.load(tmp_path / "run" / "model")
    chats = [tiny.chat([Image.open(row["image"]), row["sentence"]], row["label"]) for row in rows[8:]]
    with torch.no_grad():
        assert tiny.scores(model, processor, chats)["loss"].item() == pytest.approx(after, rel=1e-4)
    assert after < before
    print(f"held-out loss {before} -> {after}")


def test_a_step_that_runs_out_of_memory_is_taken_again_with_the_same_gradients(seeing, mixed):
    config = seeing(mixed[0], "llava", **jobs.KEEP_GRADIENTS)
    with memory_for(200, spared=0) as callbacks:
        jobs.fit(config, callbacks=callbacks)
    assert "Out of memory: taking the step again" in jobs.said(config)
    assert_same_step(config, mixed[1])


def _verdict(config):
    return Trainer(config).verify()


def test_verify_covers_images(seeing, mixed):
    verdict = jobs.on_ranks(2, _verdict, seeing(mixed[0], "llava"))[0]
    assert verdict.agrees and any("vision_tower" in name for name in verdict.differences)


def test_a_model_whose_mask_the_probe_does_not_know_runs_padded_and_says_so(seeing, mixed, monkeypatch):
    monkeypatch.setattr(media_network, "_BIDIRECTIONAL_FAMILIES", ())
    jobs.fit(config := seeing(mixed[0], "gemma3", **jobs.KEEP_GRADIENTS))
    assert "cannot be packed (its attention mask is not plain causal), so it runs on padded rows" in jobs.said(config)
    assert_same_step(config, mixed[1])


def test_each_token_of_an_image_sees_to_the_end_of_that_image_in_its_own_document():
    draw = random.Random(0)
    for _ in range(100):
        positions = [position for _ in range(draw.randint(1, 4)) for position in range(draw.randint(1, 6))]
        is_image, expected = [draw.random() < 0.6 for _ in positions], []
        for last in range(len(positions)):
            while is_image[last] and last + 1 < len(positions) and is_image[last + 1] and positions[last + 1]:
                last += 1
            expected.append(last)
        assert media_network.last_of_each_image(torch.tensor(is_image), torch.tensor(positions)).tolist() == expected


def test_mfu_counts_the_tower_for_each_image(seeing, mixed):
    jobs.fit(config := seeing(mixed[0][:3], "llava", train__length=1))
    (record,), lengths = jobs.records(config), [len(row["input_ids"]) for row in dump(config)]
    pairs = sum(length * (length + 1) // 2 for length in lengths)
    decoder = building.setup_of(config)[0].flops(record["tokens"], record["target_tokens"], pairs)
    positions, weights = 17, 4 * 32 * 32 + 2 * 32 * 48  # of the tower's one block
    tower = 4 * (6 * weights * positions + 12 * 32 * positions**2)
    assert record["tflops_per_device"] * 1e12 * record["step_s"] == pytest.approx(decoder + tower, rel=1e-6)


def test_plan_counts_the_tower_and_keeps_to_data_parallelism(seeing, mixed):
    def best(records, **settings):
        config = load_config(seeing(records, "gemma3", train__batch_size=8, layout__shard=4, **settings))
        plan = Plan.of(config, Cluster.named("h100", 4))
        return plan, plan.records()[0]

    plan, trained = best(mixed[0])
    frozen = best(mixed[0], model__freeze="vision")[1]
    assert "Each row is assumed to be all images" in plan.text(1)
    assert [(record["layout"]["tensor"], record["layout"]["shard"]) for record in plan.records()] == [(1, 4)]
    assert trained["memory_parts_gib"]["activations"] > frozen["memory_parts_gib"]["activations"]
    with pytest.raises(InputError, match=r"layout\.tensor is not possible"):
        best(mixed[0], layout__tensor=2)


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="torchvision is installed")
def test_a_model_whose_processor_needs_torchvision_trains_on_text_without_it(seeing, mixed, tmp_path):
    config = seeing([mixed[0][0], mixed[0][-1]], "llava", **jobs.KEEP_GRADIENTS)
    original, folder = config["model"]["name"], shutil.copytree(config["model"]["name"], tmp_path / "model")
    file, template = folder / "processor_config.json", folder / "chat_template.jinja"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"processor_class": "PixtralProcessor"}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    jobs.fit(config | {"model": {"name": str(folder)}})
    model, processor = tiny.load(original)
    gradients = tiny.step(model, processor, [mixed[1][0], mixed[1][-1]])[1]
    plain.assert_close(jobs.gradients(config), gradients)
    assert Path(config["output"], "model", file.name).read_text() == file.read_text()


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradients(seeing, mixed):
    jobs.fit(config := seeing(mixed[0], "llava", layout__compile=True, **jobs.KEEP_GRADIENTS))
    assert "compiled blocks" in jobs.said(config)
    assert_same_step(config, mixed[1])


def _fit_with_batch_norm(config):
    """Returns this rank's running mean of a BatchNorm that follows the tower's patch embedding."""
    from transformers.models.clip.modeling_clip import CLIPVisionEmbeddings

    construct, norms = CLIPVisionEmbeddings.__init__, []

    def with_norm(self, config):
        construct(self, config)
        self.norm = torch.nn.BatchNorm2d(config.hidden_size)
        self.patch_embedding.register_forward_hook(lambda module, pixels, output: self.norm(output))
        norms.append(self.norm)

    with mock.patch.object(CLIPVisionEmbeddings, "__init__", with_norm):
        Trainer(config).fit(stop_at=2)
    (trained,) = (norm for norm in norms if norm.num_batches_tracked > 0)
    return trained.running_mean


def test_a_tower_with_batch_norm_trains_in_bf16_and_all_ranks_have_the_same_statistics(seeing, mixed):
    config = seeing(mixed[0], "llava", model__init="random", train__precision="bf16", train__length=3)
    first, second = jobs.on_ranks(2, _fit_with_batch_norm, config)
    assert first.dtype == torch.float32 and first.any() and torch.equal(first, second)
    assert all(0 < norm < 1e3 for norm in jobs.column(config, "grad_norm"))
