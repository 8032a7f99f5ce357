"""Distributional slicing (Nguyen, Ho, Pham and Bui, 2021): optimise a law of directions."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from sw_lightning._checks import check_positive, choose
from sw_lightning._numerics import unit
from sw_lightning.slicers._ascent import AscentSlicer
from sw_lightning.slicers._clouds import Clouds
from sw_lightning.slicers._kappa_schedule import KappaSchedule
from sw_lightning.slicers._sphere import sample_power_spherical, sample_von_mises_fisher

_LAWS = {"power": sample_power_spherical, "vmf": sample_von_mises_fisher}


class DSWSlicer(AscentSlicer):
    """``dsw``: directions from a law that is optimised at every call.

    Args:
        form: "parametric" ascends the location of a concentrated law, from a random start. "original" trains a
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
        self.kappa, self.kappa_end, self.kappa_steps = kappa, kappa_end, kappa_steps
        self.penalty, self.betas = penalty, betas
        self._schedule = KappaSchedule(kappa, kappa_end, kappa_steps)
        # Not parameters, or the user's optimiser and DDP would take them over.
        self._state: dict[str, Tensor] = {}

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
        state = self._working_state(clouds)

        def transform(layer: Tensor) -> Tensor:
            return unit(torch.addmm(layer[-1], noise, layer[:-1]))

        def objective(layer: Tensor) -> Tensor:
            directions = transform(layer)
            return self._objective(clouds, directions) - self.penalty * (directions @ directions.T).abs().mean()

        for _ in range(self.steps):
            adam(
                [state["layer"]],
                [clouds.gradient(objective, state["layer"])],
                [state["mean"]],
                [state["square"]],
                [],
                [state["step"]],
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=self.step_size or 5e-4,
                weight_decay=0.0,
                eps=1e-8,
                maximize=True,
            )
        if self.training and state["layer"].isfinite().all():
            self._state = state
        return transform(state["layer"])

    def _working_state(self, clouds: Clouds) -> dict[str, Tensor]:
        """A copy of the state on the clouds' device. The layer's last row is its bias, and it starts as identity."""
        layer = torch.eye(clouds.dim + 1, clouds.dim, dtype=clouds.random.dtype, device=clouds.random.device)
        if not self._state:
            return {"layer": layer, "mean": 0 * layer, "square": 0 * layer, "step": torch.zeros(())}
        if self._state["layer"].shape != layer.shape:
            raise ValueError(
                f"this DSWSlicer was trained in {self._state['layer'].shape[1]} dimensions, but the clouds have "
                f"{clouds.dim}; make a new slicer"
            )
        return {
            name: value.to("cpu" if name == "step" else layer.device, layer.dtype, copy=True)
            for name, value in self._state.items()
        }

    def get_extra_state(self) -> dict[str, Any]:
        return {"calls": self._schedule.calls, "adam": dict(self._state)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._schedule.calls, self._state = state["calls"], dict(state["adam"])
