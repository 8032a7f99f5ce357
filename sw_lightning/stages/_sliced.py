"""Exact monotone steps along chosen directions (compare Pitié et al., 2005, and Dai and Seljak, 2021)."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning._common.progress import tracked
from sw_lightning.maps import SlicedSteps, stepped
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._quantiles import even_levels, knots, quantiles
from sw_lightning.transport import Matching, slice_costs


def sliced_steps(
    problem: Problem, most_steps: int = 120, least_gain: float = 0.02, most_rows: int = 20_000, tolerance: float = 0.15
) -> SlicedSteps | None:
    """Steps in the target's leading components.

    A step finds up to 16 orthonormal directions along which the clouds differ most. Along each it fits the rising
    function between their quantiles, and moves rows a quarter of the way. Longer steps would move them further in all,
    for the same result. Past the outer quantiles it only shifts them.

    Args:
        problem: Its validation rows choose the number of steps, or none at all.
        most_steps: The most that they may choose.
        least_gain: The fraction by which the steps must lower those rows' ``Discrepancy`` to be kept.
        most_rows: Of each cloud, to fit to.
        tolerance: Later steps win by this fraction, since they mend finer things than the validation rows can show.
    """
    check_count("most_steps", most_steps)
    training, validation, discrepancy = problem
    subspace = discrepancy.subspace
    rows = training.sample(most_rows)
    x, y = (subspace(cloud).T.contiguous() for cloud in rows.unweighted()[:2])
    # More rows for each dimension can fix more knots.
    count = round(2 * (min(len(rows.source), len(rows.target)) / len(x) ** 0.8) ** 0.4)
    steps = _steps_between(x, y, even_levels(max(3, min(48, count))))
    if validation is None:
        taken = list(islice(steps, most_steps))
    else:
        taken = []
        lines = first = subspace(validation.source).T
        scores = {0: (best := discrepancy(validation, ties=False))}
        while len(taken) < most_steps and scores[0] > discrepancy.INDISTINCT:
            more = min(max(8, round(1.5 * len(taken))), most_steps) - len(taken)
            for directions, step in tracked("sliced steps", islice(steps, more), more):
                taken.append((directions, step))
                lines = stepped(lines, directions, step[0], step[1])
            moved = validation._replace(source=subspace.moved(validation.source, (lines - first).T))
            scores[len(taken)] = discrepancy(moved, ties=False)
            best = min(scores.values())
            is_futile = len(scores) > 3 and best > (1 - least_gain / 2) * scores[0]
            if is_futile or min(list(scores.values())[-3:]) > (1 + tolerance) * best:
                break
        chosen = max(count for count, own in scores.items() if own <= min(scores[0], (1 + tolerance) * best))
        taken = taken[: chosen if best < (1 - least_gain) * scores[0] else 0]
    if not taken:
        return None
    directions, all_knots = map(torch.stack, zip(*taken, strict=True))
    return SlicedSteps(deepcopy(subspace), directions=directions, knots=all_knots)


def _steps_between(x: Tensor, y: Tensor, levels: Tensor, share_of_way: float = 0.25) -> Iterator[tuple[Tensor, Tensor]]:
    """Both clouds have shape (components, rows)."""
    while True:
        # A far row would otherwise choose the directions by itself.
        ours, theirs = (one.T[torch.randperm(one.shape[1])[:2048]].clamp(-30, 30) for one in (x, y))
        directions = _most_different(ours, theirs)
        starts = quantiles(directions @ x, levels)
        step = knots(starts, starts.lerp(quantiles(directions @ y, levels), share_of_way))
        yield directions, step
        x = stepped(x, directions, step[0], step[1])


def _most_different(x: Tensor, y: Tensor, count: int = 16, ascents: int = 8, turn: float = 0.3) -> Tensor:
    directions = orthonormalise(torch.randn(min(count, x.shape[1]), x.shape[1]))
    for _ in range(ascents):
        with torch.inference_mode(False), torch.enable_grad():
            leaf = directions.clone(memory_format=torch.contiguous_format).requires_grad_()
            (slope,) = torch.autograd.grad(slice_costs(x, y, leaf, Matching(2)).sum(), leaf)
        across = slope - (slope * directions).sum(1, keepdim=True) * directions
        directions = orthonormalise(directions + turn * unit(across))
    return directions.contiguous()
