"""Optimal transport on the line, which every sliced distance ends in, and exact and Gaussian transport.

A solver takes projections of shape (slices, points), returns each row's cost, and overwrites the rows with the
gradient. Slices go through in chunks, so memory does not grow with their number. There are three solvers.

- On CPUs, a vectorised bitonic sort of integer keys is compiled by Numba and runs on torch's threads.
- On NVIDIA GPUs with Triton, one kernel sorts, matches and differentiates unweighted float32 rows of up to 4,096
  points. Other rows use torch's sort.
- Plain torch serves all other devices, ``torch.compile``, second derivatives and gradients to weights.
"""

from sw_lightning._common.checks import MAX_EXACT_PAIRS
from sw_lightning.transport._circle import circle_costs, uniform_circle_costs
from sw_lightning.transport._exact import (
    DebiasedDistance,
    Plan,
    debiased_wasserstein,
    exact_wasserstein,
    optimal_plan,
    wasserstein_bound,
)
from sw_lightning.transport._gaussian import GaussianMap, covariance_factor, gaussian_cost
from sw_lightning.transport._line import (
    line_costs,
    line_costs_and_slopes,
    matched_places,
    ranked,
    sorted_rows,
    wasserstein_1d,
)
from sw_lightning.transport._pairing import pair
from sw_lightning.transport._portable import Matching, cumulative_weights
from sw_lightning.transport._slices import largest_slice_gap, mean_slice_cost, slice_costs
from sw_lightning.transport._unbalanced import unbalanced_costs

__all__ = [
    "DebiasedDistance",
    "GaussianMap",
    "Plan",
    "debiased_wasserstein",
    "exact_wasserstein",
    "optimal_plan",
    "pair",
    "wasserstein_1d",
    "wasserstein_bound",
]
