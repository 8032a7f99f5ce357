"""Operations that change a cloud's shape in its leading components, with no network."""

import torch
from torch import Tensor

from sw_lightning.maps._linear import Subspace
from sw_lightning.maps._operation import Operation


def interpolated(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The functions with those knots, each (lines, K), at ``values`` (lines, n). Swap the knots for the inverse."""
    inner = starts[:, 1:-1]
    if torch.compiler.is_compiling():  # ONNX has no search
        piece = (values[..., None] >= inner[:, None]).sum(2)
    else:
        piece = torch.searchsorted(inner.contiguous(), values.contiguous(), right=True)
    left = starts.gather(1, piece)
    low = ends.gather(1, piece)
    width = starts.gather(1, piece + 1) - left
    rise = ends.gather(1, piece + 1) - low
    return low + rise * ((values - left) / torch.where(width > 0, width, 1.0))


def stepped(lines: Tensor, directions: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Coordinates (k, n), after one rising function along each of some orthonormal ``directions``."""
    along = directions @ lines
    return lines + directions.T @ (interpolated(along, starts, ends) - along)


class _InSubspace(Operation):
    def __init__(self, subspace: Subspace | None = None, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.subspace = subspace or Subspace()


class SlicedSteps(_InSubspace):
    """Steps that each apply rising functions along a few orthonormal directions, so each can be undone exactly."""

    name = "sliced steps"
    holds = "directions knots"

    def forward(self, rows: Tensor) -> Tensor:
        lines = first = self.subspace(rows).T
        for directions, (starts, ends) in zip(self.directions, self.knots, strict=True):
            lines = stepped(lines, directions, starts, ends)
        return self.subspace.moved(rows, (lines - first).T)

    def inverse(self, rows: Tensor) -> Tensor:
        lines = first = self.subspace(rows).T
        for directions, (starts, ends) in zip(self.directions.flip(0), self.knots.flip(0), strict=True):
            lines = stepped(lines, directions, ends, starts)
        return self.subspace.moved(rows, (lines - first).T)


class Radial(_InSubspace):
    """Rescales each row's leading components, and its rest, so that each length r becomes ``a r^b``.

    For the two parts, ``laws`` (3, 2) holds the usual log length, the change of log length there, and its slope.
    """

    name = "spread"
    holds = "scales units laws"

    def forward(self, rows: Tensor) -> Tensor:
        scores = self.subspace(rows)
        inside = scores @ self.subspace.lift
        rest = rows - self.subspace.centre - inside
        squares = torch.stack([(scores / self.scales).square().sum(1), (rest / self.units).square().sum(1)], dim=1)
        change = (self.laws[1] + self.laws[2] * (squares.clamp_min(1e-30).log() / 2 - self.laws[0])).exp() - 1
        return rows + change[:, :1] * inside + change[:, 1:] * rest


class Mixture(_InSubspace):
    """From standard normal noise to a mixture of Gaussians in the leading components, and one Gaussian for the rest.

    The noise's first column chooses the Gaussian. Its other columns go to the widest directions first.
    """

    name = "Gaussian mixture"
    holds = "means bounds factors rest rest_scales"

    def forward(self, rows: Tensor) -> Tensor:
        part = (rows[:, :1] > self.bounds).sum(1)
        noise = rows[:, 1:] if rows.shape[1] > 1 else rows
        used = len(self.factors)
        parts, count = self.means.shape
        each = (noise[:, :used] @ self.factors).view(-1, parts, count) + self.means
        scores = each.gather(1, part[:, None, None].expand(-1, 1, count))[:, 0]
        made = self.subspace.moved(self.subspace.centre, scores)
        if len(self.rest) == 0:
            return made
        return made + self.rest_scales[part, None] * (noise[:, used : used + len(self.rest)] @ self.rest)
