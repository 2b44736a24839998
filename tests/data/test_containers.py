"""The same records in every container, and as people save them."""

import csv
import functools
import gzip
import http.server
import io
import json
import os
import random
import signal
import struct
import subprocess
import sys
import threading
import time

import fsspec
import numpy as np
import psutil
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch

from samestep import InputError
from samestep.config import load_config
from samestep.data import summary, token_files, tokenizing
from samestep.data.locations import File
from samestep.data.readers import json_text, lines, plain_text, read_records
from samestep.data.readers.base import Reading, Request
from samestep.data.readers.lines import find_encoding
from samestep.modalities.datasets import Datasets

PAIRS = [
    ("Où est le café, déjà?", "À côté de l\u2019église; très près."),
    ('Say "hi",\nthen stop', "NA"),
    ("The code", "00123"),
]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
JSON = json.dumps(RECORDS, ensure_ascii=False, indent=2)
TABLE = pyarrow.Table.from_pylist(RECORDS)
IDS = [[5, 6, 7, 2], [300, 2], [9, 8, 7, 6, 2]]


def table(rows=(("prompt", "completion"), *PAIRS), **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def dump(train, tokenizer="bytes", **data):
    inputs = Datasets(load_config({"model": {"tokenizer": tokenizer}, "data": {"train": train, **data}}))
    return list(summary.examples(inputs.train))


def texts(train, **data):
    return [bytes(example["input_ids"][1:-1]).decode() for example in dump(train, **data)]


def ids(train, **data):
    return [example["input_ids"] for example in dump(train, None, **data)]


def written(writer):
    stream = io.BytesIO()
    writer(stream)
    return stream.getvalue()


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be-no-bom": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-ends": lambda text: f"\n\n{text}\n \n",
    "no-last-newline": str.rstrip,
    "case": lambda text: text.replace("prompt", "Prompt ").replace("completion", "COMPLETION"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", JSONL), ("a.json", JSON), ("a.csv", table())], ids=["jsonl", "json", "csv"]
)
def test_encodings_line_endings_and_compression_do_not_change_the_examples(write, name, text, saving):
    suffix = {"gzip": ".gz", "zstd": ".zst"}.get(saving, "")
    assert dump(write(name + suffix, SAVINGS[saving](text))) == dump(write("clean.jsonl", JSONL))


FORMS = {
    "lines.json": JSONL,
    "array.jsonl": JSON,
    "one-line.JSON": json.dumps(RECORDS),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "changing-type.jsonl": [record | {"id": value} for record, value in zip(RECORDS, (1, "b", None), strict=True)],
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Exported, today\n\n" + table(),
    "padded-title.csv": "Our data;\n;\n" + table(delimiter=";") + ";\n",
    "index.csv": table([("", "prompt", "completion"), *((n, *pair) for n, pair in enumerate(PAIRS))]),
    "a.parquet": written(lambda to: pyarrow.parquet.write_table(TABLE, to, row_group_size=2)),
    "a.feather": written(lambda to: pyarrow.feather.write_feather(TABLE, to)),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_containers_give_the_same_examples(write, name):
    assert texts(write(name, FORMS[name])) == [prompt + completion for prompt, completion in PAIRS]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это обычный текст на русском языке, и он довольно длинный.", "cp1251"),
        ("これは日本語の文章です。今日は天気がいいですね。", "cp932"),
    ],
)
def test_a_guessed_code_page_is_announced_and_can_be_named(write, caplog, text, encoding):
    path = write("a.txt", text.encode(encoding))
    assert texts(path) == [text]
    assert f"not UTF-8, and read as {encoding}" in caplog.text
    assert texts(path, encoding="latin-1") == [text.encode(encoding).decode("latin-1")]


