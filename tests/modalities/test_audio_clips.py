"""Reading clips, filtering them, and scoring transcripts."""

import io
import struct
import sys

import fsspec
import numpy as np
import pytest

from samestep.config.schema.audio import Audio
from samestep.data.locations import File
from samestep.errors import InputError
from samestep.modalities.audio.clips import BadAudio, read_clip
from samestep.modalities.audio.filters import LengthFilter
from samestep.modalities.audio.scoring import Errors, count_errors
from samestep.modalities.media_records import Medium

soundfile = pytest.importorskip("soundfile")

ID3 = b"ID3\3\0\0\0\4\0\0" + bytes(1 << 16)


def tone(rate, seconds=1.0, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("kind", "rate", "channels", "tolerance"),
    [("wav", 8000, 1, 1e-3), ("flac", 44100, 2, 1e-3), ("mp3", 22050, 2, 0.03), ("ogg", 48000, 3, 0.03)],
)
def test_any_format_rate_and_channels_give_the_same_tone(tmp_path, kind, rate, channels, tolerance):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1.0]
    soundfile.write(tmp_path / f"a.{kind}", np.outer(tone(rate), gains), rate)
    clip = read_clip(f"a.{kind}", manifest=str(tmp_path / "m.jsonl"))
    samples = clip.samples(16000)
    assert (samples.dtype, len(samples), clip.length(16000)) == (np.float32, 16000, 16000)
    assert np.abs(samples - tone(16000))[2000:-2000].max() < tolerance


def test_segments_bytes_arrays_and_speeds(tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, 8000).astype(np.float32)
    soundfile.write(file := tmp_path / "a.wav", samples, 8000, "FLOAT")
    content, array = file.read_bytes(), {"array": samples.tolist(), "sampling_rate": 8000, "path": "gone.wav"}
    for audio in (str(file), content, {"bytes": content, "path": "gone.wav"}, {"path": str(file)}, array):
        assert np.array_equal(read_clip(audio, "0.25", 0.5).samples(8000), samples[2000:6000])
    assert read_clip(content, 0.5, 0.55).count == 4000
    faster = read_clip({"array": tone(8000), "sampling_rate": 8000}).samples(16000, 1.25)
    assert np.abs(faster - tone(16000, 0.8, 550))[500:-500].max() < 1e-3


