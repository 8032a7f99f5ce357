"""The compiled loops over rows: sort both, match them, and put the gradient back in the points' order.

``like`` is an empty array of the keys' type, which is integers as wide as the values. Weights have one row
for each pair of clouds, which is empty if they are equal.
"""

import numpy as np

from sw_lightning._common.compiled import compiled, inlined, inner, inner_sums
from sw_lightning.transport._cpu_match import line_up, match_by_mass, match_one_to_one
from sw_lightning.transport._cpu_network import workspace
from sw_lightning.transport._cpu_order import order_row, sort_row

Room = tuple[np.ndarray, ...]


@inlined
def _room(n: int, m: int, values: np.ndarray, like: np.ndarray, by_mass: bool) -> Room:
    longest = max(n, m)
    keys, result = workspace(longest, like)
    return (
        keys,
        result,
        np.empty((2, longest + 8), np.uint32),
        np.empty((2, longest), values.dtype),
        np.empty((2, longest), np.uint32),
        np.empty((2, 2, longest if by_mass else 0)),
    )


@inner
def _solve_row(
    a: np.ndarray,
    b: np.ndarray,
    a_weights: np.ndarray,
    b_weights: np.ndarray,
    p: float,
    needed: tuple[bool, bool],
    room: Room,
) -> float:
    keys, result, spare, ascending, orders, steps = room
    for side in range(2):
        row, weights = (a, a_weights) if side == 0 else (b, b_weights)
        ranked, order = ascending[side, : len(row)], orders[side, : len(row)]
        if needed[side] or len(weights):
            order_row(row, ranked, order, keys, result, spare)
        else:
            sort_row(row.view(keys.dtype), ranked.view(keys.dtype), keys, result)
        if steps.shape[2]:
            line_up(ranked, order, weights, steps[side])
    left, right = ascending[0, : len(a)], ascending[1, : len(b)]
    cost = match_by_mass(left, right, steps[0], steps[1], p) if steps.shape[2] else match_one_to_one(left, right, p)
    for side in range(2):
        row, slopes, order = a if side == 0 else b, ascending[side], orders[side]
        for rank in range(len(row) if needed[side] else 0):
            row[order[rank]] = slopes[rank]
    return cost


@inlined
def _is_by_mass(n: int, m: int, a_weights: np.ndarray, b_weights: np.ndarray) -> bool:
    return n != m or a_weights.shape[1] > 0 or b_weights.shape[1] > 0


@compiled
def solve_rows(
    a: np.ndarray,
    b: np.ndarray,
    a_weights: np.ndarray,
    b_weights: np.ndarray,
    p: float,
    needed: tuple[bool, bool],
    costs: np.ndarray,
    start: int,
    end: int,
    like: np.ndarray,
) -> None:
    """Fill ``costs[start:end]``. Those rows of ``a`` and ``b`` become their gradients, where needed."""
    room = _room(a.shape[1], b.shape[1], a, like, _is_by_mass(a.shape[1], b.shape[1], a_weights, b_weights))
    for row in range(start, end):
        left, right = a_weights[row * len(a_weights) // len(a)], b_weights[row * len(b_weights) // len(a)]
        costs[row] = _solve_row(a[row], b[row], left, right, p, needed, room)


@inner_sums
def _project(direction: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for feature in range(len(columns)):
        factor, column = direction[feature], columns[feature]
        for i in range(len(out)):
            out[i] = factor * column[i] + out[i] if feature else factor * column[i]


@inner_sums
def _spread(direction: np.ndarray, slopes: np.ndarray, totals: np.ndarray) -> None:
    for feature in range(len(totals)):
        factor, total = direction[feature], totals[feature]
        for i in range(len(slopes)):
            total[i] += factor * slopes[i]


@inner
def _as_columns(rows: np.ndarray, columns: np.ndarray, has_gradient: bool) -> None:
    """``columns`` (2, d, points) gets the cloud, and zeros for the sum of its gradients."""
    for feature in range(rows.shape[1]):
        for i in range(len(rows)):
            columns[0, feature, i] = rows[i, feature]
        for i in range(len(rows) if has_gradient else 0):
            columns[1, feature, i] = 0


@inner
def _as_rows(columns: np.ndarray, rows: np.ndarray) -> None:
    for feature in range(len(columns)):
        for i in range(len(rows)):
            rows[i, feature] = columns[feature, i]


@compiled
def solve_clouds(
    x: np.ndarray,
    y: np.ndarray,
    directions: np.ndarray,
    a_weights: np.ndarray,
    b_weights: np.ndarray,
    p: float,
    needed: tuple[bool, bool],
    costs: np.ndarray,
    x_slopes: np.ndarray,
    y_slopes: np.ndarray,
    start: int,
    end: int,
    like: np.ndarray,
) -> None:
    """Fill in the costs and gradients of pairs ``start`` to ``end``, summed over the slices, for few features.

    Each slice is projected, solved and spread back while it is in the cache. Clouds and slopes are (pairs, points, d).
    """
    (_, n, dim), m = x.shape, y.shape[1]
    a, b = np.empty(n, x.dtype), np.empty(m, x.dtype)
    x_columns, y_columns = np.empty((2, dim, n), x.dtype), np.empty((2, dim, m), x.dtype)
    room = _room(n, m, a, like, _is_by_mass(n, m, a_weights, b_weights))
    for pair in range(start, end):
        left, right = a_weights[pair * len(a_weights) // len(x)], b_weights[pair * len(b_weights) // len(x)]
        _as_columns(x[pair], x_columns, needed[0])
        _as_columns(y[pair], y_columns, needed[1])
        costs[pair] = 0
        for direction in directions:
            _project(direction, x_columns[0], a)
            _project(direction, y_columns[0], b)
            costs[pair] += _solve_row(a, b, left, right, p, needed, room)
            if needed[0]:
                _spread(direction, a, x_columns[1])
            if needed[1]:
                _spread(direction, b, y_columns[1])
        if needed[0]:
            _as_rows(x_columns[1], x_slopes[pair])
        if needed[1]:
            _as_rows(y_columns[1], y_slopes[pair])


@compiled
def sort_rows(values: np.ndarray, orders: np.ndarray, like: np.ndarray) -> None:
    """Fill ``orders`` with each row's stable order or, if it is empty, sort the rows in place."""
    keys, result, spare, ascending, _, _ = _room(values.shape[1], 0, values, like, False)
    for index in range(len(values)):
        if len(orders):
            order_row(values[index], ascending[0], orders[index], keys, result, spare)
        else:
            row = values[index].view(keys.dtype)
            sort_row(row, row, keys, result)
