"""Steps that shift and stretch."""

import torch

from sw_lightning._common.batch import Batch
from sw_lightning._common.gaussians import Matrix, fit_moments
from sw_lightning.maps import Affine
from sw_lightning.stages._problem import Problem

# Fewer rows cannot fix a covariance.
LEAST_STRETCHED_ROWS = 30


def fit_affine(rows: Batch, stretch: bool = True) -> Affine:
    """The map of ``GaussianMap``, for weighted rows too. Without ``stretch`` it is only a shift."""
    moments = fit_moments(rows.source, rows.target, weights=(rows.source_weights, rows.target_weights))
    units = torch.stack([moments.units, moments.units * moments.varies])
    matrix = Matrix(*moments.transport) if stretch else Matrix()
    return Affine(matrix, centres=torch.stack(moments.means), units=units).float()


def gaussian_map(problem: Problem) -> Affine:
    """The linear map that matches means and covariances, and moves rows least."""
    return fit_affine(problem.training)


def mean_shift(problem: Problem) -> Affine:
    """``T(x) = x + m' - m``, for the two clouds' means."""
    source, target = problem.training.means()
    shift = Affine(centres=torch.stack([0 * source, target - source]).float(), units=torch.ones(2))
    shift.name = "mean shift"
    return shift
