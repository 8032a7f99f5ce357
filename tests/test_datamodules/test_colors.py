import numpy as np
import torch
from PIL import Image

from sw_lightning.datamodules import ColorCloudDataModule


def test_few_colours_are_weighted_by_their_visible_pixels():
    pixels = np.array([[[200, 0, 0, 255]] * 3 + [[0, 0, 90, 255], [9, 9, 9, 0]]], np.uint8)
    Image.fromarray(pixels).save("a.png")
    data = ColorCloudDataModule("a.png", "a.png")
    assert data.source.tolist() == [[0, 0, 90], [200, 0, 0]] and data.source_weights.tolist() == [0.25, 0.75]
    result = data.recolor(torch.tensor([[10.0, 20, 30], [100, 100, 0]]), strength=0.5)
    assert result.rgb[0, 2:4].tolist() == [[150, 50, 0], [5, 10, 60]] and np.array_equal(result.alpha, pixels[..., 3])


def test_recolouring_keeps_offsets_and_leaves_no_bands():
    sky = np.stack([np.tile(np.linspace(100, 160, 600).round().astype(np.uint8), (300, 1))] * 3, axis=2)
    Image.fromarray(sky).save("sky.png")
    data = ColorCloudDataModule("sky.png", "sky.png", colors=10)
    assert len(data.source) == 10 and np.array_equal(data.recolor(data.source + 20).rgb, sky + 20)
    stretched = data.recolor(130 + 4 * (data.source - 130) + 3 * torch.randn(10, 3)).rgb[..., 0]
    assert np.ptp(stretched) > 130 and len(np.unique(stretched)) == np.ptp(stretched) + 1
    assert np.array_equal(data.recolor(data.source + 50, strength=0).rgb, sky)
