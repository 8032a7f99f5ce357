"""The interface that every slicer implements, and its view of the two clouds."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from sw_lightning._common.numerics import full_precision, in_chunks, slices_per_chunk
from sw_lightning._common.random import Draws
from sw_lightning.transport import Matching, largest_slice_gap, line_costs, mean_slice_cost, slice_costs


class Clouds:
    """What a slicer may know about the clouds. The loss builds it; on several ranks it stands for the global batch.

    Attributes:
        dim: d.
        p: The cost's order.
        sizes: The numbers of points (n, m).
        random: Seeded draws in the clouds' dtype and on their device: ``normal(*shape)``, ``uniform(*shape)``,
            ``sphere(count, dim)``, and the underlying ``generator``.
    """

    def __init__(self, x: Tensor, y: Tensor, matching: Matching, generator: torch.Generator | None) -> None:
        self._local = (x, y)
        self._matching = matching
        self._was_read = False
        # What the loss measures, if that is not plain SW. It projects, and gives each slice's cost.
        self._objective: Any = None
        self.dim = x.shape[-1]
        self.p = matching.p
        self.sizes = (x.shape[-2], y.shape[-2])
        self.random = Draws(generator, x.dtype, x.device)

    @property
    def x(self) -> Tensor:
        """The first cloud, detached, shape (n, d). On several ranks, reading it gathers the features."""
        return self._whole(0)

    @property
    def y(self) -> Tensor:
        """The second cloud, detached, shape (m, d)."""
        return self._whole(1)

    @property
    def x_weights(self) -> Tensor | None:
        """Weights of shape (n,) that sum to one, or None for equal weights."""
        return self._weights(0)

    @property
    def y_weights(self) -> Tensor | None:
        """Weights of shape (m,) that sum to one, or None for equal weights."""
        return self._weights(1)

    def class_means(self) -> Tensor | None:
        """The second cloud's mean in each of its classes, shape (classes, d), or None if the loss has no labels."""
        return None

    def uniform_directions(self, count: int) -> Tensor:
        """Independent uniform unit vectors, shape (count, d)."""
        return self.random.sphere(count, self.dim)

    def costs(self, directions: Tensor) -> Tensor:
        """W_p^p (mean cost, no root) along each of ``directions`` (L, d), differentiable in the directions only."""
        return self._costs(self._constant(0), self._constant(1), directions, self._constant_matching())

    def feature_costs(self, features: Tensor) -> Tensor:
        """W_p^p (no root) along each column of ``features`` (n + m, F), whose rows are those of x and then of y."""
        of_x, of_y = features.T.split(self.sizes, dim=1)
        return line_costs(of_x, of_y, self._constant_matching())

    def gradient(self, objective: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
        """The gradient of a scalar ``objective`` at ``point``, also under ``no_grad`` and in validation."""
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            return torch.autograd.grad(objective(point), point)[0]

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw ``count`` rows of each cloud, independently, by weight and with replacement."""
        rows = []
        self._was_read = True
        for side, weights in enumerate((self.x_weights, self.y_weights)):
            levels = self.random.uniform(count)
            if weights is None:
                index = (levels * self.sizes[side]).long()
            else:
                index = torch.searchsorted(weights.cumsum(0), levels.to(weights), right=True)
            rows.append(self._rows(side, index.clamp_max(self.sizes[side] - 1)))
        return rows[0], rows[1]

    def _weights(self, side: int) -> Tensor | None:
        weights = self._matching.b_weights if side else self._matching.a_weights
        return None if weights is None else weights.detach()

    def _constant_matching(self) -> Matching:
        return self._matching._replace(a_weights=self.x_weights, b_weights=self.y_weights)

    def _constant(self, side: int) -> Tensor:
        cloud = self._local[side]
        self._was_read = True
        # Tensors made in inference mode may not enter an autograd graph, which inner ascent builds.
        return cloud.clone() if cloud.is_inference() else cloud.detach()

    def _whole(self, side: int) -> Tensor:
        return self._constant(side)

    def _rows(self, side: int, index: Tensor) -> Tensor:
        return self._local[side].detach()[index]

    def _costs(self, x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
        if (objective := self._objective) is None:
            return slice_costs(x, y, directions, matching)

        def costs_of(part: Tensor) -> Tensor:
            with full_precision(x.device):
                return objective.costs(objective.project(part, x), objective.project(part, y), part, matching)

        return in_chunks(costs_of, directions, slices_per_chunk((x.numel() + y.numel()) // self.dim, x.device))

    def _attached_costs(self, directions: Tensor) -> Tensor:
        return self._costs(*self._local, directions, self._matching)

    def _attached_mean_cost(self, directions: Tensor) -> Tensor:
        if self._objective is not None:
            return Clouds._costs(self, *self._local, directions, self._matching).mean(-1)
        return mean_slice_cost(*self._local, directions, self._matching)

    def _attached_points(self) -> Tensor:
        return torch.cat(self._local)

    def _largest_gap(self, directions: Tensor) -> Tensor:
        return largest_slice_gap(self.x, self.y, directions, self._matching)

    def _divided_by(self, unit: Tensor) -> Self:
        scaled = copy(self)
        scaled._local = (self._local[0] / unit, self._local[1] / unit)
        return scaled


class Slicer(nn.Module):
    """Chooses directions theta_l and weights r_l for the loss ``sum_l r_l W_p^p(theta_l)``.

    Override any of the methods. Left alone, they give uniform directions with equal weights, and no features. A slicer
    sees the global batch on every rank, so it needs no code for several devices. State that must reach checkpoints
    goes in buffers or in ``get_extra_state``.
    """

    __jit_unused_properties__ = ("has_features",)

    @property
    def has_features(self) -> bool:
        """Whether this slicer's class overrides ``features``."""
        return type(self).features is not Slicer.features

    def prepare(self, dim: int) -> None:
        """Build any state whose shape depends on d. A module that knows d calls this once, before any clouds."""

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        """Return unit vectors of shape (L, d). L need not be ``num_slices``.

        Runs under ``no_grad``: the loss treats the result as constant.
        """
        return clouds.uniform_directions(num_slices)

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        """Return the weights r of shape (L,), or None for 1 / L each. Gradients flow through them.

        Args:
            costs: Each slice's W_p^p, shape (L,).
            directions: Shape (L, d).
            clouds: The clouds being compared.
        """
        return None

    def features(self, points: Tensor, clouds: Clouds) -> Tensor | None:
        """Return further, nonlinear slices of shape (n + m, F), or None. The mean of their W_p^p is added to the loss.

        Scale the features to set their weight. Gradients flow through them to the points.

        Args:
            points: The first cloud's rows and then the second's, shape (n + m, d), gathered from all ranks.
            clouds: The clouds being compared.
        """
        return None

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        """Return the factor by which this slicer shrinks SW_p^p (no root) on data of the given dimensions.

        ``ESSFCallback`` divides the rate by it. It is ``essf(d, k, p)`` for uniform directions, and 1 for directions
        inside the data's subspace. With None, the callback measures it from the directions and weights in use.
        """
        return None
