"""Steps that need no network. Each is a function from a ``Problem`` to an operation, or to None."""

from sw_lightning._common.batch import Batch, far_values, thinning
from sw_lightning.stages._alike import alike_columns
from sw_lightning.stages._columns import column_maps, normal_scores, rounding, tails
from sw_lightning.stages._covariates import covariates, fit_covariates
from sw_lightning.stages._discrepancy import Discrepancy
from sw_lightning.stages._linear import LEAST_STRETCHED_ROWS, fit_affine, gaussian_map, mean_shift
from sw_lightning.stages._mixture import cluster_gaussians, gaussian_mixture, mixture_of_ranks
from sw_lightning.stages._planes import unlike_planes
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._quantiles import quantiles
from sw_lightning.stages._shares import fit_shares, free_shares
from sw_lightning.stages._sliced import sliced_steps
from sw_lightning.stages._sliced_map import SlicedMap
from sw_lightning.stages._steps import BestOf, Stage, Step, fit_steps, own_stages
from sw_lightning.stages._subspace import k_means, principal_axes, principal_subspace

__all__ = [
    "Batch",
    "BestOf",
    "Discrepancy",
    "Problem",
    "SlicedMap",
    "Stage",
    "column_maps",
    "fit_steps",
    "gaussian_map",
    "gaussian_mixture",
    "mean_shift",
    "normal_scores",
    "sliced_steps",
]
