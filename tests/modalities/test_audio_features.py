"""Features against Kaldi's and transformers', and their stacking, masks and BEST-RQ labels."""

import numpy as np
import pytest
from transformers import audio_utils

from samestep.config.schema.audio import Audio, SpecAugment
from samestep.modalities.audio import bestrq, features
from samestep.modalities.audio.augment import spec_augment
from samestep.modalities.audio.clips import read_clip
from samestep.modalities.audio.front_end import FrontEnd


def sound(samples, seed=0):
    """A chirp in noise, with an offset."""
    time = np.arange(samples) / samples
    noise = np.random.default_rng(seed).normal(0, 0.02, samples)
    return (0.3 * np.sin(2000 * time**2) + noise + 0.1).astype(np.float32)


def kaldi(kind, samples, rate, bins, **more):
    knf = pytest.importorskip("kaldi_native_fbank")
    options = getattr(knf, f"{kind}Options")()
    options.frame_opts.dither, options.frame_opts.samp_freq, options.mel_opts.num_bins = 0, rate, bins
    for key, value in more.items():
        setattr(options, key, value)
    computer = getattr(knf, f"Online{kind}")(options)
    computer.accept_waveform(rate, (samples * 32768).tolist())
    computer.input_finished()
    return np.array([computer.get_frame(at) for at in range(computer.num_frames_ready)])


@pytest.mark.parametrize(("rate", "bins", "length"), [(16000, 80, 9001), (8000, 23, 170_000), (22050, 40, 5000)])
def test_fbank_and_mfcc_are_kaldis(rate, bins, length):
    samples = sound(length)
    # Kaldi computes in fp32, and the values reach 25 and 100.
    np.testing.assert_allclose(features.fbank(samples, rate, bins), kaldi("Fbank", samples, rate, bins), atol=2e-3)
    theirs = kaldi("Mfcc", samples, rate, bins, use_energy=False, num_ceps=13)
    np.testing.assert_allclose(features.mfcc(samples, rate, bins, 13), theirs, atol=5e-3)


@pytest.mark.parametrize(("rate", "bins"), [(16000, 80), (8000, 40)])
def test_log_mel_is_whispers(rate, bins):
    samples, window = np.append(sound(9001), np.zeros(2000, np.float32)), rate // 40
    filters = audio_utils.mel_filter_bank(window // 2 + 1, bins, 0, rate / 2, rate, "slaney", "slaney")
    taper = audio_utils.window_function(window, "hann")
    theirs = audio_utils.spectrogram(
        samples, taper, window, rate // 100, power=2.0, mel_filters=filters, log_mel="log10"
    )
    theirs = np.maximum(theirs.T[:-1], theirs.max() - 8)
    np.testing.assert_allclose(features.log_mel(samples, rate, bins) / np.log(10), theirs, atol=1e-5)


def test_stacking_repeats_the_last_frame_as_needed():
    assert features.stacked(np.arange(13)[:, None], 7, 6).tolist() == [[*range(7)], [*range(6, 13)], [12] * 7]
    assert features.stacked(np.arange(6).reshape(3, 2), 2, 2).tolist() == [[0, 1, 2, 3], [4, 5, 4, 5]]


def test_the_count_of_frames_is_known_without_decoding():
    pytest.importorskip("soundfile")
    draw = np.random.default_rng(0)
    for _ in range(60):
        stack, rate = int(draw.integers(1, 9)), int(draw.choice([8000, 16000, 44100]))
        settings = Audio(
            features=draw.choice(["fbank", "log_mel", "mfcc"]), sample_rate=int(draw.choice([8000, 16000, 22050])),
            bins=20, stack=stack, stride=int(draw.integers(1, stack + 1)),
        )  # fmt: skip
        samples, speed, front_end = int(2 ** draw.uniform(0, 14)), draw.choice([0.9, 1, 1.1]), FrontEnd(settings)
        frames, _ = front_end.frames(read_clip({"array": sound(samples), "sampling_rate": rate}), speed)
        assert frames.shape == (front_end.count(samples, rate, speed), front_end.width)
        assert np.isfinite(frames).all() and len(frames)


def test_masks_are_whole_bands_and_stretches_that_the_seed_decides():
    ones, settings, hidden = np.ones((200, 80)), SpecAugment(), []
    for seed in range(2**63, 2**63 + 50):
        masked = spec_augment(ones, settings, seed)
        times, bands = masked.any(axis=1), masked.any(axis=0)
        assert np.array_equal(masked, np.outer(times, bands))
        assert np.array_equal(masked, spec_augment(ones, settings, seed))
        hidden.append(((~times).sum(), (~bands).sum()))
    assert ones.all() and len(set(hidden)) > 30
    assert (np.max(hidden, axis=0) <= (20, 32)).all() and (np.max(hidden, axis=0) > (10, 16)).all()


def test_a_label_is_the_nearest_code():
    frames = np.random.default_rng(0).normal(size=(300, 560)).astype(np.float32)
    projection, codebook = bestrq.quantizer(560)
    assert (projection.shape, codebook.shape) == ((560, 16), (8192, 16))
    np.testing.assert_allclose(np.linalg.norm(codebook, axis=1), 1)
    nearest = [np.linalg.norm(codebook - each / np.linalg.norm(each), axis=1).argmin() for each in frames @ projection]
    assert bestrq.labels(frames).tolist() == nearest and len(set(nearest)) > 280
