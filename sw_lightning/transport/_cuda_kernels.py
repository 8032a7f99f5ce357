"""Triton kernels for 1-D transport. Each overwrites rows with the gradient of their cost."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _cost_and_slope(gap: tensor, P: constexpr) -> tuple[tensor, tensor]:
    if P == 2:
        cost, slope = gap * gap, 2 * gap
    else:
        slope = tl.where(gap > 0, 1.0, tl.where(gap < 0, -1.0, gap)).to(gap.dtype)
        cost = tl.abs(gap)
        if P != 1:
            lower_power = tl.exp(tl.log(cost) * (P - 1))
            cost, slope = cost * lower_power, slope * lower_power * P
    return cost, slope


@triton.jit
def _flipped(bits: tensor) -> tensor:
    """A float32's bits, rearranged to sort as an integer. Doing it twice undoes it."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _sorted(row: tensor, index: tensor, inside: tensor, WITH_ORDER: constexpr) -> tuple[tensor, tensor]:
    """Triton sorts values alone, so the order travels in the low half of 64-bit keys."""
    bits = tl.load(row + index, inside).to(tl.int32, bitcast=True)
    # -0.0 must tie with 0.0, as it does on the other paths.
    keys = tl.where(inside, _flipped(tl.where((bits & 0x7FFFFFFF) == 0, 0, bits)), 0x7FFFFFFF)
    if WITH_ORDER:
        packed = tl.sort((keys.to(tl.int64) << 32) | index.to(tl.int64))
        keys, index = (packed >> 32).to(tl.int32), packed.to(tl.int32)
    else:
        keys = tl.sort(keys)
    return _flipped(keys).to(tl.float32, bitcast=True), index


@triton.jit(do_not_specialize=["count"])
def sort_and_match(
    a: tensor,
    b: tensor,
    costs: tensor,
    count: tensor,
    P: constexpr,
    A_GRADIENT: constexpr,
    B_GRADIENT: constexpr,
    BLOCK: constexpr,
) -> None:
    """One program sorts, matches and differentiates one pair of float32 rows of equal length, all on chip."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    inside = index < count
    left, left_order = _sorted(a + row * count, index, inside, A_GRADIENT)
    right, right_order = _sorted(b + row * count, index, inside, B_GRADIENT)
    cost, slope = _cost_and_slope(tl.where(inside, left - right, 0.0), P)
    tl.store(costs + row, tl.sum(cost) / count)
    if A_GRADIENT:
        tl.store(a + row * count + left_order, slope / count, inside)
    if B_GRADIENT:
        tl.store(b + row * count + right_order, -slope / count, inside)


@triton.jit
def _level(levels: tensor, rank: tensor, count: tensor, inside: tensor) -> tensor:
    """The weight of the points below ``rank``. None stands for equal weights."""
    if levels is None:
        level = rank.to(tl.float64) / count
    else:
        level = tl.load(levels + rank - 1, inside & (rank > 0), other=0.0)
    return level


@triton.jit(do_not_specialize=["n", "m", "search_steps"])
def match_sorted(
    a: tensor,
    b: tensor,
    a_levels: tensor,
    b_levels: tensor,
    order: tensor,
    slopes: tensor,
    costs: tensor,
    n: tensor,
    m: tensor,
    search_steps: tensor,
    P: constexpr,
    ONE_TO_ONE: constexpr,
    BLOCK: constexpr,
) -> None:
    """Each lane takes one sorted point of ``a`` through the points of ``b`` that share its mass.

    One program writes one block's part of a row's cost. There are no atomic sums, so results repeat exactly.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK)
    row, rank = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = rank < n
    own = tl.load(a + row * n + rank, inside, other=0.0)
    if ONE_TO_ONE:
        cost, slope = _cost_and_slope(own - tl.load(b + row * m + rank, inside, other=0.0), P)
        cost, slope = cost / n, slope / n
    else:
        if a_levels is not None:
            a_levels += row * n
        if b_levels is not None:
            b_levels += row * m
        reached, top = _level(a_levels, rank, n, inside), _level(a_levels, rank + 1, n, inside)
        partner = tl.zeros_like(rank)
        for step in range(search_steps):
            further = partner + (1 << (search_steps - 1 - step))
            below = _level(b_levels, further, m, further < m) <= reached
            partner = tl.where((further < m) & below, further, partner)
        cost, slope, active = tl.zeros_like(own), tl.zeros_like(own), inside
        while tl.max(active.to(tl.int32)) > 0:
            level = tl.minimum(_level(b_levels, partner + 1, m, active), top)
            gap = tl.where(active, own - tl.load(b + row * m + partner, active, other=0.0), 0.0)
            piece_cost, piece_slope = _cost_and_slope(gap, P)
            mass = (level - reached).to(own.dtype)
            cost, slope = cost + mass * piece_cost, slope + mass * piece_slope
            reached, partner = level, partner + 1
            active = active & (level < top) & (partner < m)
    tl.store(costs + program, tl.sum(cost))
    if slopes is not None:
        tl.store(slopes + row * n + tl.load(order + row * n + rank, inside, other=0), slope, inside)
