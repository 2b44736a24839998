"""Images and clips that change after they were prepared, or that exceed the limits."""

import io
import os
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import spoken

from samestep.data import cache, summary
from samestep.data.cache_writer import CacheWriter
from samestep.data.loader import CollateJob
from samestep.data.microbatch import BatchingConfig
from samestep.errors import InputError
from samestep.modalities import images
from samestep.modalities.audio import clips
from samestep.modalities.places import BadMedia
from samestep.modalities.processor import encoding
from samestep.types import Progress

import media_models as tiny
from building import modality_of

Image, soundfile = pytest.importorskip("PIL.Image"), spoken.soundfile
FAMILIES = ["llava", "whisper", "recognizer"]


@pytest.fixture
def config_of(setup, tmp_path, tmp_path_factory):
    def config(family, file, **settings):
        if family == "recognizer":
            spoken.write(tmp_path, [])
            settings["model__tokenizer"] = str(tmp_path / "words")
        else:
            settings |= {"model__name": tiny.folder_of(family, tmp_path_factory.getbasetemp()), "data__seq_len": "auto"}
        files = file if isinstance(file, list) else [file]
        records = [{"image" if family == "llava" else "audio": str(name), "text": "w5"} for name in files]
        return setup(records, **settings)

    return config


def write_media(folder, family, seed):
    """Every seed gives a file of the same size, and the same tokens."""
    if family == "llava":
        tiny.picture(seed).save(file := folder / "a.bmp")
    else:
        soundfile.write(file := folder / "a.wav", tiny.sound(seed, 0.4), 16_000, "PCM_16")
    return file


def first_batch(modality):
    feed = modality.training_feed(modality.sampler(Progress()), Progress())
    return feed.collate(CollateJob(next(feed.steps()).rows[0], BatchingConfig("padded", 99)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_that_is_replaced_during_a_run_is_named_and_one_that_is_touched_is_not(
    config_of, tmp_path, monkeypatch, family
):
    monkeypatch.setattr(cache, "_MAX_IN_MEMORY_BYTES", 0)  # as for a large source
    modality = modality_of(config_of(family, file := write_media(tmp_path, family, 0)))
    expected = first_batch(modality).input_ids
    os.utime(file, (1, 1))
    assert first_batch(modality).input_ids.equal(expected)
    write_media(tmp_path, family, 1)
    with pytest.raises(InputError, match=rf"run\.jsonl, line 1: {file} has changed since the data was prepared"):
        first_batch(modality)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_that_is_replaced_while_it_is_prepared_is_not_cached(config_of, tmp_path, monkeypatch, family):
    config, add = config_of(family, file := write_media(tmp_path, family, 0)), CacheWriter.add
    os.utime(file, (1, 1))
    with monkeypatch.context() as patch:
        patch.setattr(CacheWriter, "add", lambda *args: write_media(tmp_path, family, 1) and add(*args))
        with pytest.raises(InputError, match="changed while the data was being prepared"):
            _ = modality_of(config).datasets.train
    assert first_batch(modality_of(config)).documents == 1


def png_header(width, height):
    """A PNG without pixels, so that only its header can be judged."""
    tiny.picture(0).save(stream := io.BytesIO(), "PNG")
    content = stream.getvalue()
    chunk = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ((13_000, 13_000), "13,000 x 13,000 pixels, more than the 67,108,864"),
        ((50_000, 50_000), "more than the 67,108,864 pixels"),
        ((1, 2_000_000), "at most 500 times as long"),
        ((2_000_000, 1), "at most 500 times as long"),
        ((9248, 6936), "cannot be decoded"),  # a 64-megapixel photograph is within the limits
    ],
)
def test_an_image_is_judged_from_its_header(size, cause):
    with pytest.raises(BadMedia, match=cause):
        images.decode(png_header(*size), "it")


def test_a_huge_image_file_and_too_many_pixels_in_one_record_are_refused(setup, config_of, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 1 << 20)
    (huge := tmp_path / "huge.png").touch()
    os.truncate(huge, 1 << 36)
    with pytest.raises(InputError, match=r"huge\.png is larger than the 1 MiB"):
        _ = modality_of(config := config_of("llava", huge)).datasets.train
    monkeypatch.setattr(encoding, "MAX_RECORD_PIXELS", 2 * 24 * 16)
    records = [{"images": [str(write_media(tmp_path, "llava", 0))] * count, "text": "a"} for count in (2, 3)]
    with pytest.raises(InputError, match="line 2: its images have more than the 768 pixels"):
        _ = modality_of(setup(records, model__name=config["model"]["name"])).datasets.train


def flac_claiming(file, hours):
    """One second of audio, under a header that states `hours`. Decoding it would fail."""
    soundfile.write(file, tiny.sound(0, 1), 16_000)
    content = bytearray(file.read_bytes())
    content[22:26] = (hours * 3600 * 16_000).to_bytes(4)
    file.write_bytes(content)
    return file


@pytest.mark.parametrize("family", ["whisper", "recognizer"])
def test_a_clip_beyond_max_seconds_is_dropped_from_its_header(config_of, tmp_path, family):
    files = [write_media(tmp_path, family, 0), flac_claiming(tmp_path / "long.flac", 8)]
    sampler = modality_of(config_of(family, files, data__audio={"max_seconds": 10})).datasets.train
    assert summary.counts(sampler).items() >= {"records": 2, "examples": 1, "dropped": 1}.items()


def test_a_clip_beyond_the_limits_is_refused_from_its_header(tmp_path):
    with pytest.raises(InputError, match="more than the 200,000,000 samples"):
        clips.read_clip(flac_claiming(tmp_path / "a.flac", 8)).samples(16_000)
    with pytest.raises(InputError, match=r"lasts 25\.0 hours, and a clip may last 24"):
        clips.read_clip(flac_claiming(tmp_path / "b.flac", 25)).check()
    soundfile.write(tmp_path / "slow.wav", np.zeros(20_000), 1)  # resampling would make it enormous
    with pytest.raises(InputError, match="more than the 200,000,000 samples"):
        clips.read_clip(tmp_path / "slow.wav").samples(16_000)


@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg"])
def test_a_clip_is_checked_in_constant_memory_and_decodes_alike_in_any_block_size(tmp_path, monkeypatch, kind):
    soundfile.write(file := tmp_path / f"a.{kind}", tiny.sound(0, 20).reshape(-1, 2), 16_000)
    clip = clips.read_clip(file, 0.7)
    expected = clip.samples(16_000)
    monkeypatch.setattr(clips, "_BLOCK_SAMPLES", 3000)
    assert np.array_equal(clip.samples(16_000), expected)
    tracemalloc.start()
    clip.check()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < expected.nbytes / 4
