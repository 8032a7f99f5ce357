"""Distances between two sets of rows, as torchmetrics classes."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import (
    as_tensor,
    check_clouds,
    check_count,
    check_exact_size,
    check_finite,
    check_order,
    choose,
    encode_labels,
)
from sw_lightning._common.numerics import widest_float
from sw_lightning._common.random import capped_rows, derived_seed
from sw_lightning.labelled import METHODS, dataset_distance
from sw_lightning.loss import FeatureEncoder, Frozen, Law, is_law, sample_law, sliced_wasserstein
from sw_lightning.transport import (
    DebiasedDistance,
    covariance_factor,
    debiased_wasserstein,
    exact_wasserstein,
    gaussian_cost,
)


class RowsMetric(Metric):
    """Collects two clouds. Rows are stored flat, so that a rank that saw none still has a state of the right shape."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    x: list[Tensor]
    y: list[Tensor]
    width: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("x", [], dist_reduce_fx="cat")
        self.add_state("y", [], dist_reduce_fx="cat")
        self.add_state("width", torch.tensor(0), dist_reduce_fx="max")

    def _add_rows(self, x: Tensor, y: Tensor) -> None:
        x, y = (rows.flatten(1) if rows.ndim > 2 else rows for rows in (as_tensor(x), as_tensor(y)))
        check_clouds(x, y, allow_empty=True)
        if int(self.width) not in (0, x.shape[1]):
            raise ValueError(f"this batch has {x.shape[1]} features and earlier ones {int(self.width)}; call reset()")
        self.width = torch.full_like(self.width, x.shape[1])
        for state, rows in ((self.x, x), (self.y, y)):
            state.append(rows.detach().to(self.device, widest_float(self.device), copy=True).flatten())

    def _list_dtypes(self) -> dict[str, torch.dtype]:
        return dict.fromkeys("xy", widest_float(self.device))

    def sync(self, *args: Any, **kwargs: Any) -> None:
        for name, dtype in self._list_dtypes().items():
            if isinstance(state := getattr(self, name), list) and not state:
                state.append(torch.empty(0, dtype=dtype, device=self.device))
        super().sync(*args, **kwargs)

    def _clouds(self) -> tuple[Tensor, Tensor]:
        if not self.width:
            raise ValueError(f"{type(self).__name__} has no samples; call update() before compute()")
        x, y = (dim_zero_cat(state).view(-1, int(self.width)) for state in (self.x, self.y))
        check_clouds(x, y)
        check_finite("x", x)
        check_finite("y", y)
        return x, y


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
        features: A frozen encoder, as ``SlicedFeatureLoss`` takes one. Its features, averaged over their places and not
            whitened, are then the rows.
    """

    def __init__(
        self, num_slices: int = 1000, p: float = 2, seed: int = 0, features: FeatureEncoder | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._encoder = None if features is None else Frozen(features)
        check_count("num_slices", num_slices)
        check_order(p)
        self.num_slices = num_slices
        self.p = p
        self.seed = seed

    def _add_rows(self, x: Tensor, y: Tensor) -> None:
        if self._encoder is not None:
            if self._law is not None:
                raise ValueError("features= needs real inputs to encode; give rows in place of the distribution")
            x, y = self._encoder.rows(torch.cat([as_tensor(x), as_tensor(y)]).to(self.device)).split([len(x), len(y)])
        super()._add_rows(x, y)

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


class DatasetDistance(RowsMetric):
    """``dataset_distance`` (rooted) between all labelled rows seen, on the same slices at every call.

    Args:
        method: As for ``dataset_distance``.
        num_slices: L.
        seed: Chooses the slices.
    """

    x_labels: list[Tensor]
    y_labels: list[Tensor]

    def __init__(self, method: str = "swb1dg", num_slices: int = 1000, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.method = choose("method", method, METHODS)
        self.num_slices = num_slices
        self.seed = seed
        self.add_state("x_labels", [], dist_reduce_fx="cat")
        self.add_state("y_labels", [], dist_reduce_fx="cat")

    def update(self, x1: Tensor, labels1: Any, x2: Tensor, labels2: Any) -> None:
        """Add rows of shapes (n, d) and (m, d), with one label of any kind for each."""
        encoded = [encode_labels("labels1", labels1, len(x1)), encode_labels("labels2", labels2, len(x2))]
        self._add_rows(x1, x2)
        for state, (codes, names) in zip((self.x_labels, self.y_labels), encoded, strict=True):
            # A hash gives a label the same number in every batch and on every rank.
            keys = [
                derived_seed(str(int(name) if isinstance(name, float) and name % 1 == 0 else name)) for name in names
            ]
            state.append(torch.tensor(keys, dtype=torch.int64)[codes].to(self.device))

    def _list_dtypes(self) -> dict[str, torch.dtype]:
        return {**super()._list_dtypes(), "x_labels": torch.int64, "y_labels": torch.int64}

    def compute(self) -> Tensor:
        x, y = self._clouds()
        return dataset_distance(
            x,
            dim_zero_cat(self.x_labels),
            y,
            dim_zero_cat(self.y_labels),
            method=self.method,
            num_slices=self.num_slices,
            generator=torch.Generator().manual_seed(self.seed),
        )
