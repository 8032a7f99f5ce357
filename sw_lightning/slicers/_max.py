"""Slicers that search for the directions of largest cost."""

from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning.slicers._ascent import AscentSlicer
from sw_lightning.slicers._clouds import Clouds


class MaxSWSlicer(AscentSlicer):
    """``maxsw``: one direction, found by gradient ascent from a random start (Deshpande et al., 2019).

    Args:
        steps: T, which counts the start, so T - 1 ascent steps are taken. ``num_slices`` is not used.
        step_size: The ascent's rate. None gives 1 under "relative" and the published 0.1 under "sum".
        convention: "relative" ascends log J, at the same pace for any n and data scale. "sum" ascends
            ``J = (n * mean cost)^(1/p)``, as the authors do.
    """

    def __init__(self, steps: int = 10, step_size: float | None = None, convention: str = "relative") -> None:
        super().__init__(steps, step_size, convention)

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        direction = clouds.uniform_directions(1)
        for _ in range(self.steps - 1):
            direction = unit(self._ascend(clouds, direction))
        return direction

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        return 1.0 if self.steps > 1 else None


class MaxKSWSlicer(AscentSlicer):
    """``maxksw``: K orthonormal directions, ascended together (Dai and Seljak, 2021).

    Args:
        frame_size: K, reduced to d where d is smaller. ``num_slices`` is not used.
        steps: As for ``MaxSWSlicer``.
        step_size: As for ``MaxSWSlicer``.
        convention: As for ``MaxSWSlicer``.
    """

    def __init__(
        self, frame_size: int = 5, steps: int = 10, step_size: float | None = None, convention: str = "relative"
    ) -> None:
        super().__init__(steps, step_size, convention)
        check_count("frame_size", frame_size)
        self.frame_size = frame_size

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        frame = orthonormalise(clouds.random.normal(min(self.frame_size, clouds.dim), clouds.dim))
        for _ in range(self.steps - 1):
            frame = orthonormalise(self._ascend(clouds, frame))
        return frame

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        return 1.0 if self.steps > 1 else None
