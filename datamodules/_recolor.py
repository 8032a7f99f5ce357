"""Carry the moves of a few thousand colours over to every pixel, without posterising."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from sw_lightning._checks import check_positive
from sw_lightning._random import derived_generator

_NODES = 33
_PIXELS_PER_CHUNK = 2**19


def check_recoloring(strength: float, smoothing: float) -> None:
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must be from 0 to 1, got {strength!r}")
    check_positive("smoothing", smoothing)


def recolor(
    rgb: np.ndarray, colours: Tensor, moves: Tensor, weights: Tensor | None, strength: float, smoothing: float
) -> np.ndarray:
    """Add a move to each pixel, which so keeps its offset from its cluster.

    Neighbouring clusters move differently, and a sky would show their borders. So the move is a smooth field over the
    colour cube. It is read at a dithered colour, or stretching a gradient would turn its 8-bit steps into bands.
    """
    check_recoloring(strength, smoothing)
    field = strength * _move_field(colours, moves, weights, smoothing)
    pixels, generator = torch.from_numpy(rgb).view(-1, 3), derived_generator("dither")
    result = torch.empty_like(pixels)
    for chunk, out in zip(pixels.split(_PIXELS_PER_CHUNK), result.split(_PIXELS_PER_CHUNK), strict=True):
        dithered = chunk + 0.99 * (torch.rand(chunk.shape, generator=generator) - 0.5)
        places = (dithered.flip(1) / 127.5 - 1)[None, None, None]
        moved = dithered + grid_sample(field, places, padding_mode="border", align_corners=True).view(3, -1).T
        out.copy_(moved.round_().clamp_(0, 255))
    return result.view(rgb.shape).numpy()


def _move_field(colours: Tensor, moves: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
    """A Gaussian-weighted mean of the moves at each node of a grid, shape (1, 3, red, green, blue)."""
    masses = torch.ones(len(colours), 1) if weights is None else weights.float().clamp_min(1e-12)[:, None]
    # Pooling the colours in each cell bounds the work for a picture that was not quantised.
    cells = (colours * (_NODES - 1) / 255).round().unique(dim=0, return_inverse=True)[1]
    weighted = torch.cat([masses, masses * colours, masses * moves], dim=1)
    pooled = torch.zeros(int(cells.max()) + 1, 7).index_add_(0, cells, weighted)
    colours, moves = (pooled[:, 1:] / pooled[:, :1]).split(3, dim=1)
    nodes = torch.cartesian_prod(*[torch.linspace(0, 255, _NODES)] * 3)
    field = [
        (pooled[:, 0].log() - torch.cdist(part, colours).square() / (2 * smoothing**2)).softmax(1) @ moves
        for part in nodes.split(_NODES**2)
    ]
    return torch.cat(field).T.reshape(1, 3, _NODES, _NODES, _NODES)
