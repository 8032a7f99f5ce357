"""Pretrained encoders, on tiny models with random weights in local folders."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import command, recipe

from sw_lightning.pictures import encode_pictures, pretrained_encoder


def pictures(folder, level):
    Path(folder).mkdir()
    for index, pixels in enumerate(np.random.default_rng(level).integers(level, level + 60, (12, 20, 24, 3), np.uint8)):
        Image.fromarray(pixels).save(f"{folder}/{index}.png")
    return sorted(Path(folder).iterdir())


def test_a_vision_model_gives_its_own_features_and_they_are_cached(monkeypatch):
    library = pytest.importorskip("transformers")
    model = library.Dinov2Model(
        library.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    ).eval()
    model.save_pretrained("tiny")
    library.BitImageProcessor(
        crop_size={"height": 28, "width": 28}, image_mean=[0.5] * 3, image_std=[0.25] * 3
    ).save_pretrained("tiny")
    encoder, images = pretrained_encoder("tiny"), torch.rand(3, 3, 28, 28)
    rows = encode_pictures(images, encoder)
    torch.testing.assert_close(rows, model((images - 0.5) / 0.25).pooler_output)
    monkeypatch.setattr(encoder, "encode", None)
    assert torch.equal(encode_pictures(images.flip(0), encoder), rows.flip(0))
    pictures("dark", 0), pictures("light", 150)
    assert recipe("compare", "dark", "light", "--encoder", "tiny")["p_value"] < 0.01
    assert recipe("encode", "--data", "dark", "--encoder", "tiny", out="codes")["dim"] == 8
    assert (
        recipe("distance", "dark", "light", "--encoder", "tiny", "--permutations", 19, out="far")["p_values"][0][1]
        == 0.05
    )
    Path("tiny/model.safetensors").unlink()
    torch.save(model.state_dict(), "tiny/pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors"):
        pretrained_encoder("tiny")


def test_an_autoencoder_turns_a_translation_back_into_pictures():
    library = pytest.importorskip("diffusers")
    library.AutoencoderKL(block_out_channels=[4], norm_num_groups=2, latent_channels=1).save_pretrained("tiny")
    pictures("dark", 0), pictures("light", 150)
    recipe(
        "translate",
        "--source",
        "dark",
        "--target",
        "light",
        "--encoder",
        "tiny",
        "--image-size",
        8,
        "--steps",
        2,
        "--batch-size",
        8,
    )
    command("apply", "out", "--input", "dark", "--output", "made")
    assert Image.open("made/3.png").size == (8, 8) and Path("out/images.png").exists()


def test_a_missing_extra_or_model_is_one_line(monkeypatch):
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="^cannot load the encoder empty .*$|pretrained"):
        pretrained_encoder("empty")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"pip install '.\[pretrained\]'"):
        pretrained_encoder("facebook/dinov2-small")


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "ViTMAEModel"])
def test_one_picture_gets_one_row_with_no_pooler_and_with_masking(kind):
    import transformers
    from safetensors.torch import load_file, save_file

    from sw_lightning.pictures import pretrained_encoder

    model, pictures = getattr(transformers, kind), torch.rand(3, 3, 16, 16)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model(model.config_class(image_size=16, patch_size=4, **sizes)).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    torch.testing.assert_close(*(pretrained_encoder("model").encode(pictures) for _ in range(2)), atol=1e-4, rtol=1e-4)
    weights = {key: value for key, value in load_file("model/model.safetensors").items() if "cls_token" not in key}
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="weights are missing.*cls_token"):
        pretrained_encoder("model")
