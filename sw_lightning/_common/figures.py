"""Pictures of clouds, spectra and images. Figures are made without pyplot, so no display or global state is used."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure, FigureBase

_MOST_POINTS = 1500
_SMALLEST_TILE = 64
_LARGEST_TILE = 128


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # half a second, which a run without pictures should not pay

    return Figure(figsize=(width, height), layout="constrained")


def literal(text: object) -> str:
    """Keep matplotlib from reading a user's name as a formula."""
    return str(text).replace("$", r"\$")


def spectrum_figure(eigenvalues: Tensor, k: float) -> "Figure":
    figure = new_figure(5, 3.2)
    axes = figure.subplots()
    shares = (eigenvalues / eigenvalues.sum()).cpu()
    shares = shares[shares > 1e-9]
    axes.loglog(range(1, len(shares) + 1), shares, ".-")
    axes.axvline(k, color="tab:red", label=f"k = {k:.3g}")
    axes.set(xlabel="principal component", ylabel="share of the variance")
    axes.legend()
    return figure


def principal_plane(*clouds: Tensor) -> Tensor:
    """A (d, 2) map onto the clouds' two leading principal axes. Planar data keeps its own axes."""
    points = torch.cat([thinned(cloud, 300) for cloud in clouds])
    if points.shape[1] <= 2:
        return torch.eye(points.shape[1], 2)
    return torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[:2].T


def thinned(cloud: Tensor, most: int = _MOST_POINTS) -> Tensor:
    return cloud.detach()[:: -(-len(cloud) // most)].flatten(1).float().cpu()


def clouds_figure(clouds: Mapping[str, Tensor], plane: Tensor) -> "Figure":
    figure = new_figure(3.2 * len(clouds), 3.3)
    draw_clouds(figure, {name: thinned(cloud) @ plane for name, cloud in clouds.items()})
    return figure


def draw_clouds(figure: "FigureBase", flat: Mapping[str, Tensor]) -> None:
    """One panel for each planar cloud, with the last cloud in grey behind the others."""
    backdrop = list(flat.values())[-1]
    panels = figure.subplots(1, len(flat), sharex=True, sharey=True, squeeze=False)[0]
    for index, (axes, (name, points)) in enumerate(zip(panels, flat.items(), strict=True)):
        axes.scatter(*backdrop.T, s=5, color="0.8", linewidths=0)
        axes.scatter(*points.T, s=5, color=f"C{index}", linewidths=0)
        axes.set_title(name)


def looks_like_images(row_shape: Sequence[int]) -> bool:
    return len(row_shape) == 2 or (len(row_shape) == 3 and not {1, 3}.isdisjoint(row_shape[::2]))


def image_grid(images: Tensor, columns: int, value_range: tuple[float, float] = (0.0, 1.0)) -> Tensor:
    """Tile (N, H, W), (N, C, H, W) or (N, H, W, C) images into one uint8 picture of shape (H', W', 3)."""
    from torchvision.utils import make_grid

    images = images.detach().float().cpu()
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[1] not in (1, 3):
        images = images.permute(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(f"images must have shape (N, H, W) or (N, 1 or 3, H, W), got {tuple(images.shape)}")
    if (shrink := max(images.shape[2:]) // _LARGEST_TILE) > 1:
        images = torch.nn.functional.avg_pool2d(images, shrink, ceil_mode=True)
    elif (grow := _SMALLEST_TILE // max(images.shape[2:])) > 1:
        images = torch.nn.functional.interpolate(images, scale_factor=grow)
    low, high = value_range
    grid = make_grid(((images - low) / (high - low)).clamp(0, 1), nrow=columns, padding=1, pad_value=1.0)
    return (grid * 255).round().byte().permute(1, 2, 0)


def labelled_grid(rows: Sequence[tuple[str, Tensor]], value_range: tuple[float, float] = (0.0, 1.0)) -> Tensor:
    """``image_grid`` of equally long rows of images, each with its name to its right."""
    from PIL import Image, ImageDraw

    grid = image_grid(torch.cat([images for _, images in rows]), len(rows[0][1]), value_range)
    height, width = grid.shape[:2]
    sheet = Image.new("RGB", (width + 16 + 8 * max(len(name) for name, _ in rows), height), "white")
    sheet.paste(Image.fromarray(grid.numpy()))
    for place, (name, _) in enumerate(rows):
        ImageDraw.Draw(sheet).text(
            (width + 8, (place + 0.5) * height / len(rows)), name, "black", anchor="lm", font_size=14
        )
    return torch.from_numpy(np.array(sheet))
