"""Large records: each kind of file has the limit in docs/limits.md, and memory is bounded below it."""

import csv
import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from samestep import InputError
from samestep.data import long_text
from samestep.data.encoder import Encoder
from samestep.data.examples import BadRecord, Chat, Text
from samestep.data.formats import to_example
from samestep.data.locations import File
from samestep.data.readers import binary, json_text, lines, read_records, tables
from samestep.data.readers.base import Reading, Request
from samestep.models.tokenizer import byte_tokenizer

WORDS = ["the", "tide", "turns", "é", "🙂", "漢字", "12345", " ", "  ", "\n\n", ".", "a" * 9, "</s>"]
KINDS = [".jsonl", ".json", ".csv", ".parquet", ".arrow"]


def save(path, texts):
    records, table = [{"text": text} for text in texts], pyarrow.table({"text": texts})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([text] for text in ["text", *texts])
    elif path.suffix == ".txt":
        path.write_text("".join(texts))
    else:
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


def values(path):
    for record in read_records(Request(File(str(path)), Reading(), print)):
        if isinstance(record.value, BadRecord):
            raise InputError(str(record.value))
        yield record.value


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_has_the_same_limit_on_a_record(kind, tmp_path, monkeypatch):
    for module in (binary, json_text, lines, tables):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(binary, "_BATCH_BYTES", 250)
    monkeypatch.setattr(json_text, "_READ_CHARACTERS", 16)
    texts = [f"{number} line\n" * 80 for number in range(9)]
    assert [value["text"] for value in values(save(tmp_path / f"a{kind}", texts))] == texts
    for large in (*(["a" * size, "line\n" * 220] for size in range(1, 900, 100)), ["line\n" * 2000]):
        with pytest.raises(InputError, match="a record is larger than"):
            list(values(save(tmp_path / f"b{kind}", large)))


def test_a_long_tensor_is_not_expanded_to_a_list(tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "_LONGEST_LIST", 3)
    torch.save([torch.arange(5), torch.tensor([1, 2, 3, 2**31])], tmp_path / "a.pt")
    good, overflowing = values(tmp_path / "a.pt")
    assert isinstance(good["input_ids"], np.ndarray) and to_example(good, {})[0].ids.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(BadRecord, match="too large"):
        to_example(overflowing, {})


def trained_tokenizer(style):
    if style == "bytes":
        return byte_tokenizer()
    backend = Tokenizer(models.BPE())
    # SentencePiece's style marks the start of a text, and merges across spaces.
    splitters = {"byte level": pre_tokenizers.ByteLevel(), "sentencepiece": pre_tokenizers.Metaspace(split=False)}
    backend.pre_tokenizer, draw = splitters[style], random.Random(0)
    corpus = [" ".join(draw.choices(WORDS, k=20)) for _ in range(50)] + ["a" * 64] * 20
    backend.train_from_iterator(
        corpus, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], vocab_size=120, show_progress=False)
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def small_windows(monkeypatch):
    for name, size in {"WINDOW": 600, "_MAX_WINDOW": 2400, "_OVERLAP": 256}.items():
        monkeypatch.setattr(long_text, f"{name}_CHARACTERS", size)


def encode(tokenizer, examples):
    encoder = Encoder(tokenizer)
    tokens = encoder.encode([encoder.render(example, "answers", Counter()) for example in examples])
    return [(each.ids.tolist(), None if each.weights is None else each.weights.tolist()) for each in tokens]


@pytest.mark.parametrize("style", ["bytes", "byte level", "sentencepiece"])
def test_a_text_in_windows_has_the_tokens_and_weights_of_the_full_text(style, monkeypatch):
    tokenizer, draw, examples = trained_tokenizer(style), random.Random(0), []
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    for _ in range(20):
        question, answer = ("".join(draw.choices(WORDS, k=draw.randrange(1, 900))) for _ in range(2))
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        examples += [Text(question + "a" * 700 + answer), Text(question + answer, len(question)), Chat(turns, [0, 0.5])]
    expected = encode(tokenizer, examples)
    small_windows(monkeypatch)
    assert encode(tokenizer, examples) == expected


def test_a_text_that_cannot_be_split_is_a_bad_record(monkeypatch):
    small_windows(monkeypatch)
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))
    with pytest.raises(BadRecord, match="cannot split the text anywhere in the 2,400 characters"):
        encode(words, [Text("a" * 5000)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, ".txt"])
def test_a_48_mib_record_is_prepared_within_3_gib(kind, smollm, tmp_path):
    path = save(tmp_path / f"a{kind}", ["The tide turns at noon. " * (2 << 20)])
    command = f"ulimit -v {3 << 20}; exec {sys.executable} -m samestep data model.tokenizer={smollm} data.train={path}"
    done = subprocess.run(["bash", "-c", f"{command} data.seq_len=2048"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "12,582," in done.stderr  # six tokens a sentence


@pytest.mark.parametrize("write_table", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_media_in_a_table_has_a_higher_limit_than_text(tmp_path, monkeypatch, write_table):
    monkeypatch.setattr(binary, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(binary, "_MAX_MEDIA_BYTES", 50_000)
    monkeypatch.setattr(binary, "_BATCH_ROWS", 1)
    rows = [
        {"audio": {"bytes": bytes(size)}, "text": "a" * length}
        for size, length in [(20_000, 9), (9, 2000), (60_000, 9)]
    ]
    path = tmp_path / ("clips.parquet" if write_table is pyarrow.parquet.write_table else "clips.arrow")
    write_table(pyarrow.Table.from_pylist(rows), path)
    kept, long_text, long_clip = (record.value for record in read_records(Request(File(str(path)), Reading(), print)))
    assert kept == rows[0]
    assert isinstance(long_text, BadRecord) and isinstance(long_clip, BadRecord)
