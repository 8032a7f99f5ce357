"""What an SW term contributes to training, with any optimiser, and what that suggests."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad

from sw_lightning._common import distributed as group
from sw_lightning._common.random import derived_generator
from sw_lightning.callbacks._terms import Term
from sw_lightning.transport import Matching, mean_slice_cost

_MOST_SLICES = 128
_DIVISIONS = 3
_LEAST_ROWS = 8
_REMEMBERED = 3
_NOISY = 1.0
_AT_FLOOR = 1.5


class Readout(NamedTuple):
    """Of one step's first SW term, in the parameters that it reaches. A figure that does not apply is NaN.

    ``log_ratio`` is that of the lengths of the term's gradient and the other terms'.
    """

    log_ratio: float
    angle: float
    slice_noise_over_rows: float
    over_floor: float


def read(loss: Tensor, terms: Sequence[Term], parameters: Sequence[Tensor], with_noise: bool = True) -> Readout:
    """All ranks must call this, and all get the mean of their figures."""
    try:
        found: tuple[float, ...] = (
            *_ratio_and_angle(loss, terms, parameters),
            *_noise_and_floor(terms[0], parameters if with_noise else []),
        )
    except RuntimeError:  # as from a graph that cannot be differentiated twice, which is no reason to stop
        found = (math.nan,) * len(Readout._fields)
    return Readout(*group.mean_over_ranks(torch.tensor(found, dtype=torch.float32, device=loss.device)).tolist())


def _pulled(outputs: Sequence[Tensor], parameters: Sequence[Tensor], slopes: Sequence[Tensor] | None) -> Sequence[Any]:
    return grad(outputs, parameters, slopes, retain_graph=True, allow_unused=True)


def _dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> float:
    return math.fsum(
        (x.to_dense().float() * y.to_dense().float()).sum(dtype=torch.float32).item() for x, y in zip(a, b, strict=True)
    )


def _ratio_and_angle(loss: Tensor, terms: Sequence[Term], parameters: Sequence[Tensor]) -> tuple[float, float]:
    outlets = [outlet for term in terms for outlet in term.outlets]
    slopes = grad(loss, outlets, retain_graph=True, materialize_grads=True)
    # With the term's own slopes taken back, what is left is the other terms' gradient.
    rest = _pulled([loss, *outlets], parameters, [torch.ones_like(loss), *(-slope for slope in slopes)])
    pairs = [pair for pair in zip(_pulled(outlets, parameters, slopes), rest, strict=True) if pair[0] is not None]
    own = [pair[0] for pair in pairs]
    others = [pair[1] for pair in pairs]
    size = _dot(own, own) ** 0.5
    other_size = _dot(others, others) ** 0.5
    if not (size > 0 and other_size > 0):
        return math.inf if size > 0 else math.nan, math.nan
    return math.log(size / other_size), math.degrees(
        math.acos(max(-1, min(1, _dot(own, others) / (size * other_size))))
    )


def _noise_and_floor(term: Term, parameters: Sequence[Tensor]) -> tuple[float, float]:
    record = term.record
    moving, fixed = (record.x, record.y) if record.x.requires_grad else (record.y, record.x)
    x = moving.detach().float()
    y = fixed.detach().float()
    directions = record.directions.float()[:_MOST_SLICES]
    if min(x.shape[-2], y.shape[-2]) < _LEAST_ROWS or x.shape[:-2] != y.shape[:-2] or not moving.requires_grad:
        return math.nan, math.nan
    matching = Matching(record.p)
    generator = derived_generator("readouts")

    def cost(x: Tensor, y: Tensor, directions: Tensor) -> Tensor:
        return mean_slice_cost(x.contiguous(), y.contiguous(), directions.contiguous(), matching).mean()

    def noise(targets: Sequence[Tensor], slices: Sequence[Tensor]) -> float:
        """A quarter of the squared gap between two halves' gradients is the variance of their mean."""
        leaf = x.clone().requires_grad_()
        (gap,) = grad(cost(leaf, targets[0], slices[0]) - cost(leaf, targets[-1], slices[-1]), leaf)
        parts = [part for part in _pulled([moving], parameters, [gap.to(moving)]) if part is not None]
        return _dot(parts, parts) / 4

    def shuffled(rows: Tensor) -> Tensor:
        return rows[..., torch.randperm(rows.shape[-2], generator=generator).to(rows.device), :]

    pooled = torch.cat([x, y], dim=-2)
    sizes = [x.shape[-2], y.shape[-2]]
    floor = statistics.mean(cost(*shuffled(pooled).split(sizes, -2), directions).item() for _ in range(_DIVISIONS))  # type: ignore[call-arg]
    over_floor = cost(x, y, directions).item() / (floor or math.nan)
    if not parameters:
        return math.nan, over_floor
    # The moving cloud's own rows are taken to add as much noise, for each row, as the other's.
    of_rows = noise(shuffled(y).chunk(2, -2), [directions]) * (1 + sizes[1] / sizes[0])
    of_slices = (
        noise([y], directions.chunk(2)) * len(directions) / len(record.directions) if len(directions) > 1 else math.nan
    )
    return of_slices / (of_rows or math.nan), over_floor


def recent(readouts: Sequence[Readout]) -> dict[str, float]:
    """The median of each figure's last three values, since one step's is noisy."""
    columns = (
        [value for value in column if not math.isnan(value)] for column in zip(*readouts[-_REMEMBERED:], strict=True)
    )
    found = {name: statistics.median(values) for name, values in zip(Readout._fields, columns, strict=False) if values}
    ratio = found.pop("log_ratio", None)
    return found | ({} if ratio is None else {"gradient_share": (1 + math.tanh(ratio / 2)) / 2})


def closing_lines(found: dict[str, float]) -> str:
    share, angle, noise, over = (found.get(name) for name in ("gradient_share", *Readout._fields[1:]))
    lines = []
    if share is not None and angle is not None:
        lines.append(f"The SW term gave {share:.0%} of the gradient, at {angle:.0f} degrees to the other terms.")
    if over is not None:
        lines.append(f"The SW term ended at {over:.3g} times its floor, its value for two samples of one distribution.")
    if noise is not None and noise > _NOISY:
        lines.append(
            f"Its slices add {noise:.2g} times as much noise to the gradient as its rows do, so use more slices."
        )
    elif over is not None and over < _AT_FLOOR:
        lines.append("Batches of this size can show it little more, so use a larger batch to bring the clouds closer.")
    return "\n".join(lines)