@pytest.mark.parametrize("word", ["naïve", "£5", "20°C", "it\u2019s", "piñata", "Müller"])
@pytest.mark.parametrize("lines_before", [0, 40_000])
def test_one_windows_character_in_english_text_is_read_right(write, word, lines_before):
    text = "This line is plain English.\n" * lines_before + f"This is a {word} for you.\n"
    path = write("a.txt", text.encode("cp1252"))
    assert text.encode("cp1252").decode(find_encoding(Request(File(path), Reading(), print))) == text


def test_chats_in_tables_and_in_older_spellings_are_the_same_chats(write):
    def chat(arguments, key="tool_calls"):
        call = {"arguments": arguments, "name": "f"}  # sorted, as older versions of pyarrow store the keys
        calls = [{"type": "function", "function": call}] if key == "tool_calls" else call
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", key: calls}]

    arguments = [{"city": "P"}, {"n": 1}]
    records = [{"messages": chat(each)} for each in arguments]
    clean = dump(write("a.jsonl", records))
    parquet = written(functools.partial(pyarrow.parquet.write_table, pyarrow.Table.from_pylist(records)))
    assert dump(write("a.parquet", parquet)) == clean
    assert dump(write("b.jsonl", [{"messages": chat(each, "function_call")} for each in arguments])) == clean
    cells = [[json.dumps([turn]) for turn in record["messages"]] for record in records]
    assert dump(write("a.csv", table([("prompt", "completion"), *cells]))) == clean


def test_doubtful_input_is_named(write, tmp_path, caplog):
    write("set/README.txt", "About this set")
    path = write("set/a.tsv", 'prompt\tcompletion\n"a\tb\nc"\td\ne\t\n')
    inputs = Datasets(load_config({"model": {"tokenizer": "bytes"}, "data": {"train": tmp_path / "set", "eval": path}}))
    assert inputs.train.sources[0].rows.counts.records == len(inputs.eval["eval"][0]) == 2
    for words in ("README.txt", "takes in the lines up to 3", "in 1 records, an answer is empty", "is not held out"):
        assert words in caplog.text
    with pytest.raises(InputError, match="line 2: it holds a NUL"):
        dump(write("a.txt", "some text, then\nbinary \0 data"))


def test_a_csv_cell_may_hold_a_json_list(write):
    assert ids(write("a.csv", table([["input_ids"], *([json.dumps(each)] for each in IDS)]))) == IDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,completion\na,b\nc,d,e\n", "line 3: it has 3 cells and the header has 2"),
        ('prompt,completion\n"a\nb",c\nd\n', "line 4: it has 1 cells"),
        ('prompt,completion\na,b\n"c,d\ne,f\n', "line 3: its quotes do not pair up"),
        ("prompt,completion\na,b\nprompt,completion\n", "line 3: it repeats the header"),
        ("question,answer\na,b\nText,c\nd,e\n", "no known format has the columns question, answer"),
        ("text,Text\na,b\n", "line 1: two columns are called text"),
        ("A title\nquestion;answer\na;b\nc;d\n", "line 3: no known format has the columns question, answer"),
    ],
)
def test_a_malformed_table_is_refused_with_its_line(write, content, message):
    with pytest.raises(InputError, match=message):
        dump(write("a.csv", content))


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.pt", "a.npy", "a.jsonl.gz", "a.jsonl.zst"])
def test_damaged_files_get_one_message(write, name):
    whole = SAVINGS["zstd" if name.endswith("zst") else "gzip"](JSONL)
    with pytest.raises(InputError, match=name):
        dump(write(name, whole[:-20]))


def test_records_past_the_limit_are_refused(write, monkeypatch):
    for module in (lines, json_text):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 100)
    monkeypatch.setattr(json_text, "_READ_CHARACTERS", 16)
    records = [{"text": "a"}, {"text": "a" * 1000}]
    for path in (write("a.jsonl", records), write("a.json", json.dumps(records).replace("}, ", "},\n"))):
        with pytest.raises(InputError, match="line 2: a record is larger than"):
            dump(path)


