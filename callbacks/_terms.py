"""Finding the SW terms of a loss in its autograd graph."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad

from sw_lightning._common.checks import working_dtype
from sw_lightning._common.numerics import safe_power, unit
from sw_lightning._common.random import derived_generator
from sw_lightning.callbacks._tracer import Sorted, Tracer
from sw_lightning.loss import LossRecord
from sw_lightning.transport import Matching, line_costs


def graph_nodes(outputs: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> set[Any]:
    """The autograd nodes that gradients from ``outputs`` reach without passing through ``stops``."""
    return _reached([tensor.grad_fn for tensor in outputs], {tensor.grad_fn for tensor in stops})


def _reached(pending: list[Any], blocked: Collection[object] = ()) -> set[Any]:
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node not in blocked:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


def reached_leaves(outputs: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> set[int]:
    """The ids of the parameters among those nodes."""
    return {id(node.variable) for node in graph_nodes(outputs, stops) if hasattr(node, "variable")}


def normalised_leaves(outputs: Iterable[Tensor]) -> set[int]:
    """The ids of the parameters whose effect on ``outputs`` passes through a batch normalisation."""
    inputs = [node.next_functions[0][0] for node in graph_nodes(outputs) if "BatchNorm" in node.name()]
    return {id(node.variable) for node in _reached(inputs) if hasattr(node, "variable")}


Operator = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def gauss_newton(outputs: Sequence[Tensor], weights: Sequence[float], parameters: Sequence[Tensor]) -> Operator:
    """The sum of ``weight J'J`` over the outputs.

    It differentiates the backward pass, so needs no second forward one.
    """
    probes = [torch.zeros_like(output, requires_grad=True) for output in outputs]
    pulled = grad(outputs, parameters, probes, create_graph=True, materialize_grads=True)
    _check_twice_differentiable(pulled)

    def product(vector: Sequence[Tensor]) -> Sequence[Tensor]:
        changes = _pull(pulled, probes, vector)
        # The largest weight is applied last, as it may be too small for half precision.
        scaled = [change * (weight / max(weights)) for change, weight in zip(changes, weights, strict=True)]
        return [part * max(weights) for part in _pull(outputs, parameters, scaled)]

    return product


def hessian(loss: Tensor, parameters: Sequence[Tensor]) -> Operator:
    """The second derivative of ``loss`` in the parameters, as a function from a vector to its product with that."""
    gradients = grad(loss, parameters, create_graph=True, materialize_grads=True)
    _check_twice_differentiable(gradients)
    return lambda vector: _pull(gradients, parameters, vector)


def _check_twice_differentiable(gradients: Sequence[Tensor]) -> None:
    """A function marked once_differentiable cuts the graph in silence, and all behind it would count as flat."""
    if any(node.name().endswith("::Error") for node in graph_nodes(gradients)):
        raise RuntimeError("a layer has no second derivative")


def _pull(outputs: Sequence[Tensor], inputs: Sequence[Tensor], vector: Sequence[Tensor]) -> Sequence[Tensor]:
    live = [(output, part.to(output)) for output, part in zip(outputs, vector, strict=True) if output.requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return grad(
        [pair[0] for pair in live], inputs, [pair[1] for pair in live], retain_graph=True, materialize_grads=True
    )


_ORDERS = (2, 1, 1.5, 3, 4, 5, 6, 8)
_TESTED_SLICES = 8
# Between a term's gradient and that of the best order. Weights on the points, which cannot be seen, lower it.
_LEAST_COSINE = 0.6
_LEAST_MOVED = 0.55
_LEAST_LIKENESS = 0.9995


class Convention(NamedTuple):
    """A term's order ``p``, and whether it takes the p-th ``root``."""

    p: float
    root: bool


