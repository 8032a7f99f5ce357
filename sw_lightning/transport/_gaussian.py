"""Optimal transport between Gaussians, from factors F of their covariances S = F'F."""

import torch
from torch import Tensor


def covariance_factor(points: Tensor) -> Tensor:
    """F of shape (min(n, d), d) such that F'F is the covariance of ``points`` (n, d), with divisor n - 1."""
    factor = (points - points.mean(0)) / max(1, len(points) - 1) ** 0.5
    # QR has no gradient at deficient rank, so a differentiated factor stays as tall as it is.
    return factor if factor.requires_grad or len(factor) <= factor.shape[1] else torch.linalg.qr(factor, mode="r").R


def gaussian_cost(mean: Tensor, factor: Tensor, other_mean: Tensor, other_factor: Tensor) -> Tensor:
    """W_2^2 (no root) between two Gaussians, each given by its mean (d,) and its ``covariance_factor``."""
    # tr (S^(1/2) S' S^(1/2))^(1/2) is the sum of the singular values of F F'^T, so no matrix root is needed.
    overlap = torch.linalg.svdvals(factor @ other_factor.T).sum()
    traces = factor.square().sum() + other_factor.square().sum()
    spread = traces - 2 * overlap
    is_rounding = spread <= 64 * torch.finfo(spread.dtype).eps * traces
    return (mean - other_mean).square().sum() + torch.where(is_rounding, 0.0, spread)