def test_json_in_any_spacing_gives_its_records_and_their_lines(write, monkeypatch):
    draw = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(json_text, "_READ_CHARACTERS", draw.randint(1, 40))
        values = ["]", ",\n", '"', "é", "\x01", "🙂", 12.5e-7, [True, None], "long " * 9]
        records = [{"n": n, "text": draw.choice(values)} for n in range(draw.randrange(5))]
        gaps = [draw.choice(["", " ", "\n", "\r\n\n"]) for _ in records]
        items = [
            gap + json.dumps(r, ensure_ascii=draw.random() < 0.5) + gap for gap, r in zip(gaps, records, strict=True)
        ]
        text = draw.choice(["", "\ufeff"]) + draw.choice([f"[{','.join(items)}]\n", "\n".join(items)])
        places = [text.count("\n", 0, text.index(f'{{"n": {n}')) + 1 for n in range(len(records))]
        found = read_records(Request(File(write("a.json", text)), Reading(), print))
        assert [record[:2] for record in found] == list(zip(places, records, strict=True))


def test_csv_of_any_cells_gives_them_back(write):
    draw = random.Random(0)
    pieces = ["a", ",", ";", "\t", '"', "\n", " ", "é", "NA", "|"]
    for _ in range(100):
        header = ["text", "other", "more"][: draw.randint(1, 3)]
        rows = [
            ["x" + "".join(draw.choices(pieces, k=draw.randrange(5))) for _ in header]
            for _ in range(draw.randint(1, 6))
        ]
        path = write("a.csv", table([header, *rows], delimiter=draw.choice(",;\t" if len(header) > 1 else ",")))
        assert [list(r.value.values()) for r in read_records(Request(File(path), Reading(), print))] == rows


def test_text_by_file_paragraph_or_line(write, monkeypatch, caplog):
    path = write("a.txt", "a\r\nb\r\n \r\n\r\nc")
    assert texts(path) == ["a\nb\n \n\nc"]
    assert texts(path, text_unit="paragraph") == ["a\nb", "c"]
    assert texts(path, text_unit="line") == ["a", "b", "c"]
    monkeypatch.setattr(plain_text, "_LONGEST_DOCUMENT", 3)
    assert texts(write("b.txt", "a\nb\nc\n")) == ["a\nb\n", "c\n"]
    assert texts(write("c.txt", "one line only")) == ["one line", " only"]
    assert "split at white space" in caplog.text


def test_a_url_gives_the_same_examples_as_a_local_file(write, tmp_path):
    with fsspec.open("memory://corpus/deep/a.jsonl", "w") as stream:
        stream.write(JSONL)
    clean = dump(write("a.parquet", FORMS["a.parquet"]))
    for url in ("memory://corpus/deep/a.jsonl", "memory://corpus", "memory://corpus/*/*.jsonl", f"file://{tmp_path}"):
        assert dump(url) == clean
    with pytest.raises(InputError, match="no such file"):
        dump("memory://nothing.jsonl")
    assert str(File("https://me:secret@example.org/a.csv?token=secret")) == "https://example.org/a.csv"


