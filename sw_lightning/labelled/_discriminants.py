"""The directions that part a set's classes."""

import torch
from torch import Tensor

from sw_lightning._common.numerics import host_double
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.labelled._sets import LabelledSet


def discriminants(labelled: LabelledSet, most_rows: int = 4000) -> Tensor:
    """Fisher's, of shape (at most classes - 1, d), along which a class has a variance of about 1.

    The covariance within classes gets its mean variance added, since few rows leave most directions looking empty.
    """
    if len(labelled.sizes) < 2:
        raise ValueError("the target has one class, so no direction parts its classes; check its labels")
    rows, codes = host_double(labelled.points), labelled.codes.cpu()
    means = rows.new_zeros(len(labelled.sizes), rows.shape[1]).index_add_(0, codes, rows) / codes.bincount()[:, None]
    within = sample_rows(rows - means[codes], most_rows, derived_generator("discriminants"))
    within /= len(within) ** 0.5
    gaps = means - means.mean(0)
    ridge = within.square().sum().item() / min(within.shape) or gaps.square().mean().item() or 1.0
    if len(within) < within.shape[1]:  # Woodbury's identity needs no matrix of d by d
        inner = within @ within.T + ridge * torch.eye(len(within))
        solved = (gaps - torch.linalg.solve(inner, within @ gaps.T).T @ within) / ridge
    else:
        solved = torch.linalg.solve(within.T @ within + ridge * torch.eye(rows.shape[1]), gaps.T).T
    _, sizes, span = torch.linalg.svd(solved, full_matrices=False)
    span = span[: max(1, int((sizes > 1e-6 * sizes[0]).sum()))]
    inside = within @ span.T
    variances, turn = torch.linalg.eigh(inside.T @ inside)
    return (
        ((turn / (variances.clamp_min(0) + 1e-3 * ridge).sqrt()).T @ span)
        .to(labelled.points.dtype)
        .to(labelled.points.device)
    )
