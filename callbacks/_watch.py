"""What ``ESSFCallback`` has learned of a run's SW terms, and when it looks again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.random import derived_seed
from sw_lightning.callbacks._discovery import Samples, find_samples
from sw_lightning.callbacks._estimates import UNASSIGNED, Estimate, Estimates, fixed_clouds
from sw_lightning.tracing import Term

_INTERVAL, _LONGEST_INTERVAL = 50, 800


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
            clouds, source = [], ""
        widths = group.gather_integers([len(clouds), clouds[0].shape[1] if clouds else 0], device)
        if clouds and all(width == widths[0] for width in widths):
            self.estimates.refresh(UNASSIGNED, clouds, None, source, 0)
        return self.estimates.leading

    def plan_next_look(self, early: Sequence[int]) -> None:
        dues = [estimate.due_at for estimate in self.estimates.by_kind.values() if estimate.due_at > self.batches]
        usual = self.batches + 1 if self.estimates.failed else min(dues, default=self._next())
        self.look_at, self.estimates.failed = min([usual, *(look for look in early if look > self.batches)]), False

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
