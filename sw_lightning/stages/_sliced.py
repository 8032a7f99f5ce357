"""Exact monotone steps along chosen directions (compare Pitié et al., 2005, and Dai and Seljak, 2021)."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning._common.progress import tracked
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._columns import even_levels, interpolated, knots, quantiles
from sw_lightning.stages._spread import discrepancy_after_spread
from sw_lightning.stages._stage import Stage
from sw_lightning.stages._subspace import Subspace
from sw_lightning.transport import Matching, slice_costs

_DIRECTIONS = 16
_ASCENTS = 8
_TURN = 0.3
_ASCENT_ROWS = 2048
_LEAST_KNOTS = 3
_MOST_KNOTS = 48
_MOST_ROWS = 20_000
_SHARE_OF_WAY = 0.25
_FIRST_CHECK = 8
_GROWTH = 1.5
_PATIENCE = 3
_TOLERANCE = 0.15
_NO_DIFFERENCE = 1.1
# Ascent sees rows no further than this from the centre, in units of the coordinates' spread.
_REACH = 30.0


class SlicedStage(Stage):
    """Steps in the target's leading components, each of which can be undone exactly.

    A step finds up to 16 orthonormal directions along which the clouds differ most. Along each it fits the rising
    function between their quantiles, and moves rows a quarter of the way. Longer steps would move them further in all,
    for the same result. Past the outer quantiles it only shifts them.

    Args:
        most_steps: Validation rows choose a number up to this, or none at all.
        least_gain: The fraction by which the steps must lower those rows' ``Discrepancy`` to be kept.
    """

    name = "sliced steps"
    directions: Tensor
    knots: Tensor

    def __init__(self, most_steps: int = 120, least_gain: float = 0.02) -> None:
        super().__init__()
        check_count("most_steps", most_steps)
        self._most_steps = most_steps
        self._least_gain = least_gain
        self.subspace = Subspace()
        self.register_buffer("directions", torch.empty(0))
        self.register_buffer("knots", torch.empty(0))

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        steps = self._steps(training)
        if validation is None:
            return self._keep(list(islice(steps, self._most_steps)))
        measure = discrepancy_after_spread(training)
        first = self.subspace(validation.source)
        scores = {0: measure(validation)}
        taken = list[Any]()
        lines = first.T
        if scores[0] < _NO_DIFFERENCE:
            return self._keep([])
        count = _FIRST_CHECK
        while len(taken) < self._most_steps:
            more = min(count, self._most_steps) - len(taken)
            for step in tracked(self.name, islice(steps, more), more):
                taken.append(step)
                lines = _stepped(lines, step[0], step[1][0], step[1][1])
            scores[len(taken)] = measure(
                validation._replace(source=self.subspace.moved(validation.source, lines.T - first))
            )
            count = round(count * _GROWTH)
            best = min(scores.values())
            is_futile = len(scores) > _PATIENCE and best > (1 - self._least_gain / 2) * scores[0]
            if is_futile or min(list(scores.values())[-_PATIENCE:]) > (1 + _TOLERANCE) * best:
                break
        # Later steps win a near tie, since they mend finer things than the validation rows can show.
        chosen = max(count for count, own in scores.items() if own <= min(scores[0], (1 + _TOLERANCE) * best))
        return self._keep(taken[: chosen if best < (1 - self._least_gain) * scores[0] else 0])

    def refit(self, rows: Batch) -> None:
        count = len(self.directions)
        self._keep(list(tracked(self.name, islice(self._steps(rows), count), count)))

    def _keep(self, steps: list[tuple[Tensor, Tensor]]) -> bool:
        self.directions, self.knots = map(torch.stack, zip(*steps, strict=True)) if steps else torch.empty(2, 0)
        return bool(steps)

    def _steps(self, rows: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        source, target = rows.sample(_MOST_ROWS).unweighted()[:2]
        self.subspace.fit(target)
        x, y = (self.subspace(cloud).T.contiguous() for cloud in (source, target))
        # More rows for each dimension can fix more knots.
        count = round(2 * (min(len(rows.source), len(rows.target), _MOST_ROWS) / len(x) ** 0.8) ** 0.4)
        return _steps_between(x, y, even_levels(max(_LEAST_KNOTS, min(_MOST_KNOTS, count))))

    def forward(self, rows: Tensor) -> Tensor:
        lines = first = self.subspace(rows).T
        for directions, (starts, ends) in zip(self.directions, self.knots, strict=True):
            lines = _stepped(lines, directions, starts, ends)
        return self.subspace.moved(rows, (lines - first).T)

    def inverse(self, rows: Tensor) -> Tensor:
        lines = first = self.subspace(rows).T
        for directions, (starts, ends) in zip(self.directions.flip(0), self.knots.flip(0), strict=True):
            lines = _stepped(lines, directions, ends, starts)
        return self.subspace.moved(rows, (lines - first).T)


def _stepped(lines: Tensor, directions: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    along = directions @ lines
    return lines + directions.T @ (interpolated(along, starts, ends) - along)


def _steps_between(x: Tensor, y: Tensor, levels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Both clouds have shape (components, rows)."""
    while True:
        directions = _most_different(
            *(one.T[torch.randperm(one.shape[1])[:_ASCENT_ROWS]].clamp(-_REACH, _REACH) for one in (x, y))
        )
        starts = quantiles(directions @ x, levels)
        step = knots(starts, starts.lerp(quantiles(directions @ y, levels), _SHARE_OF_WAY))
        yield directions, step
        x = _stepped(x, directions, step[0], step[1])


def _most_different(x: Tensor, y: Tensor) -> Tensor:
    directions = orthonormalise(torch.randn(min(_DIRECTIONS, x.shape[1]), x.shape[1]))
    for _ in range(_ASCENTS):
        with torch.inference_mode(False), torch.enable_grad():
            leaf = directions.clone(memory_format=torch.contiguous_format).requires_grad_()
            (slope,) = torch.autograd.grad(slice_costs(x, y, leaf, Matching(2)).sum(), leaf)
        across = slope - (slope * directions).sum(1, keepdim=True) * directions
        directions = orthonormalise(directions + _TURN * unit(across))
    return directions.contiguous()
