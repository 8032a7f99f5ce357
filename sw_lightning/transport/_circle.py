"""Transport on a circle of length 1, which is transport on the line once the best place to cut it is known."""

import torch
from torch import Tensor

from sw_lightning._common.numerics import widest_float
from sw_lightning.transport._line import ranked, sorted_rows
from sw_lightning.transport._portable import DUST, Matching, cumulative_weights, gap_costs


def circle_costs(a: Tensor, b: Tensor, matching: Matching) -> Tensor:
    """W_p^p (no root) along the circle, between the rows of ``a`` (..., L, n) and ``b`` (..., L, m), all in [0, 1].

    It is the least, over the turn t, of the integral over u of ``|Q_a(u) - Q_b(u + t)|^p``, where a quantile function
    goes on as ``Q(u + 1) = Q(u) + 1``. That is convex in t, so t is found by bisection (Delon et al., 2010).
    """
    if matching.is_one_to_one(a, b):
        a = sorted_rows(a)
        b = sorted_rows(b)
        turns = torch.cat([b - 1, b, b + 1], -1)
        starts = _best_start(a.detach(), turns.detach(), matching.p)
        return gap_costs(a - turns.gather(-1, starts + torch.arange(a.shape[-1], device=a.device)), matching.p).mean(-1)
    (a, a_levels) = _with_levels(a, matching.a_weights)
    (b, b_levels) = _with_levels(b, matching.b_weights)
    turn = _best_turn(a.detach(), a_levels, b.detach(), b_levels, matching.p)
    levels = torch.cat([a_levels, (b_levels - turn) % 1], -1).sort().values
    masses = levels.diff(prepend=torch.zeros_like(turn))
    middles = (levels - masses / 2).detach()
    gaps = _quantiles(a, a_levels, middles) - _quantiles(b, b_levels, middles + turn.detach())
    return (masses.to(a.dtype) * gap_costs(gaps * (masses > DUST), matching.p)).sum(-1)


def uniform_circle_costs(a: Tensor, weights: Tensor | None) -> Tensor:
    """W_2^2 from the rows of ``a`` (..., L, n) to the circle's uniform distribution, in closed form (Bonet et al.,
    2023).
    """
    a, levels = _with_levels(a, weights)
    masses = levels.diff(prepend=torch.zeros_like(levels[..., :1]))
    gaps = a - (levels - masses / 2).to(a.dtype)
    masses = masses.to(a.dtype)
    return (masses * ((gaps - (masses * gaps).sum(-1, keepdim=True)).square() + masses.square() / 12)).sum(-1)


def _with_levels(rows: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    ascending, order = ranked(rows)
    return ascending, cumulative_weights(weights, order).expand_as(rows).contiguous()


def _quantiles(ascending: Tensor, own_levels: Tensor, levels: Tensor) -> Tensor:
    laps = levels.floor()
    places = torch.searchsorted(own_levels.detach(), levels - laps).clamp_max(ascending.shape[-1] - 1)
    return ascending.gather(-1, places) + laps.to(ascending.dtype)


def _best_start(a: Tensor, turns: Tensor, p: float) -> Tensor:
    """With equal masses the best turn is a whole number of points. This is where its partners start in ``turns``."""
    count = a.shape[-1]
    flat = a.flatten(0, -2)
    windows = turns.flatten(0, -2).unfold(-1, count + 1, 1)
    rows = torch.arange(len(flat), device=a.device)
    low = torch.zeros_like(rows)
    high = torch.full_like(rows, 2 * count)
    for _ in range((2 * count).bit_length()):
        middle = ((low + high) // 2).clamp_max(2 * count - 1)
        partners = windows[rows, middle]
        rises = (gap_costs(flat - partners[:, 1:], p) - gap_costs(flat - partners[:, :-1], p)).sum(-1) >= 0
        low = torch.where(rises, low, middle + 1)
        high = torch.where(rises, middle, high)
    return high.view(*a.shape[:-1], 1)


def _best_turn(a: Tensor, a_levels: Tensor, b: Tensor, b_levels: Tensor, p: float) -> Tensor:
    following = torch.cat([b[..., 1:], b[..., :1] + 1], -1)
    turn = torch.zeros_like(a_levels[..., :1])
    for halving in range(1, 41 if widest_float(a.device) == torch.float64 else 23):
        at_borders = _quantiles(a, a_levels, b_levels.detach() - turn)
        slope = (gap_costs(at_borders - following, p) - gap_costs(at_borders - b, p)).sum(-1, keepdim=True)
        turn = torch.where(slope >= 0, turn - 0.5**halving, turn + 0.5**halving)
    # At the best turn a level of each cloud meets one of the other's. Tying it to them makes it exact, and lets it
    # follow the weights.
    borders = (b_levels - turn) % 1
    marks = torch.cat([torch.zeros_like(turn), a_levels], -1)
    above = torch.searchsorted(marks.detach(), borders.detach()).clamp(1, a.shape[-1])
    misses = torch.cat([borders - marks.gather(-1, above), borders - marks.gather(-1, above - 1)], -1)
    return turn + misses.gather(-1, misses.abs().argmin(-1, keepdim=True))
