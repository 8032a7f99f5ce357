"""Carry the moves of a few thousand colours over to every pixel of any picture, without posterising."""

from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from sw_lightning._common.checks import check_positive, check_strength
from sw_lightning._common.random import derived_generator
from sw_lightning.files import Photo

_NODES = 33
_PIXELS_PER_CHUNK = 2**16 + 1  # odd, so that the dither does not repeat down a column
# Rec. 709, which sRGB shares.
_LUMA = (0.2126, 0.7152, 0.0722)


class Look:
    """A smooth field of moves over the colour cube. A pixel is moved as the colours near its own were.

    Args:
        moves: The move in levels at each node of an even grid from 0 to 255, shape (red, green, blue, 3).
        strength: The share of the move that is made unless another is asked for, from 0 to 1.
        keep_luminance: Whether each pixel keeps its luma, unless that is overridden.
    """

    def __init__(self, moves: Tensor, strength: float = 1.0, keep_luminance: bool = False) -> None:
        check_strength(strength)
        self.moves = moves
        self.strength = strength
        self.keep_luminance = keep_luminance

    @classmethod
    def fit(cls, colours: Tensor, flowed: Tensor, weights: Tensor | None = None, smoothing: float = 12.0) -> Self:
        """From colours (n, 3) on the 0 to 255 scale, where they flowed to, and their weights (n,).

        Neighbouring clusters move differently, and a sky would show their borders. So the moves are averaged over
        ``smoothing`` levels.
        """
        check_positive("smoothing", smoothing)
        if flowed.shape != colours.shape:
            raise ValueError(f"the particles have shape {tuple(flowed.shape)}; give the flowed {tuple(colours.shape)}")
        colours = colours.detach().cpu().float()
        weights = None if weights is None else weights.detach().cpu()
        return cls(_move_field(colours, flowed.detach().cpu().float() - colours, weights, smoothing))

    def _field(self, strength: float | None, keep_luminance: bool | None) -> Tensor:
        check_strength(strength := self.strength if strength is None else strength)
        moves = strength * self.moves
        if not (self.keep_luminance if keep_luminance is None else keep_luminance):
            return moves
        moves = moves - (moves @ torch.tensor(_LUMA))[..., None]
        # A move is shortened where it would leave the cube, since clipping a channel would change the luma after all.
        room = torch.where(moves > 0, 255 - _nodes().view_as(moves), _nodes().view_as(moves))
        return moves * (room / moves.abs().clamp_min(1e-6)).where(moves != 0, 1.0).amin(-1, keepdim=True).clamp_max(1)

    def __call__(self, photo: Photo, strength: float | None = None, keep_luminance: bool | None = None) -> Photo:
        """The recoloured picture, with its opacity unchanged."""
        if photo.rgb.dtype != np.uint8:
            raise ValueError(f"a Photo holds uint8 pixels, got {photo.rgb.dtype}; scale them to 0 to 255 and convert")
        field = self._field(strength, keep_luminance).permute(3, 2, 1, 0)[None]
        pixels = torch.from_numpy(np.ascontiguousarray(photo.rgb)).view(-1, 3)
        # Without dither, stretching a gradient would turn its 8-bit steps into bands.
        dither = 0.99 * (torch.rand(_PIXELS_PER_CHUNK, 3, generator=derived_generator("dither")) - 0.5)
        result = torch.empty_like(pixels)
        for chunk, out in zip(pixels.split(_PIXELS_PER_CHUNK), result.split(_PIXELS_PER_CHUNK), strict=True):
            dithered = dither[: len(chunk)] + chunk
            places = (dithered / 127.5 - 1)[None, None, None]
            moved = dithered + grid_sample(field, places, padding_mode="border", align_corners=True).view(3, -1).T
            out.copy_(moved.round_().clamp_(0, 255))
        return Photo(result.view(photo.rgb.shape).numpy(), photo.alpha)

    def cube(self, strength: float | None = None, keep_luminance: bool | None = None) -> str:
        """The text of a ``.cube`` lookup table with 33 nodes a side."""
        table = (_nodes().view_as(self.moves) + self._field(strength, keep_luminance)).clamp(0, 255) / 255
        rows = table.permute(2, 1, 0, 3).reshape(-1, 3).tolist()  # red changes fastest
        return "\n".join([f"LUT_3D_SIZE {_NODES}", *(f"{r:.6f} {g:.6f} {b:.6f}" for r, g, b in rows)]) + "\n"


def _nodes() -> Tensor:
    return torch.cartesian_prod(*[torch.linspace(0, 255, _NODES)] * 3)


def _move_field(colours: Tensor, moves: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
    """A Gaussian-weighted mean of the moves at each node of a grid, shape (red, green, blue, 3)."""
    masses = torch.ones(len(colours), 1) if weights is None else weights.float().clamp_min(1e-12)[:, None]
    # Pooling the colours in each cell bounds the work for a picture that was not quantised.
    cells = (colours * (_NODES - 1) / 255).round().unique(dim=0, return_inverse=True)[1]
    weighted = torch.cat([masses, masses * colours, masses * moves], dim=1)
    pooled = torch.zeros(int(cells.max()) + 1, 7).index_add_(0, cells, weighted)
    colours, moves = (pooled[:, 1:] / pooled[:, :1]).split(3, dim=1)
    field = [
        (pooled[:, 0].log() - torch.cdist(part, colours).square() / (2 * smoothing**2)).softmax(1) @ moves
        for part in _nodes().split(_NODES**2)
    ]
    return torch.cat(field).view(_NODES, _NODES, _NODES, 3)
