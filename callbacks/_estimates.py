"""The running estimates of k and of the slicing factor, one for each kind of SW term."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_positive
from sw_lightning.loss import LossRecord
from sw_lightning.theory import DimensionEstimator, Spectrum, essf, estimate_dimension, measured_scaling

UNASSIGNED = ""
"""The kind of an estimate that came from arguments, the batch or format 1. The first term that is found takes it."""


@dataclass
class Estimate:
    effective_dim: float
    ambient_dim: int
    scaling: float
    p: float
    root: bool
    source: str
    due_at: int = 0
    count: int = 0

    @property
    def factor(self) -> float:
        return self.scaling ** (-1 / self.p if self.root else -1)

    def __str__(self) -> str:
        return (
            f"k = {self.effective_dim:.3g} of d = {self.ambient_dim} from {self.source}, with p = {self.p:g} and "
            f"{'the' if self.root else 'no'} root"
        )


@dataclass
class Estimates:
    """What the user fixed, and what has been measured."""

    fixed_k: float | None
    fixed_d: int | None
    fixed_p: float | None
    fixed_root: bool | None
    estimator: DimensionEstimator
    smoothing: float
    max_samples: int

    def reset(self) -> None:
        self.by_kind: dict[str, Estimate] = {}
        self.spectrum: Spectrum | None = None
        self.failed = False
        if self.fixed_k is not None and self.fixed_d is not None:
            p, root = self.convention(None)
            scaling = essf(self.fixed_d, self.fixed_k, p)
            self.by_kind[UNASSIGNED] = Estimate(self.fixed_k, self.fixed_d, scaling, p, root, "the given dimensions")

    @property
    def leading(self) -> Estimate | None:
        """The term that allows the least."""
        return min(self.by_kind.values(), key=lambda estimate: estimate.factor, default=None)

    def convention(self, record: LossRecord | None) -> tuple[float, bool]:
        p, root = (2, False) if record is None else (record.p, record.root)
        return self.fixed_p or p, root if self.fixed_root is None else self.fixed_root

    def is_due(self, kind: str, batches: int) -> bool:
        if kind not in self.by_kind and UNASSIGNED in self.by_kind:
            self.by_kind[kind] = self.by_kind.pop(UNASSIGNED)
        return kind not in self.by_kind or batches >= self.by_kind[kind].due_at

    def refresh(self, kind: str, clouds: Sequence[Tensor], record: LossRecord | None, source: str, due_at: int) -> None:
        """All ranks must call this. Clouds with no spread, or that are not finite, leave the last estimate as it is."""
        device, old = clouds[0].device, self.by_kind.get(kind)
        spectrum = Spectrum(*(group.global_sample(_rows(cloud), self.max_samples) for cloud in clouds))
        if not (k := group.agreed(self.fixed_k or estimate_dimension(spectrum, self.estimator) or 0.0, device)):
            self.failed = True
            return
        count, d = 0 if old is None else old.count, self.fixed_d or spectrum.dim
        k = self.fixed_k or min(d, self._smoothed(old.effective_dim if old and count else None, min(k, d)))
        p, root = self.convention(record)
        scaling = essf(d, k, p)
        if record is not None and record.slicer is not None:
            if (stated := record.slicer.scaling(d, k, p)) is not None:
                check_positive(f"{type(record.slicer).__name__}.scaling()", stated)
                scaling = stated
            else:
                measured = measured_scaling(spectrum, k, record.directions, record.slice_weights, p)
                new = min(measured, 1.0) if measured > scaling else scaling
                scaling = self._smoothed(old.scaling if old and count else None, new)
        self.by_kind[kind] = Estimate(
            float(k), int(d), group.agreed(scaling, device), float(p), root, source, due_at, count + 1
        )
        self.spectrum = spectrum

    def _smoothed(self, old: float | None, new: float) -> float:
        return new if old is None else self.smoothing * old + (1 - self.smoothing) * new


def fixed_clouds(record: LossRecord) -> list[Tensor]:
    """The cloud that takes no gradient, or else both. An untrained network's output is noise of full rank."""
    clouds = [record.x, record.y]
    trained = group.gather_integers([cloud.requires_grad for cloud in clouds], record.x.device)
    return [cloud for cloud, flags in zip(clouds, zip(*trained, strict=True), strict=True) if not any(flags)] or clouds


def _rows(cloud: Tensor) -> Tensor:
    """The clouds of a batch are pooled, each about its own mean."""
    cloud = cloud.detach()
    return cloud if cloud.ndim == 2 else (cloud - cloud.mean(1, keepdim=True)).flatten(0, 1)
