"""Projection of a cloud with few features. BLAS spends longer on sharing that among threads than on the sums."""

import numpy as np

from sw_lightning.transport._cpu_network import compiled


@compiled
def project_narrow(directions: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` with ``directions @ columns``."""
    for row in range(directions.shape[0]):
        sums = out[row]
        for feature in range(columns.shape[0]):
            factor, column = directions[row, feature], columns[feature]
            for i in range(len(sums)):
                sums[i] = factor * column[i] + sums[i] if feature else factor * column[i]
