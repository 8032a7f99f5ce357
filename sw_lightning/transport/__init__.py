"""Optimal transport on the line, which every sliced distance ends in, and exact transport for evaluation."""

from sw_lightning.transport._exact import MAX_EXACT_PAIRS, exact_wasserstein
from sw_lightning.transport._line import wasserstein_1d

__all__ = ["MAX_EXACT_PAIRS", "exact_wasserstein", "wasserstein_1d"]