@pytest.mark.parametrize(
    ("audio", "segment", "cause"),
    [
        ("gone.wav", (), "gone.wav does not exist"),
        ("empty.wav", (), "empty.wav is empty"),
        ("silent.wav", (), "silent.wav has no samples"),
        ("text.wav", (), "text.wav cannot be decoded"),
        ("cut.flac", (), "cut.flac (cannot be decoded|has .* cut short)"),
        ("cut.ogg", (), "cut.ogg "),
        (".", (), "cannot be read"),
        (b"", (), "its audio is empty"),
        (None, (), "audio should be a path"),
        ("memory://a.wav", (), "is a URL"),
        ({"array": [0.5]}, (), "sampling_rate"),
        ({"array": ["a"], "sampling_rate": 8000}, (), "should hold fractions"),
        ({"array": [float("nan")], "sampling_rate": 8000}, (), "not finite"),
        ("good.flac", (0.5, 1), "lasts 1.000 s, and the segment is from 0.5 s to 1.5 s"),
        ("good.flac", (-1, 1), "offset should be a number of seconds"),
        ("good.flac", (0, 0), "holds no samples"),
    ],
)
def test_bad_audio_names_its_line(tmp_path, audio, segment, cause):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not a sound at all" * 9)
    soundfile.write(tmp_path / "silent.wav", np.zeros(0), 8000)
    for kind in ("flac", "ogg"):
        soundfile.write(good := tmp_path / f"good.{kind}", np.random.default_rng(0).uniform(-1, 1, 16000), 16000)
        (tmp_path / f"cut.{kind}").write_bytes(good.read_bytes()[: good.stat().st_size // 2])
    with pytest.raises(BadAudio, match=f"^m.jsonl, line 7: .*{cause}"):
        read_clip(audio, *segment, manifest=str(tmp_path / "m.jsonl"), origin="m.jsonl, line 7").samples(16000)


@pytest.mark.parametrize("kind", ["mp3", "ogg"])
def test_a_segment_of_a_lossy_file_is_that_part_of_the_whole(tmp_path, kind):
    time = np.arange(40 * 8000) / 8000
    soundfile.write(
        file := tmp_path / f"a.{kind}", 0.3 * np.sin(2000 * time * (1 + time / 30)) * (time % 2 < 1.5), 8000
    )
    whole = read_clip(file).samples(8000)
    for second in (1, 4.25, 6.5, 20.5, 38.25, 39):
        np.testing.assert_allclose(
            read_clip(file, second, 1).samples(8000), whole[int(second * 8000) :][:8000], atol=1e-4
        )


def test_a_file_is_not_taken_in_part(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.2, 8000)
    soundfile.write(tmp_path / "a.wav", noise, 8000)
    content = (tmp_path / "a.wav").read_bytes()
    with pytest.raises(BadAudio, match="is cut short: it has 8,000 of its 16,000 bytes"):
        read_clip(content[:-8000])
    soundfile.write(tmp_path / "a.mp3", noise, 8000)
    content = (tmp_path / "a.mp3").read_bytes()
    with pytest.raises(BadAudio, match="goes on after"):
        read_clip(content * 2)
    with pytest.raises(BadAudio, match="cut short"):
        read_clip(content[: len(content) // 2]).samples(8000)
    picture = np.random.default_rng(0).bytes(100_000)
    for before, after in ((b"", bytes(5000)), (b"", b"ID3" + picture), (ID3 + bytes(99), b"TAG" + bytes(125))):
        assert len(read_clip(before + content + after).samples(8000)) == 8000


@pytest.mark.parametrize(("whole", "data"), [(2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000), (0, 0), (36, 0)])
def test_a_wav_that_was_written_to_a_pipe(tmp_path, whole, data):
    soundfile.write(file := tmp_path / "a.wav", tone(8000), 8000)
    content, samples = file.read_bytes(), soundfile.read(file, dtype="float32")[0]
    file.write_bytes(b"RIFF" + struct.pack("<I", whole) + content[8:40] + struct.pack("<I", data) + content[44:])
    assert np.array_equal(read_clip(file).samples(8000), samples)
    assert np.array_equal(read_clip(file, 0.5).samples(8000), samples[4000:])


def test_a_flac_that_was_written_to_a_pipe(tmp_path):
    soundfile.write(file := tmp_path / "a.flac", np.random.default_rng(0).uniform(-1, 1, 80_000), 8000)
    content, samples = file.read_bytes(), soundfile.read(file, dtype="float32")[0]
    file.write_bytes(content := content[:22] + bytes(20) + content[42:])  # no length, and no checksum
    for second in (0, 3, 9.75):
        assert np.array_equal(read_clip(file, second).samples(8000), samples[int(second * 8000) :])
    with pytest.raises(BadAudio, match="cannot be decoded"):
        read_clip(content[: len(content) // 2])


@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (48000, 1), (22050, 2), (16000, 1), (8000, 1)])
@pytest.mark.parametrize("loud_first", [True, False])
def test_an_mp3_without_a_length_is_read_whole(tmp_path, rate, channels, loud_first):
    """From its first frame's bit rate, libsndfile would guess far too short a length, or far too long a one."""
    parts = [np.random.default_rng(0).normal(0, 0.2, 8000), np.zeros(60_000), tone(rate, 0.5)]
    soundfile.write(file := tmp_path / "a.mp3", np.outer(np.concatenate(parts[not loud_first :]), [1] * channels), rate)
    content, expected = file.read_bytes(), read_clip(file).samples(rate)
    headless = content[content.index(content[:2], 190) :]
    for each in (headless, ID3 + headless):
        (file := tmp_path / f"{len(each)}.mp3").write_bytes(each)
        found = read_clip(file).samples(rate)
        np.testing.assert_allclose(found[576 : 576 + len(expected)], expected, atol=1e-4)  # the encoder's delay
        assert len(found) < len(expected) + 3000
        np.testing.assert_allclose(read_clip(file, 60_000 / rate).samples(rate), found[60_000:], atol=1e-4)


def test_an_array_becomes_a_file_that_depends_on_nothing_else():
    """Its hash is in the recipe, and decides on which side of a share it is."""
    file = read_clip({"array": [0.5, -1.0], "sampling_rate": 8000}, float("nan"), float("nan")).file
    assert len(file) == 44 + 8 and soundfile.read(io.BytesIO(file))[0].tolist() == [0.5, -1.0]


def test_a_path_that_cannot_be_beside_a_remote_manifest_is_bad_audio():
    with pytest.raises(BadAudio, match=r"^line 7: .*cannot hold '::'"):
        read_clip("a::b.wav", manifest="memory://m.jsonl", origin="line 7")


def test_a_missing_package_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(InputError, match="pip install soundfile soxr jiwer"):
        read_clip(b"RIFF")


def test_the_length_filter_counts():
    lengths = LengthFilter(Audio(min_seconds=1, max_seconds=2))
    assert [lengths.keeps(seconds) for seconds in (0.5, 1, 2, 3, 4)] == [False, True, True, False, False]
    assert list(lengths.dropped.values()) == [1, 2]
    assert "2 dropped, being longer than data.audio.max_seconds = 2" in str(lengths)


def test_errors_are_sums():
    references, transcripts = ["the cat sat", "no", "", "It's well-known."], ["the bat", "", "uh", " its well known"]
    assert count_errors(references, transcripts) == Errors(4, 7, 9, 27)
    parts = [count_errors(references[at : at + 1], transcripts[at : at + 1]) for at in range(4)]
    assert Errors(*map(sum, zip(*parts, strict=True))).rates() == {"wer": 4 / 7, "cer": 9 / 27}
    assert count_errors(["Yes."], ["yes"], normalize=False) == Errors(1, 1, 2, 4)


def test_a_processors_clip_may_lie_beside_a_remote_manifest(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    (system := fsspec.filesystem("memory")).pipe("/heard/a.wav", (tmp_path / "a.wav").read_bytes())
    try:
        assert Medium("audio", "a.wav").clip(File("memory://heard/m.jsonl")).count == 8000
    finally:
        system.rm("/heard", recursive=True)
