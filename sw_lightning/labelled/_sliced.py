"""The sliced distances between labelled sets, and their projections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input
from torch.utils.checkpoint import checkpoint

from sw_lightning._common.checks import check_count, choose
from sw_lightning._common.numerics import full_precision, unit
from sw_lightning._common.random import Draws
from sw_lightning.labelled._discriminants import discriminants
from sw_lightning.labelled._label_terms import GaussianBusemann, LabelTerm, LineBusemann, Moments
from sw_lightning.labelled._sets import LabelledSet
from sw_lightning.slicers import Clouds, QMCSlicer, describe_slicer
from sw_lightning.transport import Matching, line_costs

_PUBLISHED_STACKS = {
    (32, 32): [(5, 2), (5, 2), (3, 2), (2, 1)],
    (28, 28): [(5, 1)] * 4 + [(3, 1)] * 5 + [(2, 1)],
}


def convolutional_directions(draws: Draws, count: int, row_shape: tuple[int, ...]) -> Tensor:
    """Stacks of convolutions with unit Gaussian kernels, as vectors of shape (count, d).

    A stack has no bias or non-linearity, so it is one linear form. Running it backwards from its single output gives
    that form once, and all images are then projected by one matrix product.
    """
    channels_last = len(row_shape) == 3 and row_shape[2] <= 4 < row_shape[0]
    channels, height, width = (row_shape[2], *row_shape[:2]) if channels_last else (1, *row_shape)[-3:]
    layers = []
    size = (height, width)
    for kernel, stride in _PUBLISHED_STACKS.get(size) or _halving_stack(min(size)):
        layers.append((size, (kernel, kernel), stride))
        size = ((size[0] - kernel) // stride + 1, (size[1] - kernel) // stride + 1)
    if size != (1, 1) or not layers:
        layers.append((size, size, 1))
    form = torch.ones(1, count, 1, 1, dtype=draws.dtype, device=draws.device)
    for depth, (size, shape, stride) in reversed(list(enumerate(layers))):
        inputs = 1 if depth else channels
        kernels = draws.sphere(count, inputs * shape[0] * shape[1]).view(count, inputs, *shape)
        form = conv2d_input((1, count * inputs, *size), kernels, form, stride, groups=count)
    form = form.reshape(count, channels, height, width)
    return (form.permute(0, 2, 3, 1) if channels_last else form).flatten(1)


def _halving_stack(side: int) -> list[tuple[int, int]]:
    stack = []
    while side > 6:
        stack.append((5, 2))
        side = (side - 5) // 2 + 1
    return stack


SLICERS = ("sw", "qmc", "classes")
SLICED_METHODS = ("swb1dg", "swbg", "sotdd")
# Slices are drawn in blocks of a fixed size, so that a seed gives the same ones whatever the sets.
_BLOCK = 500
_CHUNK_VALUES = 2**25
_MOST_REDUCED_DIM = 64


@dataclass
class Slicing:
    """The settings of a sliced data-set distance. ``axes`` are the target's discriminants, once they are known."""

    num_slices: int = 1000
    projection: str = "linear"
    reduced_dim: int = 10
    moment_rates: Sequence[float] = (1, 2, 3, 4, 5)
    slicer: str = "sw"
    axes: Tensor | None = None

    def __post_init__(self) -> None:
        check_count("num_slices", self.num_slices)
        check_count("reduced_dim", self.reduced_dim)
        self.projection = choose("projection", self.projection, ("linear", "conv"))
        self.slicer = str(
            self.slicer if isinstance(self.slicer, str) else (describe_slicer(self.slicer) or [self.slicer])[0]
        )
        if (name := self.slicer.strip().lower()) not in SLICERS:
            raise ValueError(
                f"the slicer {self.slicer!r} has no meaning for labelled sets; choose one of: {', '.join(SLICERS)}. "
                "A distance such as swbg is chosen by its method"
            )
        self.slicer = name
        if self.slicer != "sw" and self.projection == "conv":
            raise ValueError(f"projection='conv' draws its own directions; leave out slicer={self.slicer!r}")
        if self.reduced_dim > _MOST_REDUCED_DIM:
            raise ValueError(
                f"reduced_dim={self.reduced_dim} is past the limit of {_MOST_REDUCED_DIM}; its cost is cubic"
            )
        if len(self.moment_rates) == 0 or not all(0 <= rate < math.inf for rate in self.moment_rates):
            raise ValueError(f"moment_rates must be one or more numbers of at least 0, got {self.moment_rates!r}")

    def for_target(self, target: LabelledSet) -> "Slicing":
        return replace(self, axes=discriminants(target)) if self.slicer == "classes" and self.axes is None else self

    def costs(self, method: str, sets: Sequence[LabelledSet], generator: torch.Generator | None) -> Tensor:
        """W_2^2 on each slice, shape (pairs, L), with pairs in the order of ``itertools.combinations``."""
        points = sets[0].points
        draws = Draws(generator, points.dtype, points.device)
        rows = sum(len(one.points) for one in sets)
        recompute = rows * self.num_slices > _CHUNK_VALUES and any(one.points.requires_grad for one in sets)

        def costs_of(directions: Tensor, *parameters: Tensor) -> Tensor:
            with full_precision(points.device):
                placed = [
                    term.place(index, (directions @ one.points.T).index_select(1, one.order), parameters)
                    for index, one in enumerate(sets)
                ]
                return torch.stack([line_costs(a, b, Matching(2)) for a, b in combinations(placed, 2)])

        costs = []
        with full_precision(points.device):
            term, aimed = self._term(method, sets), self.for_target(sets[-1])
            for start in range(0, self.num_slices, _BLOCK):
                count = min(_BLOCK, self.num_slices - start)
                block = [aimed._directions(draws, count, sets[0]), *term.draw(draws, count)]
                for chunk in zip(*(part.split(max(8, _CHUNK_VALUES // rows)) for part in block), strict=True):
                    costs.append(checkpoint(costs_of, *chunk, use_reentrant=False) if recompute else costs_of(*chunk))
        return torch.cat(costs, dim=1)

    def _term(self, method: str, sets: Sequence[LabelledSet]) -> LabelTerm:
        if method == "sotdd":
            return Moments(sets, self.moment_rates, 5.0 if self.projection == "conv" else None)
        if method == "swbg":
            return GaussianBusemann(sets, self.reduced_dim)
        return LineBusemann(sets)

    def _directions(self, draws: Draws, count: int, like: LabelledSet) -> Tensor:
        if self.axes is not None:
            return unit(draws.sphere(count, len(self.axes)) @ self.axes.to(like.points))
        if self.slicer == "qmc":
            return QMCSlicer().directions(Clouds(like.points, like.points, Matching(2), draws.generator), count)
        if self.projection == "linear":
            return draws.sphere(count, like.points.shape[1])
        return convolutional_directions(draws, count, like.row_shape)

    def check_shapes(self, sets: Sequence[LabelledSet]) -> None:
        shapes = sorted({one.row_shape for one in sets})
        if self.projection == "conv" and (len(shapes) > 1 or len(shapes[0]) not in (2, 3)):
            raise ValueError(
                f"projection='conv' needs images of one shape, (H, W), (C, H, W) or (H, W, C), got rows of {shapes}; "
                "reshape them, or use projection='linear'"
            )
