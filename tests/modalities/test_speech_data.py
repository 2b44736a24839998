"""Manifests as rows: containers, filters, held-out splits, mixtures and bad input."""

import logging
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import spoken

from samestep import Trainer
from samestep.data.loader import BatchingConfig, Loader
from samestep.distributed import World
from samestep.errors import InputError
from samestep.modalities.audio.clips import Clip
from samestep.modalities.speech import summary
from samestep.types import Progress

import building
import jobs


@pytest.fixture
def records(tmp_path):
    return spoken.write(tmp_path)


@pytest.fixture
def config_of(setup, records, tmp_path):
    def config(listed=records, **settings):
        return setup(listed, model__tokenizer=str(tmp_path / "words"), **settings)

    return config


@pytest.fixture
def datasets_of(config_of):
    def inputs(*listed, **settings):
        modality = building.modality_of(config_of(*listed, **settings))
        modality.prepare(training=True)
        return modality.datasets

    return inputs


def utterances(rows):
    return [each for row in range(len(rows)) for each in rows.documents(row)]


def test_a_document_is_frames_and_then_the_transcript(datasets_of, capsys):
    inputs = datasets_of()
    # 0.9 s has 88 whole windows, and so 15 stacks at stride 6.
    first = {"input_ids": [1] * 16 + [5, 6, 7, 2], "weights": [0] * 16 + [1] * 4, "frames": 15}
    assert next(summary.examples(inputs.train)) == first
    summary.show(inputs.train, inputs.tokenizer)
    assert "line 1; «these» are trained on:\n[0.90 s as 15 frames]<s>«w5 w6 w7 </s>»" in capsys.readouterr().out


def test_every_container_gives_the_same_frames(datasets_of, records, tmp_path, write):
    files, texts = [tmp_path / record["audio"] for record in records], [record["text"] for record in records]
    decoded = [spoken.soundfile.read(file, dtype="float32") for file in files]
    columns = {
        "paths": [record["audio"] for record in records],
        "bytes": [file.read_bytes() for file in files],
        "structs": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "arrays": [{"array": samples.tolist(), "sampling_rate": rate} for samples, rate in decoded],
    }
    for name, column in columns.items():
        pyarrow.parquet.write_table(pyarrow.table({"audio": column, "text": texts}), tmp_path / f"{name}.parquet")
    table = "Exported clips\n\nwav;sentence;Duration\n" + "".join(f"../{r['audio']};{r['text']};\n" for r in records)
    named = {"path": write("lists/clips.csv", table), "columns": {"audio": "wav", "text": "sentence"}}
    for source in (named, *(str(tmp_path / f"{name}.parquet") for name in columns)):
        found = utterances(datasets_of(data__train=source).train.sources[0].rows)
        assert [each.text for each in found] == texts
        for each, file in zip(found, files, strict=True):
            assert np.array_equal(each.frames()[0], spoken.frames_of(file))


def test_records_from_python_may_hold_their_audio(config_of, records, tmp_path):
    given = [record | {"audio": (tmp_path / record["audio"]).read_bytes()} for record in records]
    jobs.fit(from_files := config_of(output="files"))
    config = config_of(data__train=None)
    Trainer(config, train_data=given).fit()
    assert jobs.column(config, "loss") == jobs.column(from_files, "loss")


def test_offset_and_duration_select_a_segment(datasets_of, tmp_path):
    listed = [{"audio": "audio/2.wav", "offset": offset, "duration": 0.5, "text": "w4"} for offset in (0, 1)]
    whole, rate = spoken.soundfile.read(tmp_path / "audio/2.wav", dtype="float32")
    first, last = (each.clip.samples(rate) for each in utterances(datasets_of(listed).train.sources[0].rows))
    assert np.array_equal(first, whole[: rate // 2]) and np.array_equal(last, whole[rate:])


def test_filters_and_skipped_records_are_counted(datasets_of, records, caplog):
    bad = [{"audio": "gone.wav", "text": "w4"}, {"audio": "audio/0.wav", "text": None}]
    with caplog.at_level(logging.WARNING):
        inputs = datasets_of(
            records + bad, data__audio={"min_seconds": 0.1, "max_seconds": 1}, data__bad_records="skip"
        )
    assert "1 dropped, being shorter than data.audio.min_seconds = 0.1; 2 dropped, being longer" in caplog.text
    assert "2 bad records are skipped" in caplog.text and "line 8: the audio file" in caplog.text
    assert summary.counts(inputs.train).items() >= {"records": 9, "examples": 4, "dropped": 5}.items()


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"audio": "gone.wav", "text": ""}, {}, r"run.jsonl, line 8: the audio file \S+/gone.wav does not exist"),
        ({"audio": "clips.jsonl", "text": ""}, {}, r"line 8: the audio file \S+ cannot be decoded"),
        ({"audio": "audio/0.wav"}, {}, "line 8: no column 'text'.*objective.kind=bestrq"),
        ({"text": "w4"}, {}, "line 8: no column 'audio'"),
        (None, {"data__audio": {"min_seconds": 9}}, "of 7 clips, 7 dropped, being shorter"),
        (None, {"data__stream": True}, "audio cannot be streamed"),
        (None, {"data__packing": "concat"}, "would cut clips"),
        (None, {"data__overlong": "split"}, "would separate a transcript"),
        (None, {"data__overlong": "error", "data__seq_len": 24}, "line 3: 33 tokens are more than"),
        (None, {"eval__prompts": ["w4"]}, "eval.prompts is for"),
    ],
)
def test_what_cannot_be_used_is_refused(datasets_of, records, record, settings, message):
    with pytest.raises(InputError, match=message):
        datasets_of(records + [record] * (record is not None), **settings)


