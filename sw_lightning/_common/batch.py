"""Rows of a source and a target, by name."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.random import derived_generator, sample_rows

_MOST_SHARE = 0.01
_LEAST_ROWS = 20
_GAP = 3.0


def far_values(rows: Tensor) -> Tensor:
    """Which values of ``rows`` (n, d) are far, as booleans of that shape.

    In each column they are at most one in a hundred, or two. They lie over three times as far from the median as any
    other value does. A column in which nine values in ten are the same has none.
    """
    if len(rows) < _LEAST_ROWS:
        return torch.zeros_like(rows, dtype=torch.bool)
    distances = (rows - rows.median(0).values).abs()
    largest = distances.topk(max(2, round(_MOST_SHARE * len(rows))) + 1, dim=0).values
    limits = torch.where(largest[:-1] > _GAP * largest[1:], largest[1:], torch.inf).amin(0)
    return (distances > limits) & ((distances > 0).sum(0) > len(rows) / 10)


_LEAST_VALIDATION_ROWS = 2
_USEFUL_VALIDATION_ROWS = 50
_MOST_LEFT_OUT = 0.1
_SCATTER = 0x2545F4914F6CDD1D


class Batch(NamedTuple):
    """Rows to move, and unpaired rows that they should come to look like.

    Attributes:
        source: Shape (n, d). A generator's is its noise, and is empty until the generator has drawn that.
        target: Shape (m, d).
        source_weights: Shape (n,), or None for equal weights.
        target_weights: Shape (m,), likewise.
        source_context: The covariates, shape (n, k): numbers, or classes' indices. None if there are none.
        target_context: Shape (m, k), likewise.
    """

    source: Tensor
    target: Tensor
    source_weights: Tensor | None = None
    target_weights: Tensor | None = None
    source_context: Tensor | None = None
    target_context: Tensor | None = None

    def each(
        self, of_source: Callable[[Tensor], Tensor], of_target: Callable[[Tensor], Tensor] | None = None
    ) -> "Batch":
        """Apply one function to all that the source has, and another, or the same, to all that the target has."""
        functions = (of_source, of_target or of_source)
        return Batch._make(None if one is None else functions[place % 2](one) for place, one in enumerate(self))

    def sample(self, most: int, name: str = "rows") -> "Batch":
        """At most this many rows of each cloud. ``name`` chooses which."""
        return self.each(lambda rows: sample_rows(rows, most, derived_generator(name)))

    def without_weightless(self) -> "Batch":
        """The same, less the rows of weight zero."""

        def counted(weights: Tensor | None) -> Callable[[Tensor], Tensor]:
            return lambda rows: rows if weights is None else rows[weights > 0]

        return self.each(counted(self.source_weights), counted(self.target_weights))

    def without_far_values(self) -> "Batch":
        """The same, less the rows that hold one of the ``far_values``."""

        def sound(cloud: Tensor) -> Callable[[Tensor], Tensor]:
            far = far_values(cloud).any(1) if cloud.ndim == 2 else torch.zeros(1)
            # In a wide table with heavy tails, too many rows would go.
            return lambda rows: rows[~far] if 0 < far.sum() <= _MOST_LEFT_OUT * len(far) + 2 else rows

        return self.each(sound(self.source), sound(self.target))

    def unweighted(self) -> "Batch":
        """Clouds of equal weights, in which each row occurs about as often as its weight says."""

        def repeated(weights: Tensor | None) -> Callable[[Tensor], Tensor]:
            if weights is None:
                return lambda rows: rows
            sums = weights.detach().cpu().double().cumsum(0)
            index = torch.searchsorted(sums / sums[-1], (torch.arange(2 * len(sums)) + 0.5) / (2 * len(sums)))
            return lambda rows: rows[index.clamp_max(len(sums) - 1).to(rows.device)]

        drawn = self.each(repeated(self.source_weights), repeated(self.target_weights))
        return drawn._replace(source_weights=None, target_weights=None)

    def typical_target(self) -> Tensor:
        """Target rows that are kept with a chance in proportion to their weight, so that none occurs twice."""
        if self.target_weights is None:
            return self.target
        return self.target[thinning(self.target_weights)]

    def shares(self) -> tuple[Tensor, Tensor]:
        """Each cloud's weights, summing to 1."""
        source, target = (
            cloud.new_ones(len(cloud)) if weights is None else weights
            for cloud, weights in zip(self[:2], self[2:4], strict=True)
        )
        return source / source.sum(), target / target.sum()

    def effective_rows(self) -> float:
        """The number of equally weighted rows that the smaller cloud is worth (Kish, 1965)."""
        return min(1 / own.square().sum().item() for own in self.shares()) + 1e-3

    def reweighted(self, of_source: Tensor, of_target: Tensor) -> "Batch":
        """The same, with the weights multiplied by these factors, of shapes (n,) and (m,)."""
        source, target = (
            factor.float() if weights is None else weights.float() * factor
            for factor, weights in zip((of_source, of_target), self[2:4], strict=True)
        )
        return self._replace(source_weights=source, target_weights=target)

    def means(self) -> tuple[Tensor, Tensor]:
        """Each cloud's weighted mean, in float64."""
        source, target = self.shares()
        return (
            source.double() @ self.source.double() / source.double().sum(),
            target.double() @ self.target.double() / target.double().sum(),
        )

    def split(self, share: float = 0.2, most: int = 2000) -> "tuple[Batch, Batch | None]":
        """Training rows, and this share of validation rows, up to ``most``. None if a cloud has under four rows.

        The choice does not depend on the rows' order, and copies of a row stay together.
        """
        if any(0 < len(cloud) < 2 * _LEAST_VALIDATION_ROWS for cloud in self[:2]):
            return self, None
        ours, theirs = (_set_aside(cloud, share, most) for cloud in self[:2])
        return self.each(lambda part: part[~ours], lambda part: part[~theirs]), self.each(
            lambda part: part[ours], lambda part: part[theirs]
        )

    def like(self, example: Tensor) -> "Batch":
        """The same on that tensor's device, with the clouds in its dtype."""
        moved = self.each(lambda part: part.to(example.device))
        return moved._replace(source=moved.source.to(example.dtype), target=moved.target.to(example.dtype))

    @staticmethod
    def joined(*batches: "Batch") -> "Batch":
        """The rows of all ``batches``, in order."""
        return Batch._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))


