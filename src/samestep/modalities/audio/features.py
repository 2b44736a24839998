"""Audio features of shape (frames, bins), from 25 ms windows 10 ms apart. fp64 keeps them equal across machines."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BLOCK_FRAMES = 2048
_PRE_EMPHASIS, _LOWEST_HERTZ, _LIFTER = 0.97, 20.0, 22
_MIN_DEVIATION = 0.5  # a bin that hardly varies, as above a telephone's band, stays near 0


def frame_count(samples: Any, rate: int, centered: bool) -> Any:
    """`samples` may be an array. A clip that is shorter than a window is padded to one."""
    window, hop = _sizes(rate)
    samples = np.maximum(samples, window)
    return samples // hop if centered else 1 + (samples - window) // hop


def fbank(samples: np.ndarray, rate: int, bins: int) -> np.ndarray:
    """Kaldi's log filterbank energies, with its defaults but no dither."""
    window, _ = _sizes(rate)
    size, taper, energies = 1 << (window - 1).bit_length(), np.hanning(window) ** 0.85, []
    for block in _windows(samples, rate, centered=False):
        block = (block - block.mean(axis=1, keepdims=True)) * 32768
        block -= _PRE_EMPHASIS * np.concatenate([block[:, :1], block[:, :-1]], axis=1)
        energies.append(_power(block * taper, size) @ _kaldi_filters(rate, size, bins))
    return np.log(np.maximum(np.concatenate(energies), np.finfo(np.float32).eps))


def mfcc(samples: np.ndarray, rate: int, bins: int, coefficients: int) -> np.ndarray:
    """Kaldi's, with the first coefficient in place of the energy."""
    orders = np.arange(coefficients)
    cosines = np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, orders)) * np.sqrt((1 + (orders > 0)) / bins)
    return fbank(samples, rate, bins) @ cosines * (1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER))


def log_mel(samples: np.ndarray, rate: int, bins: int) -> np.ndarray:
    """The natural logarithm of a mel spectrogram, with Whisper's window and filters, and its range of 80 dB."""
    window, _ = _sizes(rate)
    taper, filters = np.hanning(window + 1)[:-1], _slaney_filters(rate, window, bins)
    energies = np.concatenate([_power(block * taper, window) @ filters for block in _windows(samples, rate, True)])
    return np.log(np.maximum(energies, max(1e-10, 1e-8 * energies.max())))


def normalized(features: np.ndarray) -> np.ndarray:
    """Give each bin zero mean and unit variance over the clip."""
    return (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), _MIN_DEVIATION)


def stacked(features: np.ndarray, stack: int, stride: int) -> np.ndarray:
    """Row i concatenates `stack` frames from i * stride on. The last frame is repeated as needed."""
    positions = np.arange(0, len(features), stride)[:, None] + np.arange(stack)
    return features[np.minimum(positions, len(features) - 1)].reshape(len(positions), -1)


def _sizes(rate: int) -> tuple[int, int]:
    return rate * 25 // 1000, rate // 100


def _windows(samples: np.ndarray, rate: int, centered: bool) -> Iterator[np.ndarray]:
    window, hop = _sizes(rate)
    count = frame_count(len(samples), rate, centered)
    samples = np.pad(samples, (0, max(0, window - len(samples))))
    windows = sliding_window_view(np.pad(samples, window // 2, "reflect") if centered else samples, window)[::hop]
    for first in range(0, count, _BLOCK_FRAMES):
        yield windows[first : min(count, first + _BLOCK_FRAMES)].astype(np.float64)


def _power(windows: np.ndarray, size: int) -> np.ndarray:
    spectrum = np.fft.rfft(windows, size)
    return spectrum.real**2 + spectrum.imag**2


def _triangles(positions: np.ndarray, corners: np.ndarray) -> np.ndarray:
    rising = (positions[:, None] - corners[:-2]) / np.diff(corners)[:-1]
    falling = (corners[2:] - positions[:, None]) / np.diff(corners)[1:]
    return np.maximum(0, np.minimum(rising, falling))


@cache
def _kaldi_filters(rate: int, size: int, bins: int) -> np.ndarray:
    """Filters that are triangular on the mel scale."""
    ends, positions = (np.log1p(np.divide(hertz, 700)) for hertz in ([_LOWEST_HERTZ, rate / 2], _hertz(rate, size)))
    return _triangles(positions, np.linspace(ends[0], ends[1], bins + 2))


@cache
def _slaney_filters(rate: int, size: int, bins: int) -> np.ndarray:
    """Equal-area filters, triangular in hertz. The scale is linear up to 1 kHz, which is 15, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / step, bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    return _triangles(_hertz(rate, size), corners) * 2 / (corners[2:] - corners[:-2])


def _hertz(rate: int, size: int) -> np.ndarray:
    return np.fft.rfftfreq(size, 1 / rate)
