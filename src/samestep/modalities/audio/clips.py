"""Locates a record's audio, checks its header, and decodes it to mono at a given sample rate."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from samestep.data.locations import File
from samestep.errors import InputError, brief, first_line
from samestep.modalities.audio import headers
from samestep.modalities.audio.extra import need
from samestep.modalities.places import BadMedia, as_file, beside, check_unchanged
from samestep.storage.remote import without_secrets

MAX_CLIP_HOURS = 24
MAX_DECODED_SAMPLES = 200_000_000  # per channel, before and after resampling
# Manifests round their times, and an MP3's header may be a few frames off.
_SLACK_SECONDS = 0.1
_STREAMED_WAV_BYTES, _BLOCK_SAMPLES = 0x7FFF0000, 1 << 20
# After a seek, libsndfile gives wrong samples for the first frames of an MP3, and within the last page of an Ogg.
_PREROLL_SAMPLES, _LAST_PAGE_SAMPLES = 1 << 17, 1 << 18  # in silence, an MP3 frame uses up to 85 earlier ones
# What follows an MP3's last frame may be tags and pictures, whose bytes look like a frame's start now and then.
_SPARE_FRAMES, _TAG_BYTES_PER_SYNC = 4, 1 << 13


class BadAudio(InputError, BadMedia):
    """Its message begins with the clip's origin, if it has one."""

    def __init__(self, cause: str, origin: str = "") -> None:
        super().__init__(f"{origin}: {cause}" if origin else cause)
        self.cause = cause


@dataclass(frozen=True)
class Clip:
    """A segment of an audio file. It holds no samples, and can be pickled."""

    file: str | bytes  # a path or a URL, or the file itself
    rate: int = 0
    first: int = 0  # in samples at `rate`, like `count`
    count: int = 0
    origin: str = ""  # like "train.jsonl, line 3"
    stamp: Sequence[str] = ()  # from `places.stamp_of`, if the file must not have changed since

    @property
    def seconds(self) -> float:
        return self.count / self.rate

    def length(self, rate: int, speed: float = 1.0) -> int:
        """The length of the result of `samples`, computed without decoding."""
        return int(resampled_length(self.count, self.rate, rate, speed))

    def samples(self, rate: int, speed: float = 1.0) -> np.ndarray:
        """Decode to mono float32 with full scale at 1. `speed` changes tempo and pitch together."""
        length = self.length(rate, speed)
        if max(self.count, length) > MAX_DECODED_SAMPLES:
            raise self._bad(
                f"lasts {self.seconds:,.0f} s, which is more than the {MAX_DECODED_SAMPLES:,} samples that are decoded "
                "at once; give the record an offset and a duration, or set data.audio.max_seconds"
            )
        samples, filled = np.zeros(self.count, np.float32), 0
        for block in self._blocks():
            samples[filled : filled + len(block)] = block
            filled += len(block)
        samples = samples[:filled]
        if self.rate * speed != rate:
            samples = need("soxr").resample(samples, self.rate * speed, rate)
        return samples[:length] if len(samples) >= length else np.pad(samples, (0, length - len(samples)))

    def check(self) -> None:
        """Decode the clip in constant memory, to find out whether it can be."""
        if self.seconds > MAX_CLIP_HOURS * 3600:
            raise self._bad(
                f"lasts {self.seconds / 3600:,.1f} hours, and a clip may last {MAX_CLIP_HOURS}; "
                "give the record an offset and a duration, or set data.audio.max_seconds"
            )
        for _ in self._blocks():
            pass

    def _blocks(self) -> Iterator[np.ndarray]:
        with self._opened() as (sound, _):
            position, end = self.first, self.first + self.count
            if sound.format in ("MP3", "OGG"):
                position = max(0, min(self.first - _PREROLL_SAMPLES, sound.frames - _LAST_PAGE_SAMPLES))
            if position:
                sound.seek(position)
            size = _BLOCK_SAMPLES // sound.channels
            while position < end and len(block := sound.read(min(size, end - position), "float32", always_2d=True)):
                mono = block[max(0, self.first - position) :].mean(axis=1)
                if not np.isfinite(mono).all():
                    raise self._bad("holds samples that are not finite")
                yield mono
                position += len(block)
            slack = _SLACK_SECONDS * self.rate if sound.format == "MP3" else 0
            if sound.samplerate != self.rate or position < end - slack:
                raise self._bad(
                    f"has {max(0, position - self.first) / sound.samplerate:.2f} s at {sound.samplerate} Hz, and "
                    f"{self.seconds:.2f} s at {self.rate} Hz were expected; it is cut short, or has changed"
                )
        if self.stamp and isinstance(self.file, str):
            try:
                check_unchanged(self.file, self.stamp)
            except BadMedia as error:
                raise BadAudio(str(error), self.origin) from None

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        soundfile = need("soundfile")
        try:
            with _open(self.file) as stream:
                if not stream.read(1):
                    raise self._bad("is empty")
                with _sound_file()(view := headers.repaired(stream)) as sound:
                    yield sound, view
        except FileNotFoundError:
            raise self._bad("does not exist") from None
        except (OSError, ValueError) as error:
            raise self._bad(f"cannot be read: {getattr(error, 'strerror', None) or first_line(error)}") from None
        except (soundfile.SoundFileError, TypeError) as error:  # the latter for samples without a header
            reason = getattr(error, "error_string", None) or first_line(error)
            raise self._bad(f"cannot be decoded as WAV, FLAC, MP3 or Ogg: {reason.rstrip('.')}") from None

    def _bad(self, predicate: str) -> BadAudio:
        if isinstance(self.file, bytes):
            return BadAudio(f"its audio {predicate}", self.origin)
        name = without_secrets(self.file) if "://" in self.file else self.file
        return BadAudio(f"the audio file {name} {predicate}", self.origin)


