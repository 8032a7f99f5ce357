"""Pairing rows by entropic transport plans (Cuturi, 2013) within large blocks."""

import math

import torch
from torch import Tensor

from sw_lightning._common.checks import (
    Array,
    as_points,
    as_tensor,
    check_clouds,
    check_count,
    check_positive,
    checked_labels,
)
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import Draws


@torch.no_grad()
def pair(
    x: Array,
    y: Array,
    *,
    x_labels: Array | None = None,
    y_labels: Array | None = None,
    blur: float = 0.02,
    block: int = 4096,
    draws: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """For each row of ``x`` (n, d), the index of a row of ``y`` (m, d), drawn from the entropic transport plan.

    The plan P has even marginals, and minimises ``sum P_ij (|x_i - y_j|^2 / 2 + eps log P_ij)``. So every row of ``y``
    is equally likely to be a partner, though in one draw some occur twice and others not at all. Flow matching trains
    on ``x`` and ``y[pair(x, y)]``.

    Args:
        x: Rows on any device, where all the work is done.
        y: Likewise.
        x_labels: Whole numbers, shape (n,). With labels, partners share their class.
        y_labels: Shape (m,), likewise.
        blur: eps, in typical deviations of the centred inner products. A smaller one gives a cost nearer the least.
        block: Larger clouds are divided at random into blocks of at most this many rows, which each have their own
            plan. Memory is about ``4 * block^2`` bytes.
        draws: Draw this many partners for each row, and return shape (n, draws).
        generator: None follows the global seed.

    Returns:
        Indices of shape (n,), on the rows' device.

    Raises:
        ValueError: If the clouds are empty, not finite or differ in d, or if ``y`` lacks one of ``x``'s classes.
    """
    check_clouds(x := as_tensor(x), y := as_tensor(y))
    x, y = as_points("x", x), as_points("y", y)
    check_positive("blur", blur)
    check_count("block", block)
    check_count("draws", 1 if draws is None else draws)
    random = Draws(generator, torch.float32, x.device)
    found = torch.empty(len(x), draws or 1, dtype=torch.int64, device=x.device)
    for ours, theirs in _classes(x, y, x_labels, y_labels):
        count = -(-len(ours) // block)
        size = min(len(theirs), block, -(-max(len(ours), len(theirs)) // count))
        shuffled = theirs[random.uniform(-(-count * size // len(theirs)), len(theirs)).argsort(1).flatten()]
        for rows, others in zip(
            ours[random.uniform(len(ours)).argsort()].tensor_split(count), shuffled.split(size), strict=False
        ):
            with full_precision(x.device):
                sums = _plan(x[rows], y[others], blur).cumsum_(1)
            levels = random.uniform(len(rows), found.shape[1]) * sums[:, -1:]
            found[rows] = others[torch.searchsorted(sums, levels).clamp_max(len(others) - 1)]
    return found[:, 0] if draws is None else found


def _classes(x: Tensor, y: Tensor, x_labels: Array | None, y_labels: Array | None) -> list[tuple[Tensor, Tensor]]:
    """For each class of x, its rows in both clouds."""
    if x_labels is None and y_labels is None:
        return [(torch.arange(len(x), device=x.device), torch.arange(len(y), device=y.device))]
    ours, theirs = checked_labels("x", x_labels, x), checked_labels("y", y_labels, y)
    if len(lacking := ours[~torch.isin(ours, theirs)]):
        raise ValueError(f"y has no row of the class {lacking[0].item()}; give it some, or leave that class out of x")
    return [((ours == one).nonzero()[:, 0], (theirs == one).nonzero()[:, 0]) for one in ours.unique()]


def _plan(x: Tensor, y: Tensor, blur: float, rounds: int = 6) -> Tensor:
    """Each row is in proportion to the plan's. Squaring a plan halves its eps, so only the first needs exponentials."""
    x, y = (cloud - cloud.mean(0) for cloud in (x, y))
    x, y = ((cloud / cloud.abs().amax().clamp_min(1e-30)).float() for cloud in (x, y))
    # A robust deviation, since one far row must not blur all the others' partners.
    typical = [cloud[:256] - cloud[:256].median(0).values for cloud in (x, y)]
    products = (typical[0] @ typical[1].T).abs()
    deviation = (1.48 * products.median()).maximum(1e-3 * products.mean()).clamp_min(1e-20)
    halvings = max(0, math.ceil(math.log2(0.6 / blur)))
    plan = (x / (deviation * blur * 2**halvings)) @ y.T
    plan -= plan.amax(1, keepdim=True)
    # The floor keeps out numbers so small that the processor slows down.
    plan.sub_(plan.amax(0)).clamp_(min=-50).exp_()
    for level in range(halvings + 1):
        of_y = torch.ones_like(y[:, 0])
        for _ in range(rounds * (2 if level == halvings else 1)):
            of_x = 1 / (plan @ of_y)
            of_y = len(x) / len(y) / (of_x @ plan)
        plan.mul_(of_y)
        if level < halvings:
            plan.mul_(of_x[:, None]).clamp_(min=1e-12).square_()
    return plan
