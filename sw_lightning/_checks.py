"""Argument checks shared by the public entry points."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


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


def as_tensor(values: Any) -> Tensor:
    """View an array as a tensor. Torch refuses reversed views and warns of read-only ones, so those are copied."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Half precision cannot tell neighbouring projections apart, so float32 is the least that is used."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def check_clouds(x: Tensor, y: Tensor, allow_empty: bool = False) -> None:
    for name, cloud in (("x", x), ("y", y)):
        if cloud.ndim != 2 or cloud.shape[1] == 0:
            raise ValueError(
                f"{name} must have shape (points, features), got {tuple(cloud.shape)}; "
                f"use {name}.flatten(1) for images or {name}[:, None] for scalars"
            )
        if cloud.shape[0] == 0 and not allow_empty:
            raise ValueError(f"{name} is empty, with shape {tuple(cloud.shape)}; a cloud needs at least one point")
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"x has {x.shape[1]} features and y has {y.shape[1]}; both clouds need the same dimension")
    if x.device != y.device:
        raise ValueError(f"x is on {x.device} and y is on {y.device}; move both to one device")


def check_finite(name: str, points: Tensor) -> None:
    bad_rows = ~points.isfinite().reshape(len(points), -1).all(1)
    if bad_rows.any():
        raise ValueError(
            f"{name} has NaN or infinite values in {int(bad_rows.sum())} of {len(points)} rows, "
            f"first in row {int(bad_rows.nonzero()[0])} (counted from 0); remove or fill them"
        )


def as_points(name: str, values: Any) -> Tensor:
    """Return finite, floating-point rows of shape (points, features). Images are flattened."""
    points = as_tensor(values)
    if points.ndim < 2 or points.numel() == 0:
        raise ValueError(f"{name} must have shape (points, features) and not be empty, got {tuple(points.shape)}")
    points = points.flatten(1).to(working_dtype(points))
    # A finite sum clears every entry at once, with no mask as large as the data.
    if not points.sum().isfinite():
        check_finite(name, points)
    return points


def as_weights(name: str, weights: Any, count: int, device: torch.device) -> Tensor:
    """Return one non-negative weight per point, in the widest float type of the device, not yet normalised."""
    weights = as_tensor(weights).to(device=device, dtype=widest_float(device))
    if weights.shape != (count,):
        raise ValueError(f"{name} has shape {tuple(weights.shape)}; give one weight per point, shape ({count},)")
    if count and not torch.compiler.is_compiling():
        low, high = weights.detach().aminmax()
        if not 0 <= low.item() <= high.item() < math.inf:
            index = int((~(weights.isfinite() & (weights >= 0))).nonzero()[0])
            raise ValueError(f"{name}[{index}] is {weights[index].item()}; weights must be finite and not negative")
    return weights


def normalised_weights(name: str, weights: Any, count: int, device: torch.device) -> Tensor | None:
    """Return checked weights that sum to one. None stands for equal weights."""
    if weights is None:
        return None
    weights = as_weights(name, weights, count, device)
    total = weights.sum()
    if not torch.compiler.is_compiling() and total.item() == 0:
        raise ValueError(f"{name} are all zero; give at least one point a positive weight")
    return weights / total


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
