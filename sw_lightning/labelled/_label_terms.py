"""How each sliced distance turns a labelled point into a number: ``a <theta, x> + b Q(class of x)``."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.numerics import gaussian_spread, orthonormalise, trace_of_root, widest_float
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.labelled._sets import LabelledSet
from sw_lightning.transport import sorted_rows

_ITERATIONS = 10
# Keeps the iteration at full rank when the data has fewer dimensions than are asked for.
_RIDGE = 1e-4


def principal_coordinates(clouds: Sequence[Tensor], dim: int) -> list[Tensor]:
    """The clouds in the leading principal axes of their union, or as they are if they have no more than ``dim``.

    Orthogonal iteration from a fixed start depends on the pooled covariance alone. So, unlike a randomised SVD, it is
    blind to the order of rows and of sets, copies no data, and can be differentiated.
    """
    if clouds[0].shape[1] <= dim:
        return list(clouds)
    centre = torch.stack([cloud.sum(0) for cloud in clouds]).sum(0) / sum(map(len, clouds))
    axes = orthonormalise(torch.randn(dim, len(centre), generator=derived_generator("axes")).to(centre))
    for _ in range(_ITERATIONS):
        scores = [cloud @ axes.T - axes @ centre for cloud in clouds]
        parts = [s.T @ cloud - s.sum(0)[:, None] * centre for s, cloud in zip(scores, clouds, strict=True)]
        pulled = torch.stack(parts).sum(0)
        axes = orthonormalise(pulled / pulled.abs().amax().clamp_min(1e-30) + _RIDGE * axes)
    return [cloud @ axes.T - axes @ centre for cloud in clouds]


class LabelTerm(Protocol):
    def draw(self, draws: Draws, count: int) -> list[Tensor]:
        """The slices' parameters besides their directions, one row for each slice."""

    def place(self, index: int, projections: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """The numbers of set ``index``, from its projections grouped by class. Both have shape (slices, n)."""


def _mixed(labelled: LabelledSet, projections: Tensor, feature_weights: Tensor, class_terms: Tensor) -> Tensor:
    return class_terms.to(projections.dtype).index_select(1, labelled.classes).addcmul_(projections, feature_weights)


class LineBusemann:
    """SWB1DG: Q is the Busemann function of the projected class, along a ray of Gaussians from the Dirac at 0."""

    def __init__(self, sets: Sequence[LabelledSet]) -> None:
        self._sets = sets

    def draw(self, draws: Draws, count: int) -> list[Tensor]:
        return [draws.sphere(count, 2), 2 * draws.uniform(count, 1) - 1]

    def place(self, index: int, projections: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        (mix, end_mean) = parameters
        labelled = self._sets[index]
        end_std = (1 - end_mean.square()).sqrt()

        def busemann(classes: Tensor) -> Tensor:
            return -end_mean * classes.mean(2) - end_std * gaussian_spread(sorted_rows(classes))

        return _mixed(labelled, projections, mix[:, :1], mix[:, 1:] * labelled.per_class(busemann, projections))


class GaussianBusemann:
    """SWBG: Q is the Busemann function of the class's Gaussian, along a ray from N(0, I), less a shared constant."""

    def __init__(self, sets: Sequence[LabelledSet], reduced_dim: int) -> None:
        self._sets = sets
        self._moments = []
        for labelled, reduced in zip(sets, principal_coordinates([s.points for s in sets], reduced_dim), strict=True):
            grouped = reduced[labelled.order].T.to(widest_float(reduced.device))
            means = labelled.per_class(lambda classes: classes.mean(2), grouped)
            covariances = labelled.per_class(
                lambda classes: torch.einsum("icn,jcn->icj", classes, classes) / classes.shape[2],
                grouped - means[:, labelled.classes],
            )
            self._moments.append((means, covariances.transpose(0, 1)))
        self._dim = len(self._moments[0][0])

    def draw(self, draws: Draws, count: int) -> list[Tensor]:
        mix, end_mean, sizes = (draws.sphere(count, dim) for dim in (2, self._dim, self._dim))
        # S = P diag P' enters only through the eigenvalues of S C S, so its last factor can be dropped.
        stretch = orthonormalise(draws.normal(count, self._dim, self._dim)) * sizes.abs()[:, :, None]
        return [mix, end_mean / math.sqrt(2), stretch / math.sqrt(2)]

    def place(self, index: int, projections: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        means, covariances = self._moments[index]
        mix = parameters[0]
        end_mean = parameters[1].to(means)
        stretch = parameters[2].to(means)[:, None]
        busemann = -end_mean @ means - trace_of_root(stretch @ covariances @ stretch.mT)
        return _mixed(self._sets[index], projections, mix[:, :1], mix[:, 1:] * busemann)


class Moments:
    """SOTDD: Q mixes the projected class's raw moments, of zero-truncated Poisson orders, over their factorials."""

    def __init__(self, sets: Sequence[LabelledSet], rates: Sequence[float], clamp: float | None) -> None:
        self._sets = sets
        self._rates = np.array(rates, float)
        self._clamp = clamp

    def draw(self, draws: Draws, count: int) -> list[Tensor]:
        rng = draws.numpy()
        mix = draws.sphere(count, len(self._rates) + 1)
        # What is left of a Poisson process after its first event, given that it has one.
        left = self._rates + np.log(rng.uniform(np.exp(-self._rates), 1, (count, len(self._rates))))
        orders = 1 + rng.poisson(np.maximum(left, 0))
        by_order = mix.new_zeros(count, orders.max() + 1)
        return [mix[:, :1], by_order.scatter_add_(1, torch.from_numpy(orders).to(mix.device), mix[:, 1:])]

    def place(self, index: int, projections: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        # High powers overflow float32.
        values, feature_weights, by_order = (t.to(widest_float(t.device)) for t in (projections, *parameters))
        if self._clamp is not None:
            values = values.clamp(-self._clamp, self._clamp)
        labelled = self._sets[index]
        series = _TaylorSeries.apply(values, by_order)
        return _mixed(labelled, values, feature_weights, labelled.per_class(lambda c: c.mean(2), series))


class _TaylorSeries(torch.autograd.Function):
    """``sum_m c_m z^m / m!`` for each row. Its derivative is the same series, shifted, so no power has to be kept."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, coefficients: Tensor) -> Tensor:
        ctx.save_for_backward(values, coefficients)
        series = torch.zeros_like(values)
        for order in reversed(range(coefficients.shape[1])):  # Horner's rule
            torch.addcmul(coefficients[:, order, None], series, values, value=1 / (order + 1), out=series)
        return series

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        values, coefficients = ctx.saved_tensors
        return upstream * _TaylorSeries.apply(values, coefficients[:, 1:]), None