@dataclass
class Term:
    """One SW term of a step.

    Attributes:
        record: Its clouds, still part of the graph. If it was traced, the directions are scaled to unit length.
        outlets: The tensors that all of its gradient passes through.
        source: Where it was found, for messages.
        sorts: If it was traced, its two sorted projections.
    """

    record: LossRecord
    outlets: list[Tensor]
    source: str
    sorts: tuple[Sorted, Sorted] | None = None

    @property
    def kind(self) -> str:
        """Terms of one kind share an estimate of k."""
        record = self.record
        return f"{record.x.shape[-1]}/{record.p:g}/{record.root}/{type(record.slicer).__name__}"

    @property
    def moving(self) -> list[Tensor]:
        return [cloud for cloud in (self.record.x, self.record.y) if cloud.requires_grad]

    def slope(self, loss: Tensor) -> float:
        """The derivative of ``loss`` in this term's SW_p^2, taken as the mean over any pairs. 0 if it is not used."""
        record = self.record
        if self.sorts is None:
            (weights,) = grad(loss, record.value, retain_graph=True, materialize_grads=True)
            growth = record.degree / 2 * (weights * record.value.detach()).sum()
            return (growth / record.squared.detach()).nan_to_num(0.0).item()
        own, other = sorted(self.sorts, key=lambda side: not side.values.requires_grad)
        (theirs,) = grad(loss, own.values, retain_graph=True, materialize_grads=True)
        _, cost, ours = _cost_and_gradient(own.rows, other.rows, record.p)
        in_cost = (_flat(own.rows_of(theirs)) * ours).sum() / ours.square().sum()
        # Directions of another length, or scaled projections, change the cost by a known factor.
        return (in_cost * record.p / 2 * cost / record.squared).nan_to_num(0.0).item()


def reported_term(record: LossRecord) -> Term:
    """The term of one of our own losses."""
    return Term(record, [record.value], "our SW loss")


def traced_terms(tracer: Tracer, loss: Tensor, ours: Iterable[Term], known: dict[int, Convention]) -> Iterator[Term]:
    """Pair up sorted projections that share their directions. ``known`` remembers each d's p and root."""
    reported = {_storage(term.record.directions) for term in ours}
    waiting = [one for one in tracer.sorted if reported.isdisjoint(map(_storage, _operands(one)))]
    in_loss = graph_nodes([loss])
    while waiting:
        first = waiting.pop(0)
        place = next((place for place, other in enumerate(waiting) if _direction_sides(first, other)), None)
        if place is not None:
            pairs = [(first, waiting.pop(place))]
        else:
            stacks = [
                dim for dim, size in enumerate(first.values.shape) if size == 2 and dim != first.dim % first.values.ndim
            ]
            pairs = [pair for pair in tracer.compared if pair[0] is first]
            pairs += [(first._replace(part=(dim, 0)), first._replace(part=(dim, 1))) for dim in stacks]
        found = (_identified(pair, loss, known) for pair in pairs if any(one.values.grad_fn in in_loss for one in pair))
        yield from islice(filter(None, found), 1)


def _operands(one: Sorted) -> tuple[Tensor, ...]:
    return () if one.product is None else one.product.operands


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _direction_sides(first: Sorted, second: Sorted) -> tuple[int, int] | None:
    """Which operand of each product holds the directions, if the two are projections on the same ones."""
    if (first.values is second.values and first.part == second.part) or first.rows.shape[:-1].numel() == 0:
        return None
    try:
        torch.broadcast_shapes(first.rows.shape[:-1], second.rows.shape[:-1])
    except RuntimeError:
        return None
    shared = [
        (i, j)
        for i, a in enumerate(_operands(first))
        for j, b in enumerate(_operands(second))
        if a is b or (a.shape == b.shape and (a.data_ptr() == b.data_ptr() or torch.equal(a, b)))
    ]
    # Both operands are shared where the clouds were joined and projected at once.
    return min(shared, key=lambda sides: _operands(first)[sides[0]].requires_grad, default=None)


