"""The closed-form map between Gaussians, as a baseline."""

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds
from sw_lightning._common.gaussians import SymmetricMap, fit_moments
from sw_lightning._common.numerics import host_double
from sw_lightning.files import matched_clouds


class GaussianMap:
    """The optimal map between Gaussians with two clouds' moments: ``T(x) = m' + A (x - m)``.

    ``A = S^(-1/2) (S^(1/2) S' S^(1/2))^(1/2) S^(-1/2)``. Correlations are shrunk by at least 1%, and by more where rows
    are few. If one column's spread is over 30 times another's, the map is optimal in units that bring that ratio
    under 30. Past 1,024 columns, covariances are kept along 512 principal axes and as one variance for the rest.
    With at least 20 rows, and under 40 for each column, A's eigenvalues are drawn together as far as five-fold
    cross-validation finds their spread to be noise.

    Args:
        source: Shape (n, d). DataFrames are read as their files would be, and are matched by name.
        target: Shape (m, d).

    Raises:
        ValueError: If the clouds are empty, not finite, or differ in d.
    """

    def __init__(self, source: Array, target: Array) -> None:
        self._schema, clouds = matched_clouds(source=source, target=target)
        source, target = (cloud.cpu() for cloud in clouds)
        check_clouds(source, target)
        self._moments = fit_moments(source, target)
        self._matrix = SymmetricMap(source.shape[1]).double()
        self._matrix.assign(self._moments.transport)

    def __call__(self, rows: Array) -> Tensor:
        """Map rows (n, d). The result has their dtype and device, the source's order of columns, and no gradient."""
        rows, (units, (start, end), _, varies, _) = as_points("rows", self._schema.rows(rows)), self._moments
        if rows.shape[1] != len(units):
            raise ValueError(f"the rows have {rows.shape[1]} features, and the map was fitted to {len(units)}")
        moved = torch.addcmul(end, self._matrix((host_double(rows) - start) / units), units * varies)
        return moved.to(rows.dtype).to(rows.device)
