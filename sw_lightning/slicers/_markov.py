"""Markovian slicers (Nguyen, Ren and Ho, 2023): every state of several chains is a slice."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.numerics import unit
from sw_lightning.slicers._ascent import AscentSlicer
from sw_lightning.slicers._base import Clouds
from sw_lightning.slicers._sphere import check_kappa, orthogonal_directions, sample_von_mises_fisher
from sw_lightning.slicers._uniform import UniformSlicer


def _kept_states(steps: int, burn_in: int, thinning: int) -> range:
    check_count("steps", steps)
    check_count("burn_in", burn_in, 0)
    check_count("thinning", thinning)
    if burn_in >= steps:
        raise ValueError(f"burn_in={burn_in} leaves none of steps={steps} states; make it smaller")
    return range(burn_in, steps, thinning)


def _run_chains(clouds: Clouds, num_slices: int, kept: range, transition: Callable[[Tensor], Tensor]) -> Tensor:
    """Run enough chains to keep at least ``num_slices`` states, which are returned in order of time."""
    states = [clouds.uniform_directions(math.ceil(num_slices / len(kept)))]
    for _ in range(kept[-1]):
        states.append(transition(states[-1]))
    return torch.cat([states[time] for time in kept])


class OMSWSlicer(UniformSlicer):
    """``omsw``: each state is uniform among the directions orthogonal to the one before.

    Args:
        steps: T, the states in a chain, the uniform start included. There are ``num_slices / T`` chains, rounded up.
        burn_in: The first states to leave out. More chains make up for them.
        thinning: Keep every so many states.
    """

    def __init__(self, steps: int = 5, burn_in: int = 0, thinning: int = 1) -> None:
        super().__init__()
        self.steps = steps
        self.burn_in = burn_in
        self.thinning = thinning
        self._kept = _kept_states(steps, burn_in, thinning)

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        def transition(state: Tensor) -> Tensor:
            if clouds.dim == 1:
                return state
            return orthogonal_directions(state, clouds.random)

        return _run_chains(clouds, num_slices, self._kept, transition)


class RMSWSlicer(UniformSlicer):
    """``rmsw``: each state is a von Mises-Fisher draw, of concentration ``kappa``, around the one before.

    The other arguments are as for ``OMSWSlicer``.
    """

    def __init__(self, steps: int = 5, kappa: float = 50.0, burn_in: int = 0, thinning: int = 1) -> None:
        super().__init__()
        check_kappa(kappa)
        self.steps = steps
        self.kappa = kappa
        self.burn_in = burn_in
        self.thinning = thinning
        self._kept = _kept_states(steps, burn_in, thinning)

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        def transition(state: Tensor) -> Tensor:
            return sample_von_mises_fisher(state, self.kappa, clouds.random.generator)

        return _run_chains(clouds, num_slices, self._kept, transition)


class IMSWSlicer(AscentSlicer):
    """``imsw``: each state is one ascent step from the one before.

    ``step_size`` and ``convention`` are as for ``MaxSWSlicer``, and the other arguments as for ``OMSWSlicer``.
    """

    def __init__(
        self,
        steps: int = 5,
        step_size: float | None = None,
        convention: str = "relative",
        burn_in: int = 0,
        thinning: int = 1,
    ) -> None:
        super().__init__(steps, step_size, convention)
        self.burn_in = burn_in
        self.thinning = thinning
        self._kept = _kept_states(steps, burn_in, thinning)

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        return _run_chains(clouds, num_slices, self._kept, lambda state: self._transition(clouds, state))

    def _transition(self, clouds: Clouds, state: Tensor) -> Tensor:
        return unit(self._ascend(clouds, state))


class VIMSWSlicer(IMSWSlicer):
    """``vimsw``: each state is a von Mises-Fisher draw, of concentration ``kappa``, around the ``imsw`` step."""

    def __init__(
        self,
        steps: int = 5,
        kappa: float = 50.0,
        step_size: float | None = None,
        convention: str = "relative",
        burn_in: int = 0,
        thinning: int = 1,
    ) -> None:
        super().__init__(steps, step_size, convention, burn_in, thinning)
        check_kappa(kappa)
        self.kappa = kappa

    def _transition(self, clouds: Clouds, state: Tensor) -> Tensor:
        return sample_von_mises_fisher(super()._transition(clouds, state), self.kappa, clouds.random.generator)