def row_hashes(rows: Tensor) -> Tensor:
    """A whole number for each row, from its float32 values alone. It is the same on every device and rank."""
    bits = rows.detach().flatten(1).float().contiguous().view(torch.int32)
    odd = torch.arange(1, 2 * bits.shape[1], 2, device=rows.device)
    # Whole numbers wrap around, which scatters the products.
    mixed = torch.cat([(part * (odd * odd * _SCATTER + odd * 0x9E3779B1)).sum(1) for part in bits.split(4096)])
    return (mixed ^ (mixed >> 29)) * _SCATTER


def _set_aside(cloud: Tensor, share: float, most: int) -> Tensor:
    """A small cloud gives up to a quarter of its rows, as a handful would choose weights by chance."""
    if not (rows := len(cloud)):
        return torch.zeros(0, dtype=torch.bool)
    count = max(min(round(share * rows), most), min(_USEFUL_VALIDATION_ROWS, rows // 4), _LEAST_VALIDATION_ROWS)
    keys = row_hashes(cloud).cpu()
    _, kinds, copies = keys.unique(return_inverse=True, return_counts=True)
    # A row that is common is a feature of the distribution, and must be in both parts.
    is_common = copies[kinds] > max(1, count // 8)
    scattered = torch.randint(-(2**63), 2**63 - 1, (rows,), generator=derived_generator("validation"))
    keys = scattered.where(is_common, keys)
    return keys <= keys.kthvalue(min(count, rows - 2)).values


def thinning(weights: Tensor) -> Tensor:
    """A fixed random mask that keeps each row with a chance in proportion to its weight, and the heaviest for sure."""
    ordered = weights.detach().cpu().float().sort().values
    full = ordered[torch.searchsorted(ordered.cumsum(0), 0.95 * ordered.sum()).clamp_max(len(ordered) - 1)]
    return (torch.rand(len(weights), generator=derived_generator("thinning")) * full <= weights.cpu()).to(
        weights.device
    )