def test_audio_is_not_left_out_silently(datasets_of, records, write, caplog):
    inputs = datasets_of([{"audio": None, "text": "w4"}, *records], data__bad_records="skip")
    assert summary.counts(inputs.train).items() >= {"records": 8, "dropped": 1}.items()
    assert len(utterances(inputs.train.sources[0].rows)[0].frames()[0]) == 15
    with pytest.raises(InputError, match="no column 'audio'"):
        datasets_of(data__train=[write("text.jsonl", [{"text": "w4 w5"}]), write("heard.jsonl", records)])
    with caplog.at_level(logging.WARNING):
        datasets_of([{"audio": each["audio"], "said": "w4"} for each in records], data__columns={"text": "said"})
    assert "has audio, which data.columns does not name" in caplog.text


def test_a_changed_audio_file_is_another_recipe_and_a_moved_one_is_not(config_of, records, tmp_path):
    jobs.fit(config_of(train__length=3), stop_at=1)
    (tmp_path / "audio").rename(tmp_path / "moved")
    moved = config_of([r | {"audio": r["audio"].replace("audio/", "moved/")} for r in records], train__length=3)
    jobs.fit(moved, stop_at=2)
    samples, rate = spoken.soundfile.read(tmp_path / "moved/0.wav")
    spoken.soundfile.write(tmp_path / "moved/0.wav", samples[::-1], rate)
    with pytest.raises(InputError, match="another recipe"):
        jobs.fit(moved)


def test_a_held_out_split_of_a_mixture_is_not_augmented(datasets_of, records, write):
    again = [record | {"text": "w9"} for record in records]  # the same audio stays on the same side
    sources = [{"path": write(f"{n}.jsonl", each), "weight": n + 1} for n, each in enumerate((records, again))]
    inputs = datasets_of(data__train=sources, data__eval=0.25, data__audio={"speeds": [0.7, 1.3]}, train__length=9)
    held = [each for rows in inputs.eval["eval"] for each in utterances(rows)]
    trained = [each for row in inputs.train.step(Progress(), 60)[0] for each in row]
    assert len(held) == 4 and sum(each.source for each in trained) == 40
    assert len({each.clip.file for each in held}) == 2 and len({each.clip.file for each in held + trained}) == 7
    assert not {each.clip.file for each in held} & {each.clip.file for each in trained}
    assert all(each.audio.frames == len(spoken.frames_of(each.clip.file)) for each in held)


@pytest.mark.parametrize(
    ("kind", "overlong", "packing"), [("lm", "cut", "whole"), ("lm", "drop", "none"), ("bestrq", "split", "whole")]
)
def test_rows_fit_and_count_the_same_however_they_are_taken(datasets_of, kind, overlong, packing):
    settings = {"objective__kind": kind, "data__overlong": overlong, "data__packing": packing}
    seq_len = 24 if kind == "lm" else 10
    (source,) = datasets_of(data__seq_len=seq_len, data__audio={"speeds": [0.9, 1, 1.5]}, **settings).train.sources
    rows, draw = source.take(0, 50, 0), np.random.default_rng(0)
    lengths = [sum(each.length for each in row) for row in rows]
    assert max(lengths) <= seq_len and len({each.seed for row in rows for each in row}) == sum(map(len, rows))
    for first, count in draw.integers(1, 25, (10, 2)).tolist():
        assert source.tokens(first, count) == sum(lengths[first : first + count])
        taken = [[(each, each.speed, each.seed) for each in row] for row in source.take(first, count, 0)]
        assert taken == [[(each, each.speed, each.seed) for each in row] for row in rows[first : first + count]]
    for each in (each for row in rows for each in row):
        assert len(each.frames()[0]) == each.audio.frames
        assert each.read()[1].argmax() == each.audio.frames + 1 if kind == "lm" else each.length == each.audio.frames
    if kind == "bestrq":
        pieces = sorted((u.clip.first, u.clip.count) for u in utterances(source.rows) if u.clip.file.endswith("2.wav"))
        assert len(pieces) == 3 and [sum(piece) for piece in pieces] == [pieces[1][0], pieces[2][0], 33075]


def test_a_rank_decodes_only_its_own_clips_and_in_workers(datasets_of, monkeypatch):
    inputs, decoded, samples = datasets_of(), [], Clip.samples

    def noting(clip, *arguments):
        decoded[-1].append((Path(clip.file).name, threading.current_thread().name))
        return samples(clip, *arguments)

    monkeypatch.setattr(Clip, "samples", noting)
    for dp_rank in range(2):
        decoded.append([])
        loader, modality = (
            Loader(World.join("cpu"), BatchingConfig("packed", 48, None, dp_rank, 2)),
            building.modality_of(inputs.config),
        )
        list(loader.steps(modality.training_feed(inputs.train, Progress())))
    names, threads = zip(*decoded[0], *decoded[1], strict=True)
    assert all(decoded) and len(names) == len(set(names)) == 7
    assert all(thread.startswith("samestep-audio") for thread in threads)
