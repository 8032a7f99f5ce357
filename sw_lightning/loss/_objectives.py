"""What a loss measures on each slice, and the target that it measures against."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, as_tensor, check_clouds
from sw_lightning._common.numerics import is_readable, unit
from sw_lightning._common.random import Draws
from sw_lightning.loss._laws import (
    Law,
    UniformSphere,
    cell_means,
    check_law,
    is_law,
    profile_of,
    sample_law,
    shift_and_stretch,
    weighted_costs,
)
from sw_lightning.slicers import Clouds, QMCSlicer, Slicer, UniformSlicer, make_slicer
from sw_lightning.transport import (
    Matching,
    circle_costs,
    cumulative_weights,
    line_costs,
    ranked,
    unbalanced_costs,
    uniform_circle_costs,
)

# Rows that were normalised in half precision are off by nearly this much.
_LENGTH_TOLERANCE = 0.01


@dataclass(frozen=True)
class Objective:
    """The default is plain SW between two clouds.

    Attributes:
        spherical: Project on great circles. A slice is then a pair of orthonormal vectors, shape (2, d).
        rho: The price of changing mass, or None for balanced transport.
        law: The target, if it is known in closed form. The second cloud is then only a placeholder.
        per_pair: Each pair of a batch has slices of its own, which are held as (L, pairs, ...).
    """

    spherical: bool = False
    rho: float | None = None
    law: Law | None = None
    per_pair: bool = False

    @classmethod
    def checked(cls, spherical: bool, rho: float | None) -> Self:
        if rho is not None and (isinstance(rho, bool) or not isinstance(rho, int | float) or not rho > 0):
            raise ValueError(f"rho must be a number above 0, got {rho!r}; a larger one is closer to the balanced loss")
        if rho is not None and spherical:
            raise ValueError("the spherical loss has no unbalanced form; give spherical= or rho=, not both")
        return cls(spherical, None if rho == math.inf else rho)

    @property
    def is_plain(self) -> bool:
        return not (self.spherical or self.per_pair) and self.rho is None and self.law is None

    def against(self, law: Law, dim: int, p: float, slicer: Slicer) -> "Objective | None":
        """This objective with ``law`` in closed form, or None if the distribution must be sampled."""
        is_known = isinstance(law, UniformSphere) if self.spherical else profile_of(law, dim) is not None
        if is_known and p == 2 and self.rho is None and _is_blind(slicer):
            return replace(self, law=law)
        return None

    def check_rows(self, name: str, rows: Tensor, weights: Array | None) -> None:
        """A device is not waited for. There a row of another length counts by its direction."""
        if not self.spherical:
            return
        if rows.shape[-1] < 2:
            raise ValueError(f"{name} has 1 feature, and a sphere needs at least 2; use sliced_wasserstein")
        if is_readable(rows):
            lengths = rows.detach().float().norm(dim=-1)
            wrong = (lengths - 1).abs() > _LENGTH_TOLERANCE
            if weights is not None:
                lengths, wrong = torch.broadcast_tensors(lengths, wrong & (as_tensor(weights) > 0))
            if wrong.any():
                raise ValueError(
                    f"{name} has a row of length {lengths[wrong][0]:.4g}, and the sphere needs length 1; "
                    f"use torch.nn.functional.normalize({name}, dim=-1)"
                )

    def _by_pair(self, slices: Tensor) -> Tensor:
        return slices.transpose(0, 1) if self.per_pair else slices

    def project(self, slices: Tensor, rows: Tensor) -> Tensor:
        """From rows (..., n, d) to their places on each slice, shape (..., L, n)."""
        slices = self._by_pair(slices)
        if not self.spherical:
            return slices @ rows.mT
        across, up = (axis @ rows.mT for axis in slices.unbind(-2))
        # A row at a circle's pole has no angle.
        across = torch.where((across == 0) & (up == 0), 1.0, across)
        return torch.atan2(up, across) / (2 * math.pi) + 0.5

    def costs(self, a: Tensor, b: Tensor, slices: Tensor, matching: Matching) -> Tensor:
        """Each slice's cost, with no root, from the two clouds' places."""
        if self.spherical:
            if self.law is None:
                return circle_costs(a, b, matching)
            return uniform_circle_costs(a, matching.a_weights)
        if self.law is not None:
            return _law_costs(a, self.law, self._by_pair(slices), matching)
        if self.rho is None:
            return line_costs(a, b, matching)
        return unbalanced_costs(a, b, matching, self.rho)


PLAIN = Objective()


class GreatCircles(Slicer):
    """The spherical loss's slicer. Angles do not shrink with the dimension, so there is no factor to make up for."""

    def __init__(self, slicer: str | Slicer = "sw") -> None:
        super().__init__()
        self.lines = make_slicer(slicer)
        if type(self.lines) not in (UniformSlicer, QMCSlicer):
            raise ValueError(
                f"the slicer {slicer!r} chooses lines, and the sphere is sliced by circles; use 'sw' or 'qmc'"
            )

    def circles(self, clouds: Clouds, count: int) -> Tensor:
        """Each is uniform, and is given by two orthonormal vectors."""
        if type(self.lines) is UniformSlicer:
            first, second = clouds.random.normal(2, count, clouds.dim)
        else:
            # Two even sequences would be correlated, so only the first vector comes from one.
            first, second = self.lines.directions(clouds, count), clouds.random.normal(count, clouds.dim)
        first = unit(first)
        for _ in range(2):  # once more, for a draw that was nearly parallel
            second = unit(second - (second * first).sum(1, keepdim=True) * first)
        return torch.stack([first, second], 1)

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float:
        return 1.0


