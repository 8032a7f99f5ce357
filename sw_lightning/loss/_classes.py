"""Clouds whose rows meet only rows of their own class."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, checked_labels
from sw_lightning._common.numerics import full_precision, in_chunks, slices_per_chunk, widest_float
from sw_lightning.slicers import Clouds
from sw_lightning.transport import Matching


class ClassClouds(Clouds):
    """The whole of ``clouds`` on every rank, weighted so that each class has the same mass in both.

    Sorting by class and then by value lines up each class with itself, so all classes are solved at once, with no
    padding. A class's mass is the mean of its two proportions. One that either cloud lacks has none.
    """

    def __init__(self, clouds: Clouds, x_labels: Array | None, y_labels: Array | None, is_sharded: bool) -> None:
        x, y = clouds._attached_points().split(clouds.sizes) if is_sharded else clouds._local
        labels = [checked_labels(*side) for side in zip("xy", (x_labels, y_labels), clouds._local, strict=True)]
        labels = list(map(group.gather_rows, labels)) if is_sharded else labels
        names, classes = torch.cat(labels).unique(return_inverse=True)
        self._classes = classes.split(clouds.sizes)
        dtype = widest_float(x.device)
        weights = [
            torch.ones_like(own, dtype=dtype) / len(own) if given is None else given.to(dtype)
            for own, given in zip(self._classes, clouds._matching[1:3], strict=True)
        ]
        masses = [
            one.new_zeros(len(names)).index_add(0, own, one) for own, one in zip(self._classes, weights, strict=True)
        ]
        common = (masses[0] + masses[1]) * (masses[0] * masses[1] > 0)
        common = common / common.sum().clamp_min(1e-30)
        self._masses = [
            one * (common / mass.clamp_min(1e-30))[own]
            for one, mass, own in zip(weights, masses, self._classes, strict=True)
        ]
        super().__init__(x, y, clouds._matching, None)
        self.random = clouds.random

    def class_means(self) -> Tensor:
        names, classes = self._classes[1].unique(return_inverse=True)
        members = one_hot(classes, len(names)).T.to(self.y)
        return members @ self.y / members.sum(1, keepdim=True)

    def _costs(self, x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
        def costs_of(part: Tensor) -> Tensor:
            with full_precision(x.device):
                return self._line_costs(part @ x.T, part @ y.T)

        return in_chunks(costs_of, directions, slices_per_chunk(4 * sum(self.sizes), x.device))

    def _attached_mean_cost(self, directions: Tensor) -> Tensor:
        return self._attached_costs(directions).mean()

    def feature_costs(self, features: Tensor) -> Tensor:
        return self._line_costs(*features.T.split(self.sizes, dim=1))

    def _line_costs(self, *lines: Tensor) -> Tensor:
        orders = []
        for line, classes in zip(lines, self._classes, strict=True):
            by_value = line.detach().argsort(1)
            orders.append(by_value.gather(1, classes[by_value].argsort(dim=1, stable=True)))
        ends = [mass[order].cumsum(1) for mass, order in zip(self._masses, orders, strict=True)]
        levels = torch.cat(ends, 1).sort(1).values
        steps = levels.diff(dim=1, prepend=torch.zeros_like(levels[:, :1]))
        middles = (levels - steps / 2).detach()
        a, b = (
            order.gather(1, torch.searchsorted(end.detach(), middles).clamp_max(order.shape[1] - 1))
            for order, end in zip(orders, ends, strict=True)
        )
        # Rounding leaves slivers of mass across the classes' borders.
        gaps = (lines[0].gather(1, a) - lines[1].gather(1, b)) * (self._classes[0][a] == self._classes[1][b])
        return (steps.to(gaps.dtype) * gaps.abs() ** self.p).sum(1)
