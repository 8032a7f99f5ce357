"""What ``ESSFCallback`` looks at, and the estimates of k that it keeps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_positive
from sw_lightning._common.random import derived_seed
from sw_lightning.callbacks._terms import Term
from sw_lightning.loss import LossRecord, SlicedWassersteinLoss
from sw_lightning.theory import DimensionEstimator, Spectrum, essf, estimate_dimension, measured_scaling

Samples = Callable[[Any], Any] | str | int


def held_losses(model: nn.Module, chosen: SlicedWassersteinLoss | str | None) -> list[SlicedWassersteinLoss]:
    if isinstance(chosen, SlicedWassersteinLoss):
        return [chosen]
    found = {name: module for name, module in model.named_modules() if isinstance(module, SlicedWassersteinLoss)}
    if chosen is not None and chosen not in found:
        raise ValueError(f"loss={chosen!r} is no SlicedWassersteinLoss of the model, which holds {list(found)}")
    return list(found.values()) if chosen is None else [found[chosen]]


def find_samples(batch: Any, chosen: Samples | None, width: int | None) -> dict[str, Tensor]:
    """The clouds to estimate k from, flattened, by a description of where each was found.

    There are none if they come from a loader that a ``CombinedLoader`` has spent, and so has replaced by None.
    """
    try:
        return _samples(batch, chosen, width)
    except (ValueError, TypeError, AttributeError):
        parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
        if any(part is None for part in parts):
            return {}
        raise


def _samples(batch: Any, chosen: Samples | None, width: int | None) -> dict[str, Tensor]:
    if callable(chosen):
        found = dict(_tensors(chosen(batch), "samples(batch)"))
    elif chosen is not None:
        try:
            found = dict(_tensors(batch[chosen], f"batch[{chosen!r}]"))
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"samples={chosen!r} is not in the batch, which holds {_describe(batch)}") from error
    else:
        # Labels and indices are integers or have one dimension; images may still be bytes.
        found = {
            name: rows
            for name, rows in _tensors(batch, "batch")
            if rows.is_floating_point() or (rows.dtype == torch.uint8 and rows.ndim > 2)
        }
    clouds = {
        name: rows.flatten(1) for name, rows in found.items() if rows.ndim > 1 and not rows.is_sparse and rows.numel()
    }
    clouds = {name: rows for name, rows in clouds.items() if rows.shape[1] == width} or clouds
    if len({rows.shape[1] for rows in clouds.values()}) != 1:
        raise ValueError(
            f"ESSFCallback cannot tell which samples the SW loss compares; the batch holds {_describe(batch)}. "
            "Pass samples=, as a key, an index, or a function from the batch to a (points, features) tensor"
        )
    return clouds


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}[{key!r}]")


def _describe(batch: Any) -> str:
    return ", ".join(f"{name} of shape {tuple(rows.shape)}" for name, rows in _tensors(batch, "batch")) or "no tensor"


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
        device = clouds[0].device
        old = self.by_kind.get(kind)
        spectrum = Spectrum(*(group.global_sample(pooled_rows(cloud), self.max_samples) for cloud in clouds))
        if not (k := group.agreed(self.fixed_k or estimate_dimension(spectrum, self.estimator) or 0.0, device)):
            self.failed = True
            return
        count = 0 if old is None else old.count
        d = self.fixed_d or spectrum.dim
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


def pooled_rows(cloud: Tensor) -> Tensor:
    """The clouds of a batch are pooled, each about its own mean."""
    cloud = cloud.detach()
    if cloud.ndim == 2:
        return cloud
    return (cloud - cloud.mean(1, keepdim=True)).flatten(0, 1)


_INTERVAL = 50
_LONGEST_INTERVAL = 800


@dataclass
class Watch:
    """``uses_batch`` is set if arguments let the batch stand in for a term that is not found."""

    estimates: Estimates
    samples: Samples | None
    interval: int | None
    uses_batch: bool

    def reset(self) -> None:
        self.estimates.reset()
        self.batches = self.look_at = 0
        self.batch: object = None
        self.device = torch.device("cpu")
        self.has_terms = self.looks_rarely = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"batch": None}

    def factor(self, kinds: Sequence[str] = ()) -> float:
        by_kind = self.estimates.by_kind
        return min((by_kind[kind].factor for kind in kinds or by_kind if kind in by_kind), default=1.0)

    def measure(self, terms: Sequence[Term]) -> None:
        for kind, term in {term.kind: term for term in reversed(terms)}.items():
            self.has_terms = True
            if self.estimates.is_due(kind, self.batches):
                clouds, source = (fixed_clouds(term.record), term.source) if self.samples is None else self._clouds()
                if clouds:
                    self.estimates.refresh(kind, clouds, term.record, source, self._next())

    def fall_back(self) -> None:
        """Where no term was found, arguments let the batch stand in for the clouds."""
        estimates = self.estimates
        given = self.samples is None and None not in (estimates.fixed_k, estimates.fixed_d)
        if not (self.has_terms or given) and estimates.is_due(UNASSIGNED, self.batches):
            clouds, source = self._clouds()
            if clouds:
                estimates.refresh(UNASSIGNED, clouds, None, source, self._next())

    def suggestion(self, device: torch.device) -> Estimate | None:
        """For a message alone, so a batch that cannot be read is no error. Ranks may hold different batches."""
        try:
            clouds, source = self._clouds()
        except ValueError:
            clouds = []
            source = ""
        widths = group.gather_integers([len(clouds), clouds[0].shape[1] if clouds else 0], device)
        if clouds and all(width == widths[0] for width in widths):
            self.estimates.refresh(UNASSIGNED, clouds, None, source, 0)
        return self.estimates.leading

    def plan_next_look(self, early: Sequence[int]) -> None:
        dues = [estimate.due_at for estimate in self.estimates.by_kind.values() if estimate.due_at > self.batches]
        usual = self.batches + 1 if self.estimates.failed else min(dues, default=self._next())
        if not (self.has_terms or self.uses_batch):  # a term may start late
            usual = self.batches + min(1 + self.batches // 2, _INTERVAL)
        self.look_at = min([usual, *(look for look in early if look > self.batches)])
        self.estimates.failed = False

    def _next(self) -> int:
        growing = min(max(_INTERVAL, 2 * self.batches), _LONGEST_INTERVAL)
        return self.batches + (self.interval or (growing if self.looks_rarely else _INTERVAL))

    def _clouds(self) -> tuple[list[Tensor], str]:
        with torch.no_grad():
            clouds = find_samples(self.batch, self.samples, self.estimates.fixed_d)
        return [cloud.to(self.device) for cloud in clouds.values()], " and ".join(clouds)


def agreed_terms(terms: list[Term], device: torch.device) -> list[Term]:
    """Ranks must measure the same kinds of term, or their collectives would cross."""
    seen = group.gather_integers([derived_seed(*dict.fromkeys(term.kind for term in terms))], device)
    return terms if all(found == seen[0] for found in seen) else []