def test_a_file_over_http_gives_the_same_examples(write, tmp_path):
    pytest.importorskip("aiohttp")
    clean = dump(write("a.csv", table()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert dump(f"http://127.0.0.1:{server.server_port}/a.csv") == clean
        finally:
            server.shutdown()


def test_a_hugging_face_dataset_gives_the_examples_of_its_split(write, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    clean = dump(write("set/train.jsonl", JSONL))
    write("set/test.jsonl", RECORDS[:1])
    assert dump({"dataset": tmp_path / "set"}) == clean
    assert dump({"dataset": tmp_path / "set", "split": "test"}) == clean[:1]
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "saved")
    assert dump(tmp_path / "saved" / "train") == clean
    with pytest.raises(InputError, match=r"several splits \(train\)"):
        dump(tmp_path / "saved")


def test_token_files_are_read_in_place(write, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(token_files, "_SCAN", 3)
    flat = np.concatenate(IDS)
    sequences = [1, 3, 2, 5]  # the first document has two
    index = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 4, 4) + np.int32(sequences).tobytes()
    write("megatron.idx", index + np.int64([0, 2, 8, 12]).tobytes() + np.int64([0, 2, 3, 4]).tobytes())
    write("megatron.bin", flat.astype("<u2").tobytes())
    for name in ("megatron", "megatron.bin", "megatron.*"):
        assert ids(tmp_path / name) == IDS

    raw = write("raw/0.bin", flat.astype("<u4").tobytes())
    write("raw/1.bin", np.int32([20240520, 1, len(flat), *[0] * 253]).tobytes() + flat.astype("<u2").tobytes())
    write("raw/2.npy", written(lambda to: np.save(to, flat)))
    assert ids(tmp_path / "raw", token_dtype="uint32", end_token=2) == IDS * 3
    assert ids(raw, token_dtype="uint32") == [flat.tolist()]
    assert (
        ids(write("rows.npy", written(lambda to: np.save(to, flat[:10].reshape(2, 5)))))
        == flat[:10].reshape(2, 5).tolist()
    )
    assert all(path.stat().st_size == 0 for path in tmp_path.glob("cache/tokens/*/tokens"))

    # The same tokens are the same data, to a resume and to a held-out share.
    forms = (tmp_path / "megatron", write("ids.jsonl", [{"input_ids": each} for each in IDS]))
    datasets = [Datasets(load_config({"data": {"train": form}})).train.sources[0].rows.dataset for form in forms]
    assert len({(dataset.fingerprint, dataset.hashes.tobytes()) for dataset in datasets}) == 1

    with pytest.raises(InputError, match=r"set data\.token_dtype"):
        ids(raw)
    write("megatron.bin", flat[:-1].astype("<u2").tobytes())
    with pytest.raises(InputError, match="does not fit"):
        ids(tmp_path / "megatron")


def test_pt_files_give_their_token_ids_and_run_no_code(write):
    square = torch.tensor([[1, 2, 3], [4, 5, 6]])
    forms = [(square[0], [[1, 2, 3]]), (square, square.tolist()), (list(map(torch.tensor, IDS)), IDS)]
    forms += [({"input_ids": square, "attention_mask": square < 6}, [[1, 2, 3], [4, 5]])]
    for content, expected in forms:
        assert ids(write("a.pt", written(functools.partial(torch.save, content)))) == expected
    with pytest.raises(InputError, match="holds more than tensors"):
        ids(write("a.pt", written(functools.partial(torch.save, [os.getcwd]))))


def test_many_chunks_on_many_cores_keep_their_order_and_their_lines(write, monkeypatch):
    monkeypatch.setattr(tokenizing, "CHUNK_RECORDS", 3)
    records = [{"text": str(n)} for n in range(100)]
    assert texts(write("a.jsonl", records)) == [str(n) for n in range(100)]
    with pytest.raises(InputError, match="line 51: text should be text"):
        texts(write("b.jsonl", [*records[:50], {"text": None}, *records, {"text": None}]))


@pytest.mark.slow
def test_preparation_survives_a_kill(write, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    path = write("a.txt", "a few words on each line of it\n" * 150_000)
    settings = ["model.tokenizer=bytes", f"data.train={path}", "data.text_unit=line"]
    with subprocess.Popen([sys.executable, "-m", "samestep", "data", *settings]) as job:
        while not any(file.stat().st_size for file in tmp_path.glob("cache/tokens/.*.partial/tokens")):
            assert job.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(job.pid).children()
        job.send_signal(signal.SIGKILL)
    assert Datasets(load_config(None, settings)).train.sources[0].rows.counts.tokens == 150_000 * 32
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=1)[1])
