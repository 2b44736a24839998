"""The manual's table of model families is current, and the tests' list says how each family runs."""

import runpy
from pathlib import Path

import pytest
import soundfile

import families
import jobs
import media_models


def test_the_table_is_what_the_tests_lists_give():
    writer = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "write_families.py"))
    assert writer["page"]() == writer["PAGE"].read_text(), "run python docs/write_families.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [name for name, path in families.OTHERS.items() if path.input in ("images", "audio")]
)
def test_a_model_with_images_or_audio_takes_the_listed_path(setup, tmp_path, family):
    path = families.OTHERS[family]
    if path.input == "images" and family.startswith(("qwen", "mistral")):
        pytest.importorskip("torchvision", reason="its processor needs torchvision")
    media_models.picture(0).save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", media_models.sound(0, 0.5), 16_000)
    records = {
        "images": {"image": "a.png", "prompt": "What?", "completion": "Noise"},
        "audio": {"audio": "a.wav", "text": "la"},
    }
    settings = {"model__name": media_models.folder_of(family, tmp_path), "train__length": 1}
    config = setup([records[path.input]] * 2, data__seq_len="auto", data__packing="auto", **settings)
    jobs.fit(config)
    assert ("Kernels: no padding" in jobs.said(config)) == path.batches.startswith("packed")
    assert ("reshard" in jobs.said(config)) == path.axes.startswith("FSDP")
