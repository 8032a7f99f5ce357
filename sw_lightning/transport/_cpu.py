"""The tuned CPU solver: compiled loops over rows, shared among torch's threads."""

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.threads import in_parts
from sw_lightning.transport._cpu_rows import solve_clouds, solve_rows, sort_rows
from sw_lightning.transport._portable import Matching

# Below this, waking a thread costs more than it saves.
_VALUES_PER_THREAD = 2**15
_INTEGERS: dict[int, np.ndarray] = {4: np.empty(0, np.int32), 8: np.empty(0, np.int64)}
_EQUAL_WEIGHTS = np.empty((1, 0))


def try_out() -> None:
    a, b = (torch.tensor([row], dtype=torch.float32, device="cpu") for row in ([3.0, 1.0, 2.0], [0.0, 1.0, -1.0]))
    if solve_in_place(a, b, Matching(2), True, False).item() != 4:
        raise ValueError("it gives a wrong distance")


def solve_in_place(a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool) -> Tensor:
    """Return each row's W_p^p. Contiguous ``a`` and ``b`` are overwritten with their gradients where asked."""
    left = a.numpy().reshape(-1, a.shape[-1])
    right = b.numpy().reshape(-1, b.shape[-1])
    rows = len(left)
    costs = np.empty(len(left), left.dtype)
    parts = _parts(left.size + right.size, rows)
    like = _INTEGERS[left.itemsize]
    problem = (left, right, *_weights(matching), float(matching.p), (a_gradient, b_gradient), costs)
    in_parts(lambda part: solve_rows(*problem, rows * part // parts, rows * (part + 1) // parts, like), parts)
    return torch.from_numpy(costs.reshape(a.shape[:-1]))


def solve_narrow(
    x: Tensor, y: Tensor, directions: Tensor, matching: Matching, needed: tuple[bool, bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The mean cost over the slices, and L times its gradients.

    BLAS would spend longer on so few features than this.
    """
    clouds = [np.ascontiguousarray(one.numpy(force=True)).reshape(-1, *one.shape[-2:]) for one in (x, y)]
    slices = np.ascontiguousarray(directions.numpy())
    pairs = len(clouds[0])
    parts = _parts(pairs * len(slices) * (clouds[0].shape[1] + clouds[1].shape[1]), max(pairs, len(slices)))
    # Threads share out the pairs or, if those are few, the slices, each with sums of its own.
    sums = 1 if pairs >= 4 * parts or pairs % parts == 0 else parts
    costs = np.empty((sums, pairs))
    like = _INTEGERS[slices.itemsize]
    slopes = [
        np.empty((sums, *(one.shape if need else (0, 0, 0))), one.dtype)
        for one, need in zip(clouds, needed, strict=True)
    ]
    settings = (*_weights(matching), float(matching.p), tuple(needed))

    def work(part: int) -> None:
        own, span = (0, (pairs * part // parts, pairs * (part + 1) // parts)) if sums == 1 else (part, (0, pairs))
        share = slices[len(slices) * own // sums : len(slices) * (own + 1) // sums]
        solve_clouds(*clouds, share, *settings, costs[own], slopes[0][own], slopes[1][own], *span, like)

    in_parts(work, parts)
    with np.errstate(all="ignore"):  # a run that diverges has its own message
        for parts_of_one in (costs, *slopes):
            for other in parts_of_one[1:]:
                parts_of_one[0] += other
        cost = (costs[0] / len(slices)).astype(slices.dtype)
    return torch.from_numpy(cost.reshape(x.shape[:-2])), [
        torch.from_numpy(total[0].reshape(cloud.shape)) if need else None
        for total, cloud, need in zip(slopes, (x, y), needed, strict=True)
    ]


def sorted_rows(values: Tensor) -> Tensor:
    rows = values.detach().clone(memory_format=torch.contiguous_format)
    flat = rows.view(-1, rows.shape[-1]).numpy()
    sort_rows(flat, np.empty((0, 0), np.uint32), _INTEGERS[flat.itemsize])
    return rows


def row_orders(values: Tensor) -> Tensor:
    flat = values.detach().contiguous().view(-1, values.shape[-1]).numpy()
    sort_rows(flat, orders := np.empty(flat.shape, np.uint32), _INTEGERS[flat.itemsize])
    return torch.from_numpy(orders.astype(np.int64)).view(values.shape)


def _parts(values: int, most: int) -> int:
    return max(1, min(torch.get_num_threads(), values // _VALUES_PER_THREAD, most))


def _weights(matching: Matching) -> list[np.ndarray]:
    given = (matching.a_weights, matching.b_weights)
    return [
        _EQUAL_WEIGHTS if w is None else np.require(w.numpy(force=True), float, ["C", "W"]).reshape(-1, w.shape[-1])
        for w in given
    ]
