"""Distributional slicing (Nguyen, Ho, Pham and Bui, 2021): optimise a distribution of directions."""

import math

import torch
from torch import Tensor

from sw_lightning._common.checks import check_positive, choose
from sw_lightning._common.numerics import unit
from sw_lightning.slicers._ascent import AscentSlicer, InnerAdam
from sw_lightning.slicers._base import Clouds
from sw_lightning.slicers._sphere import KappaSchedule, sample_power_spherical, sample_von_mises_fisher

_LAWS = {"power": sample_power_spherical, "vmf": sample_von_mises_fisher}


class DSWSlicer(AscentSlicer):
    """``dsw``: directions from a distribution that is optimised at every call.

    Args:
        form: "parametric" ascends the location of a concentrated distribution, from a random start. "original" trains a
            d-by-d layer ``unit(W z + b)`` with Adam. Layer and Adam state persist, and only training mode changes them.
        steps: Parametric: T, so T - 1 ascent steps. Original: the number of Adam steps.
        step_size: Parametric: as for ``MaxSWSlicer``. Original: Adam's rate, with None for the published 5e-4.
        convention: As for ``MaxSWSlicer``.
        law: Parametric: "power" (power spherical) or "vmf" (von Mises-Fisher).
        kappa: Parametric: the concentration. It has a schedule as in ``RPSWSlicer``.
        kappa_end: See ``RPSWSlicer``.
        kappa_steps: See ``RPSWSlicer``.
        penalty: Original: lambda, the weight of the mean absolute cosine between directions.
        betas: Original: Adam's betas.
    """

    def __init__(
        self,
        form: str = "parametric",
        steps: int = 10,
        step_size: float | None = None,
        convention: str = "relative",
        law: str = "power",
        kappa: float = 50.0,
        kappa_end: float | None = None,
        kappa_steps: int | None = None,
        penalty: float = 1.0,
        betas: tuple[float, float] = (0.5, 0.999),
    ) -> None:
        super().__init__(steps, step_size, convention)
        if penalty != 0:
            check_positive("penalty", penalty)
        self.form = choose("form", form, ("parametric", "original"))
        self.law = choose("law", law, _LAWS)
        self.kappa = kappa
        self.kappa_end = kappa_end
        self.kappa_steps = kappa_steps
        self.penalty = penalty
        self.betas = betas
        self._schedule = KappaSchedule(kappa, kappa_end, kappa_steps)
        self._layer: InnerAdam | None = None

    def prepare(self, dim: int) -> None:
        if self.form == "original" and self._layer is None:
            # The last row is the bias.
            self._layer = InnerAdam.starting_at(torch.eye(dim + 1, dim).flatten())

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        return (self._around_location if self.form == "parametric" else self._through_layer)(clouds, num_slices)

    def _around_location(self, clouds: Clouds, num_slices: int) -> Tensor:
        kappa = self._schedule.next(self.training)

        def draw(location: Tensor) -> Tensor:
            return _LAWS[self.law](location.expand(num_slices, -1), kappa, clouds.random.generator)

        location = clouds.uniform_directions(1)
        for _ in range(self.steps - 1):
            location = unit(self._ascend(clouds, location, draw))
        return draw(location)

    def _through_layer(self, clouds: Clouds, num_slices: int) -> Tensor:
        noise = clouds.uniform_directions(num_slices)
        self.prepare(clouds.dim)
        assert self._layer is not None
        if len(self._layer.weights) != (clouds.dim + 1) * clouds.dim:
            raise ValueError(
                f"this DSWSlicer was trained in {math.isqrt(len(self._layer.weights))} dimensions, but the clouds "
                f"have {clouds.dim}; make a new slicer"
            )

        def transform(weights: Tensor) -> Tensor:
            layer = weights.view(-1, clouds.dim)
            return unit(torch.addmm(layer[-1], noise, layer[:-1]))

        def objective(weights: Tensor) -> Tensor:
            directions = transform(weights)
            return self._objective(clouds, directions) - self.penalty * (directions @ directions.T).abs().mean()

        layer = self._layer.copied_to(noise)
        for _ in range(self.steps):
            layer.ascend(clouds.gradient(objective, layer.weights), self.step_size or 5e-4, self.betas)
        if self.training and layer.weights.isfinite().all():
            self._layer = layer
        return transform(layer.weights)

    def get_extra_state(self) -> Tensor:
        """The number of calls, and then any layer's state."""
        layer = [] if self._layer is None else [self._layer.packed()]
        return torch.cat([torch.tensor([self._schedule.calls], dtype=torch.float64), *layer])

    def set_extra_state(self, state: Tensor) -> None:
        self._schedule.calls = int(state[0])
        self._layer = InnerAdam.unpacked(state[1:]) if len(state) > 1 else None
