"""Argument checks shared by the public entry points."""

import math
from collections.abc import Collection, Hashable
from numbers import Integral, Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sw_lightning._common.numerics import orthonormalise, widest_float

MAX_EXACT_PAIRS = 10_000**2
"""The largest cost matrix that exact transport accepts. Solving one this size takes about 5 GB."""

Array = Tensor | ArrayLike


def check_order(p: float) -> None:
    if not isinstance(p, (int, float, Real)) or not 1 <= p < math.inf:
        raise ValueError(f"p must be a finite number of at least 1, got {p!r}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}")


def check_rate(lr: float | str) -> float | str:
    """Return "auto", or a checked number."""
    if isinstance(lr, str):
        if lr.strip().lower() != "auto":
            raise ValueError(f"lr must be 'auto' or a number above 0, got {lr!r}")
        return "auto"
    check_positive("lr", lr)
    return float(lr)


def choose(name: str, value: str, choices: Collection[str]) -> str:
    """Return ``value`` in lower case, if it is one of ``choices``."""
    if not isinstance(value, str) or value.strip().lower() not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose one of: {', '.join(choices)}")
    return value.strip().lower()


def as_tensor(values: Array) -> Tensor:
    """View an array as a tensor. Torch refuses reversed views and warns of read-only ones, so those are copied."""
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Half precision cannot tell neighbouring projections apart, so float32 is the least that is used."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def check_finite(name: str, points: Tensor) -> None:
    bad_rows = ~points.isfinite().reshape(len(points), -1).all(1)
    if bad_rows.any():
        raise ValueError(
            f"{name} has NaN or infinite values in {int(bad_rows.sum())} of {len(points)} rows, "
            f"first in row {int(bad_rows.nonzero()[0])} (counted from 0); remove or fill them"
        )


def as_points(name: str, values: Array) -> Tensor:
    """Return finite, floating-point rows of shape (points, features). Images are flattened."""
    points = as_tensor(values)
    if points.ndim < 2 or points.numel() == 0:
        raise ValueError(f"{name} must have shape (points, features) and not be empty, got {tuple(points.shape)}")
    points = points.flatten(1).to(working_dtype(points))
    # A finite sum clears every entry at once, with no mask as large as the data.
    if not points.sum().isfinite():
        check_finite(name, points)
    return points


def check_exact_size(n: int, m: int, alternative: str) -> None:
    if n * m > MAX_EXACT_PAIRS:
        raise ValueError(
            f"exact transport between {n:,} and {m:,} points needs {n * m:,} pairs, "
            f"past the limit of {MAX_EXACT_PAIRS:,}; {alternative}"
        )


def wants_portable(backend: str) -> bool:
    return backend != "auto" and choose("backend", backend, ("auto", "portable")) == "portable"


def orthonormal_basis(basis: Tensor, dim: int | None = None) -> Tensor:
    """Check a (d, k) basis, and return orthonormal columns with the same span."""
    basis = as_tensor(basis).detach()
    if basis.ndim != 2 or not 1 <= basis.shape[1] <= basis.shape[0] or dim not in (None, basis.shape[0]):
        raise ValueError(
            f"basis must have shape ({dim or 'd'}, k), one vector in each column, got {tuple(basis.shape)}"
        )
    basis = as_points("basis", basis)
    if torch.linalg.matrix_rank(basis) < basis.shape[1]:
        raise ValueError(f"the {basis.shape[1]} columns of basis are linearly dependent; leave out the redundant ones")
    return orthonormalise(basis.T).T


def encode_labels(name: str, labels: Array, count: int) -> tuple[Tensor, list[Hashable]]:
    """Each row's class number, and the classes' labels in order of first appearance."""
    values = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} has shape {values.shape}, but there are {count:,} rows; give one label for each row")
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(label, len(numbers)) for label in values.reshape(count).tolist()]
    if any(label is None or label != label for label in numbers):
        raise ValueError(f"{name} holds NaN or None; drop the unlabelled rows, or give them a label of their own")
    return torch.tensor(codes, dtype=torch.int64), list(numbers)


def checked_labels(name: str, labels: Array | None, cloud: Tensor) -> Tensor:
    """One whole number for each row of the cloud ``name``, on its device."""
    if labels is None:
        raise ValueError(f"{name}_labels is missing; give both x_labels and y_labels, or neither")
    labels = as_tensor(labels).to(cloud.device)
    if cloud.ndim != 2 or labels.shape != cloud.shape[:1] or (labels.is_floating_point() and (labels % 1).any()):
        raise ValueError(
            f"{name}_labels has shape {tuple(labels.shape)} and {name} has {tuple(cloud.shape)}; "
            "give one cloud of shape (n, d), and one whole number for each of its rows"
        )
    return labels.long()


def check_clouds(x: Tensor, y: Tensor, allow_empty: bool = False, batches: bool = False) -> None:
    for name, cloud in (("x", x), ("y", y)):
        if cloud.ndim < 2 or (cloud.ndim > 2 and not batches) or cloud.shape[-1] == 0:
            hint = f"use {name}[:, None] for scalars" if cloud.ndim < 2 else "give one cloud, with a row for each point"
            raise ValueError(f"{name} must have shape (points, features), got {tuple(cloud.shape)}; {hint}")
        if cloud.numel() == 0 and not allow_empty:
            raise ValueError(f"{name} is empty, with shape {tuple(cloud.shape)}; a cloud needs at least one point")
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"x has {x.shape[-1]} features and y has {y.shape[-1]}; both clouds need the same dimension")
    if x.device != y.device:
        raise ValueError(f"x is on {x.device} and y is on {y.device}; move both to one device")


def as_weights(name: str, weights: Array, count: int, device: torch.device, batches: bool = False) -> Tensor:
    """Return one non-negative weight per point, in the widest float type of the device, not yet normalised."""
    weights = as_tensor(weights).to(device=device, dtype=widest_float(device))
    if (weights.shape[-1:] if batches else weights.shape) != (count,):
        shape = f"(..., {count})" if batches else f"({count},)"
        raise ValueError(f"{name} has shape {tuple(weights.shape)}; give one weight per point, shape {shape}")
    if weights.numel() and not torch.compiler.is_compiling():
        low, high = weights.detach().aminmax()
        if not 0 <= low.item() <= high.item() < math.inf:
            index = (~(weights.isfinite() & (weights >= 0))).nonzero()[0].tolist()
            raise ValueError(f"{name}{index} is {weights[*index].item()}; weights must be finite and not negative")
    return weights


def normalised_weights(
    name: str, weights: Array | None, count: int, device: torch.device, batches: bool = False
) -> Tensor | None:
    """Return checked weights that sum to one in each cloud. None stands for equal weights."""
    if weights is None:
        return None
    weights = as_weights(name, weights, count, device, batches)
    total = weights.sum(-1, keepdim=True)
    if not torch.compiler.is_compiling() and not total.all():
        cloud = (total == 0).nonzero()[0].tolist()[:-1]
        raise ValueError(f"{name}{cloud or ''} are all zero; give at least one point a positive weight")
    return weights / total


def check_share(name: str, value: float) -> None:
    if not isinstance(value, Real) or not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}")


def check_strength(strength: float) -> None:
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must be from 0 to 1, got {strength!r}")
