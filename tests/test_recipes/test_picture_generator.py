"""``generate --features``, with a tiny local model."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, command

import sw_lightning
from sw_lightning.files import read_photo
from sw_lightning.pictures import FeatureMaps

transformers = pytest.importorskip("transformers")


@pytest.fixture
def processor():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained("tiny")
    made = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1, 0.5, 0.7], image_std=0.3)
    made.save_pretrained("tiny")
    return made


def test_pictures_are_normalised_as_the_models_processor_would(processor):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    ours = FeatureMaps("tiny").normalising(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    theirs = processor(Image.fromarray(pixels), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_recipe_draws_pictures_and_its_run_needs_no_encoder(processor):
    command("generate", "--data", "digits", "--features", "tiny", "--steps", 40, "--samples", 50, "--out", "out")
    made = sw_lightning.load("out").sample(200)
    assert made.shape == (200, 1, 8, 8) and np.load("out/samples.npy").shape == (50, 1, 8, 8)
    assert made[..., 0].mean() < 0.5 * made[..., 3].mean()  # a digit's edge is dark
    command("apply", "out", "--count", 3, "--output", "drawn.npy")
    assert len(np.load("drawn.npy")) == 3


def test_the_tutorials_commands_run_on_a_small_file_with_the_tiny_model(processor):
    np.savez(
        "small", images=np.random.default_rng(0).integers(256, size=(300, 32, 32, 3), dtype="u1"), labels=[0] * 300
    )
    text = (ROOT / "docs/tutorials/cifar.md").read_text()
    text = text.replace("cifar10 --download", "small.npz --steps 5").replace("timm/resnet18.a1_in1k", "tiny")
    for line in re.findall(r"^sw-lightning (.*)", text, re.MULTILINE):
        command(*shlex.split(line))
    assert Path("pictures/images.png").exists()
    assert [read_photo(file).rgb.shape for file in Path("drawn").iterdir()] == [(32, 32, 3)] * 64


def test_a_missing_model_says_how_to_give_a_local_one(tmp_path):
    with pytest.raises(ValueError, match="save_pretrained"):
        FeatureMaps(str(tmp_path))