def _identified(sorts: tuple[Sorted, Sorted], loss: Tensor, known: dict[int, Convention]) -> Term | None:
    (own, other) = (one.product for one in sorts)
    sizes = [one.rows.shape[-1] for one in sorts]
    assert own is not None
    sides = (int(own.operands[0].requires_grad),) * 2 if other is None else _direction_sides(*sorts)
    if sides is None:
        return None
    directions = own.rows[sides[0]]().detach()
    x = own.rows[1 - sides[0]]()
    # A layer's outputs that are sorted within each row, as logits may be, are not a cloud's projections.
    if min(sizes) < 2 or sorts[0].rows.shape[:-1].numel() % directions.shape[-2]:
        return None
    dim = directions.shape[-1]
    directions = unit(
        directions[(0,) * (directions.ndim - 2)].float() if directions.shape[-2] > 1 else _flat(directions)
    )
    y = _cloud_like(sorts[1].rows, x) if other is None else other.rows[1 - sides[1]]()
    if own is other and sum(sizes) == x.shape[-2]:
        order = -1 if _comes_later(*sorts) else 1
        x, y = _parts(x, sizes[::order])[::order]
    x, y = (_as_clouds(rows, size) for rows, size in zip((x, y), sizes, strict=True))
    if sizes[0] == len(directions) and not _is_projection(sorts[0].rows, x, directions[0]):
        return None
    if (convention := _convention(sorts, loss, known.get(dim))) is None:
        return None
    known[dim] = convention
    # A few slices of a few pairs are enough for the size of the distance.
    samples = [_flat(directions[:64] @ _flat3(cloud.detach().float())[:4].mT) for cloud in (x, y)]
    rows = min(map(len, samples))
    value = line_costs(samples[0][:rows], samples[1][:rows], Matching(convention.p, portable=True)).mean()
    value = safe_power(value, 1 / convention.p) if convention.root else value
    record = LossRecord(x, y, directions, None, *convention, value)
    outlets = list({id(one.values): one.values for one in sorts if one.values.requires_grad}.values())
    return Term(record, outlets, "the loss's sorted projections", sorts)


def _is_projection(sorted_rows: Tensor, cloud: Tensor, direction: Tensor) -> bool:
    """Where sizes cannot tell which axis was sorted, some sorted row must be the cloud's, up to a shift and a scale."""
    if cloud.shape[-2] != sorted_rows.shape[-1]:
        return False
    line = (_flat3(cloud.detach())[0].float() @ direction.float()).sort().values
    rows = _flat(sorted_rows.detach()).float().sort(1).values
    return bool((unit(rows - rows.mean(1, keepdim=True)) @ unit(line - line.mean())).max() > _LEAST_LIKENESS)


def _cloud_like(quantiles: Tensor, moving: Tensor) -> Tensor:
    """A stand-in for a target that is known only by its slices. If they are all alike, it is isotropic."""
    lines = _flat(quantiles)
    if not torch.allclose(lines, lines[:1]):
        return moving.detach()
    return lines.std() * torch.randn(moving.shape, generator=derived_generator("stand-in")).to(lines)


def _parts(joined: Tensor, sizes: list[int]) -> list[Tensor]:
    """Split two clouds that were concatenated. One that took no gradient before takes none afterwards."""
    node = joined.grad_fn
    while node is not None and node.name().startswith(("Permute", "Transpose", "TBackward")):
        node = node.next_functions[0][0]
    is_joint = node is not None and node.name().startswith("Cat") and len(node.next_functions) == 2
    constant = [source is None for source, _ in node.next_functions] if node and is_joint else [False, False]
    return [part.detach() if fixed else part for part, fixed in zip(joined.split(sizes, -2), constant, strict=True)]


def _comes_later(first: Sorted, second: Sorted) -> bool:
    return first.values.data_ptr() > second.values.data_ptr() and _storage(first.values) == _storage(second.values)


def _as_clouds(rows: Tensor, size: int) -> Tensor:
    """Shape (n, d), or (pairs, n, d)."""
    count = rows.shape[:-1].numel()
    dim = rows.shape[-1]
    if count > size and count % size == 0:
        return rows.reshape(-1, size, dim)
    return rows.flatten(0, -2)