def _is_blind(slicer: Slicer) -> bool:
    """Any other slicer may look at the target's rows."""
    kind = type(slicer)
    return (
        kind.directions is Slicer.directions and kind.slice_weights is Slicer.slice_weights and not slicer.has_features
    )


def _law_costs(a: Tensor, law: Law, directions: Tensor, matching: Matching) -> Tensor:
    profile = profile_of(law, directions.shape[-1])
    (shift, stretch) = shift_and_stretch(law, directions)
    assert profile is not None
    if matching.a_weights is not None:
        ascending, order = ranked(a - shift)
        return weighted_costs(ascending, cumulative_weights(matching.a_weights, order), stretch, profile)
    means, rest = cell_means(profile, a.shape[-1], a.dtype, a.device)
    cells = torch.addcmul(shift, stretch, means).expand_as(a)
    return line_costs(a, cells, matching) + rest * stretch[..., 0].square()


def settled_target(
    x: Array,
    y: Array | Law,
    y_weights: Array | None,
    objective: Objective,
    p: float,
    slicer: Slicer,
    generator: torch.Generator | None,
    is_sharded: bool = False,
) -> tuple[Array, Objective]:
    """The second cloud and the objective. A distribution gives a placeholder if it has a closed form, and else a
    sample.
    """
    if not is_law(y):
        return y, objective  # type: ignore[return-value]
    check_clouds(x := as_tensor(x), x, allow_empty=is_sharded, batches=True)
    check_law(y, x.shape[-1])
    if y_weights is not None:
        raise ValueError("y is a distribution, which has no points to weight; leave y_weights out")
    if (closed := objective.against(y, x.shape[-1], p, slicer)) is not None:
        return x.new_zeros(1, x.shape[-1]), closed
    seed = Draws(generator, torch.float32, torch.device("cpu")).seed()
    if not is_sharded:
        return sample_law(y, x.shape[:-1].numel(), x, seed).view_as(x), objective
    # Every rank draws the whole sample, so that it is the same for any number of ranks.
    count = sum(size for (size,) in group.gather_integers([len(x)], x.device))
    return sample_law(y, count, x, seed)[group.own_share(count)], objective


def stand_in(law: Law, x: Tensor) -> Tensor:
    """Rows of the distribution, in the shape of ``x``, for the callbacks that read a loss's clouds."""
    with torch.no_grad():
        return sample_law(law, x.shape[:-1].numel(), x, seed=group.rank()).view_as(x)
