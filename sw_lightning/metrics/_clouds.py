"""Distances between two clouds, as metrics."""

from typing import Any

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import as_tensor, check_count, check_exact_size, check_order
from sw_lightning._common.random import capped_rows, derived_seed
from sw_lightning.loss import Law, is_law, sample_law, sliced_wasserstein
from sw_lightning.metrics._rows import RowsMetric
from sw_lightning.transport import (
    DebiasedDistance,
    covariance_factor,
    debiased_wasserstein,
    exact_wasserstein,
    gaussian_cost,
)


class CloudMetric(RowsMetric):
    _law: Law | None = None

    def update(self, x: Tensor, y: Tensor | Law) -> None:
        """Add rows of shapes (n, d) and (m, d). Either may be empty, and images are flattened.

        If ``y`` is a ``Law``, n rows of it are drawn, with no change to the random state.
        """
        self._law = y if is_law(y) else None
        if self._law is not None:
            x = as_tensor(x).flatten(1)
            y = sample_law(self._law, len(x), x, derived_seed("metric", group.rank(), len(self.x)))
        self._add_rows(x, y)  # type: ignore[arg-type]


class WassersteinDistance(CloudMetric):
    """Exact W_2 (rooted) between all rows seen, or a sample of them. An unconverged solve raises.

    Args:
        max_samples: The most rows of each cloud to use. The sample does not depend on the rows' order or sharding.
    """

    def __init__(self, max_samples: int = 2000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("max_samples", max_samples)
        check_exact_size(max_samples, max_samples, "lower max_samples, or use SlicedWassersteinDistance")
        self.max_samples = max_samples

    def compute(self) -> Tensor:
        return exact_wasserstein(*(cloud[capped_rows(cloud, self.max_samples)] for cloud in self._clouds()))


class DebiasedWassersteinDistance(WassersteinDistance):
    """``debiased_wasserstein`` of all rows seen, or a sample of them. It is squared, and may be negative.

    Args:
        max_samples: The most rows of each cloud to use, half of which are in each exact problem.

    Attributes:
        details: After ``compute``, the ``DebiasedDistance`` with its standard error.
    """

    plot_lower_bound = None  # type: ignore[assignment]
    details: DebiasedDistance

    def compute(self) -> Tensor:
        x, y = self._clouds()
        self.details = debiased_wasserstein(x, y, self.max_samples)
        return x.new_tensor(self.details.value)


class SlicedWassersteinDistance(CloudMetric):
    """SW_p (rooted) between all rows seen, on uniform slices that are the same at every call and on every device.

    A ``Law`` is taken as ``sliced_wasserstein`` takes it. Every rank must then call ``update``, if only with no rows.

    Args:
        num_slices: L.
        p: The cost's order.
        seed: Chooses the slices.
    """

    def __init__(self, num_slices: int = 1000, p: float = 2, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("num_slices", num_slices)
        check_order(p)
        self.num_slices, self.p, self.seed = num_slices, p, seed

    def compute(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        x, y = self._clouds()
        target = y if self._law is None else self._law
        return sliced_wasserstein(x, target, num_slices=self.num_slices, p=self.p, root=True, generator=generator)


class BuresDistance(CloudMetric):
    """W_2 (rooted) between Gaussians with the clouds' means and covariances (divisor n - 1).

    Its square is ``|m - m'|^2 + tr S + tr S' - 2 tr (S^(1/2) S' S^(1/2))^(1/2)``.
    """

    def compute(self) -> Tensor:
        x, y = self._clouds()
        return gaussian_cost(x.mean(0), covariance_factor(x), y.mean(0), covariance_factor(y)).sqrt()