def _flat(rows: Tensor) -> Tensor:
    return rows.reshape(-1, rows.shape[-1]).to(working_dtype(rows))


def _flat3(cloud: Tensor) -> Tensor:
    return cloud if cloud.ndim == 3 else cloud[None]


def _cost_and_gradient(own: Tensor, other: Tensor, p: float, graph: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """A fresh copy of ``own`` with one slice in each row, its mean W_p^p to ``other``, and that cost's gradient."""
    leading = torch.broadcast_shapes(own.shape[:-1], other.shape[:-1])
    rows = _flat(own.detach()).requires_grad_()
    spread = (rows.view(own.shape).expand(*leading, -1), other.detach().expand(*leading, -1))
    cost = line_costs(_flat(spread[0]), _flat(spread[1]).to(rows), Matching(p, portable=True)).mean()
    return rows, cost if graph else cost.detach(), grad(cost, rows, create_graph=graph)[0]


def _pulls_together(own: Sorted, other: Sorted, loss: Tensor, slopes: Tensor) -> bool:
    """A distance moves most points, and pulls its two clouds in opposite ways. A loss on a tail, or a sum, does not."""
    if (slopes != 0).float().mean() < _LEAST_MOVED:
        return False
    if not other.values.requires_grad or own.rows.shape[:-1] != other.rows.shape[:-1]:
        return True
    (theirs,) = grad(loss, other.values, retain_graph=True, materialize_grads=True)
    # A side that was detached after its sort has no pull at all.
    pulls = slopes.sum(1), _flat(other.rows_of(theirs)).sum(1)
    return not theirs.any() or bool((pulls[0] + pulls[1]).norm() <= 0.1 * slopes.abs().sum(1).norm())


def _convention(sorts: tuple[Sorted, Sorted], loss: Tensor, known: Convention | None) -> Convention | None:
    """p is the order whose gradient points as the loss's does. A root shows in the loss's second derivative.

    With S for the mean W_p^p, a term c S^(q / p) has ``T'' / T' - S'' / S' = (q / p - 1) S' / S`` along any line. That
    holds whatever c is, and whatever other terms are added.
    """
    own, other = sorted(sorts, key=lambda side: not side.values.requires_grad)
    (theirs,) = grad(loss, own.values, create_graph=known is None, retain_graph=True, materialize_grads=True)
    slopes = _flat(own.rows_of(theirs))
    few = slice(None) if own.rows.shape[:-1] != other.rows.shape[:-1] else slice(_TESTED_SLICES)
    tested = (own.rows, other.rows) if few.stop is None else (_flat(own.rows)[few], _flat(other.rows)[few])

    def cosine(p: float) -> float:
        pointing = (unit(_cost_and_gradient(*tested, p)[2]) * unit(slopes[few].detach())).sum(1)
        return pointing.mean().abs().nan_to_num(0.0).item()

    best, p = max(
        ((cosine(order), order) for order in (_ORDERS if known is None else [known.p])),
        key=lambda found: round(found[0], 5),
    )
    if best < _LEAST_COSINE or not _pulls_together(own, other, loss, slopes.detach()):
        return None
    if known is not None:
        return known
    if p == 1 or not slopes.requires_grad:
        return Convention(p, False)
    line = _cost_and_gradient(own.rows, other.rows, 2)[2]
    line = line / line.abs().max()
    rows, cost, ours = _cost_and_gradient(own.rows, other.rows, p, graph=True)
    their_first = (slopes * line).sum()
    our_first = (ours * line).sum()
    (their_change,) = grad(their_first, own.values, retain_graph=True, materialize_grads=True)
    their_second = (_flat(own.rows_of(their_change)) * line).sum()
    our_second = (grad(our_first, rows)[0] * line).sum()
    degree = (p * (1 + cost / our_first * (their_second / their_first - our_second / our_first))).item()
    return Convention(p, math.isfinite(degree) and abs(degree - 1) < abs(degree - p))
