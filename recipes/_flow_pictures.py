"""A flow's curve and animation."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from sw_lightning._common.figures import image_grid, looks_like_images, new_figure, principal_plane, thinned
from sw_lightning._runs._run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Frames = Sequence[tuple[int, Tensor]]
_SIDE = 400
_CAPTION = 18
_COLUMNS = 10
_MOST_IMAGES = 100
_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#404040",
    "#bcbd22",
    "#17becf",
)


def curve_figure(curve: Sequence[Mapping[str, float]]) -> "Figure":
    figure = new_figure(5, 3.4)
    axes = figure.subplots()
    for name in list(curve[0])[1:]:
        axes.plot([point["step"] for point in curve], [point[name] for point in curve], ".-", label=name.upper())
    axes.set_xscale("symlog", linthresh=1)
    axes.set(xlabel="step", ylabel="distance to the target", xlim=(0, None))
    if any(value > 0 for value in list(curve[0].values())[1:]):
        axes.set_yscale("log")
    axes.legend()
    return figure


def save_animation(
    run: Run, frames: Frames, target: Tensor, row_shape: Sequence[int], classes: Tensor | None = None
) -> None:
    """Write ``flow.gif``, and ``flow.png`` with its first, middle and last frames. ``classes`` colours the rows."""
    if looks_like_images(row_shape):
        pictures = _image_frames(frames, target, row_shape, classes)
    else:
        pictures = _scatter_frames(frames, target, classes)
    captioned = []
    for (step, _), picture in zip(frames, pictures, strict=True):
        captioned.append(Image.new("RGB", (picture.width, picture.height + _CAPTION), "white"))
        captioned[-1].paste(picture, (0, _CAPTION))
        ImageDraw.Draw(captioned[-1]).text((4, 3), f"step {step}", fill="black")
    durations = [150] * (len(captioned) - 1) + [1500]
    run.save_image("flow.gif", captioned[0], save_all=True, append_images=captioned[1:], duration=durations, loop=0)
    run.save_image("flow.png", side_by_side([captioned[0], captioned[len(captioned) // 2], captioned[-1]]))


def side_by_side(pictures: Sequence[Image.Image], gap: int = 8) -> Image.Image:
    size = (sum(picture.width + gap for picture in pictures) - gap, max(picture.height for picture in pictures))
    sheet = Image.new("RGB", size, "white")
    left = 0
    for picture in pictures:
        sheet.paste(picture, (left, 0))
        left += picture.width + gap
    return sheet


def _image_frames(frames: Frames, target: Tensor, shape: Sequence[int], classes: Tensor | None) -> list[Image.Image]:
    rows = torch.arange(len(frames[0][1]))
    groups = [rows] if classes is None else [rows[classes == code] for code in classes.unique()[:_MOST_IMAGES]]
    # Equal shares, so that ten classes take a line each, whatever their sizes.
    shown = torch.cat([_spread(group, _MOST_IMAGES // len(groups)) for group in groups])
    low = target.min().item()
    high = target.max().item()
    value_range = (low, high if high > low else low + 1)
    grids = (image_grid(frame[shown].view(-1, *shape), _COLUMNS, value_range) for _, frame in frames)
    return [Image.fromarray(grid.numpy()) for grid in grids]


def _spread(rows: Tensor, most: int) -> Tensor:
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), most)).round().long()]


def _scatter_frames(frames: Frames, target: Tensor, classes: Tensor | None) -> list[Image.Image]:
    plane = principal_plane(frames[0][1], target)
    goal = thinned(target) @ plane
    paths = [rows @ plane for _, rows in frames]
    low, high = torch.cat([goal, paths[0]]).aminmax(dim=0)
    centre = (low + high) / 2
    scale = 0.94 * _SIDE / ((high - low).max().item() or 1.0)
    numbers = [0] * len(paths[0]) if classes is None else classes.tolist()
    colours = [_COLOURS[number % len(_COLOURS)] for number in numbers]
    pictures = []
    for points in paths:
        pictures.append(Image.new("RGB", (_SIDE, _SIDE), "white"))
        canvas = ImageDraw.Draw(pictures[-1])
        for cloud, fills, radius in ((goal, ["#c8c8c8"] * len(goal), 3), (points, colours, 2)):
            places = ((cloud - centre) * scale).clamp(-_SIDE, _SIDE).tolist()
            for (x, y), fill in zip(places, fills, strict=True):
                canvas.circle((_SIDE / 2 + x, _SIDE / 2 - y), radius, fill)
    return pictures