def resampled_length(count: Any, source_rate: Any, rate: int, speed: Any = 1.0) -> Any:
    """The arguments may be arrays."""
    return np.floor(count * rate / (source_rate * speed) + 0.5).astype(np.int64)


def read_clip(audio: Any, offset: Any = None, duration: Any = None, *, manifest: str = "", origin: str = "") -> Clip:
    """Check the file's header and the segment's bounds. A relative path starts at the folder of `manifest`.

    `offset` and `duration` are seconds. A segment may overrun the file's end by 0.1 s.
    """
    try:
        clip = Clip(locate(audio, manifest), origin=origin)
        start, seconds = _seconds(offset, "offset") or 0.0, _seconds(duration, "duration")
        rate, total = _measured(clip.file)
    except BadAudio as error:
        raise BadAudio(error.cause, origin) from None
    first = round(start * rate)
    end = total if seconds is None else first + round(seconds * rate)
    if first >= total or end > total + _SLACK_SECONDS * rate:
        span = f"from {start:g} s" + ("" if seconds is None else f" to {start + seconds:g} s")
        raise clip._bad(f"lasts {total / rate:.3f} s, and the segment is {span}")
    if end == first:
        raise BadAudio(f"a duration of {seconds:g} s holds no samples", origin)
    return replace(clip, rate=rate, first=first, count=min(end, total) - first)


def _measured(file: str | bytes) -> tuple[int, int]:
    """Return the sample rate and length. They are memoized, since many segments may share one long file."""
    if isinstance(file, str) and os.path.isfile(file):
        status = os.stat(file)
        return _measure_version(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _measure(Clip(file))


@lru_cache(64)
def _measure_version(path: str, *version: int) -> tuple[int, int]:
    return _measure(Clip(path))


def _measure(clip: Clip) -> tuple[int, int]:
    with clip._opened() as (sound, stream):
        rate, total = sound.samplerate, sound.frames
        if total >= headers.ENDLESS:
            if sound.format not in ("MP3", "FLAC"):
                raise clip._bad("does not tell its length; it is cut short, or was written as a stream")
            total = sum(iter(lambda: len(sound.read(_BLOCK_SAMPLES // sound.channels, "float32")), 0))
        elif total > 0 and (problem := _wrong_length(sound, stream)):
            raise clip._bad(problem)
    if total <= 0:
        raise clip._bad("has no samples")
    return rate, total


@cache
def _sound_file() -> Any:
    """soundfile seeks after each read of a file that allows it, which fails at the end of a FLAC without a length."""
    return type("Sound", (need("soundfile").SoundFile,), {"seekable": lambda self: False})


def _wrong_length(sound: Any, stream: Any) -> str | None:
    """Describe the problem if libsndfile would silently decode only part of the recording."""
    if sizes := re.search(r"(?m)^data : (\d+) \(should be (\d+)\)", sound.extra_info):
        declared, present = map(int, sizes.groups())
        if (
            declared < _STREAMED_WAV_BYTES
            and (declared / present - 1) * sound.frames > _SLACK_SECONDS * sound.samplerate
        ):
            return f"is cut short: it has {present:,} of its {declared:,} bytes of samples"
    if sound.format == "MP3":
        sound.seek(max(0, sound.frames - _PREROLL_SAMPLES))
        sound.read(_PREROLL_SAMPLES)
        rest = stream.read()
        stream.seek(0)
        sync = stream.read(2)[1] & 0xFE
        frames = rest.count(bytes([0xFF, sync])) + rest.count(bytes([0xFF, sync | 1]))
        if frames > _SPARE_FRAMES + len(rest) // _TAG_BYTES_PER_SYNC:
            return (
                f"goes on after the {sound.frames / sound.samplerate:.2f} s that its header tells; convert it to FLAC"
            )
    return None


def locate(audio: Any, manifest: str = "") -> str | bytes:
    """The file that the value of an audio column stands for. Nothing is opened."""
    if isinstance(audio, Mapping) and audio.get("array") is not None:
        return _as_wav(audio["array"], audio.get("sampling_rate"))
    try:
        file = as_file(os.fspath(audio) if isinstance(audio, os.PathLike) else audio, "audio")
        return file if isinstance(file, bytes) else beside(manifest, file)
    except BadMedia as error:
        raise BadAudio(str(error)) from None


def _open(file: str | bytes) -> Any:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if "://" not in file:
        return open(file, "rb")
    with File(file).open() as stream:  # libsndfile's callbacks would swallow its errors
        return io.BytesIO(stream.read())


def _as_wav(array: Any, rate: Any) -> bytes:
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < 2**31 or rate != int(rate):
        raise BadAudio(f"an audio array needs a whole sampling_rate, not {brief(rate)}")
    try:
        samples = np.asarray(array)
    except ValueError:
        samples = np.array(None)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise BadAudio(f"an audio array should hold fractions, or a list of them per channel, not {brief(array)}")
    if samples.ndim == 2 and samples.size:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))  # channels come first or last, and are fewer
    return headers.wav_of(samples.ravel(), int(rate))


def _seconds(value: Any, name: str) -> float | None:
    """Parse a time. A CSV cell is a string, and pandas writes NaN for an empty one."""
    if value is None or value == "" or (isinstance(value, float) and np.isnan(value)):
        return None
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < 1e9:
            return float(value)
    raise BadAudio(f"{name} should be a number of seconds, not {brief(value)}")
