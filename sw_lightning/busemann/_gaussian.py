"""The closed form among Gaussians."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sw_lightning._common.numerics import trace_of_root
from sw_lightning.busemann._discrete import speed_from


class Gaussian(NamedTuple):
    """A mean of shape (..., d) and a covariance of shape (..., d, d). Leading dimensions broadcast."""

    mean: Tensor
    covariance: Tensor


def busemann_gaussian(measure: Gaussian, start: Gaussian, end: Gaussian) -> Tensor:
    """``(-<m_1 - m_0, m - m_0> + tr(C_0 S) - tr (C^(1/2) S C_0 S C^(1/2))^(1/2)) / k``.

    ``measure`` is N(m, C), and I + S is the optimal map from ``start``, whose covariance C_0 must be invertible, to
    ``end``. They must define a ray: see ``is_gaussian_ray``.
    """
    (mean, covariance) = measure
    (m0, c0) = start
    (m1, c1) = end
    if not is_gaussian_ray(start, end):
        raise ValueError("this geodesic is no ray, since it contracts some direction; widen the end's covariance")
    stretch = _stretch(c0, c1)
    velocity = stretch @ torch.linalg.cholesky(c0)
    speed = speed_from((m1 - m0).square().sum(-1) + velocity.square().sum((-2, -1)))
    overlap = trace_of_root(velocity.mT @ covariance @ velocity)
    return (-torch.linalg.vecdot(m1 - m0, mean - m0) + (c0 * stretch).sum((-2, -1)) - overlap) / speed


def gaussian_geodesic(start: Gaussian, end: Gaussian, t: float) -> Gaussian:
    """``N(m_0 + t (m_1 - m_0), (I + t S) C_0 (I + t S))``. Past t = 1 it is a geodesic only along a ray."""
    (m0, c0) = start
    (m1, c1) = end
    transport = _identity(c0) + t * _stretch(c0, c1)
    return Gaussian(m0 + t * (m1 - m0), transport @ c0 @ transport)


def is_gaussian_ray(start: Gaussian, end: Gaussian) -> bool:
    """Whether the geodesic extends for ever, which it does when S is positive semi-definite."""
    stretches = torch.linalg.eigvalsh(_stretch(start[1], end[1]).detach())
    return bool((stretches >= -(torch.finfo(stretches.dtype).eps ** 0.5) * (1 + stretches[..., -1:].abs())).all())


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _stretch(start: Tensor, end: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(start)
    if failed.any():
        raise ValueError("the start's covariance must be positive definite; add a small multiple of the identity")
    inverse = torch.linalg.inv(factor)
    return inverse.mT @ _SymmetricRoot.apply(factor.mT @ end @ factor) @ inverse - _identity(start)


class _SymmetricRoot(torch.autograd.Function):
    """Differentiating the eigenvectors would give NaN at repeated eigenvalues, where the root itself is smooth."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        values, axes = torch.linalg.eigh(matrix)
        roots = values.clamp_min(0).sqrt()
        ctx.save_for_backward(roots, axes)
        return (axes * roots[..., None, :]) @ axes.mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        roots, axes = ctx.saved_tensors
        return axes @ (axes.mT @ upstream @ axes / (roots[..., None] + roots[..., None, :])) @ axes.mT
