"""The authors' schedule for a concentration that changes over a run."""

from dataclasses import dataclass

from sw_lightning._common.checks import check_count
from sw_lightning.slicers._sphere import check_kappa


@dataclass
class KappaSchedule:
    """``kappa = g start + (1 - g) end``, where ``g = (1 - call / (length - 1))^10``. Constant with no end."""

    start: float
    end: float | None
    length: int | None
    calls: int = 0

    def __post_init__(self) -> None:
        check_kappa(self.start)
        if (self.end is None) != (self.length is None):
            raise ValueError(f"give both kappa_end and kappa_steps or neither, got {self.end} and {self.length}")
        if self.end is not None and self.length is not None:
            check_kappa(self.end)
            check_count("kappa_steps", self.length, 2)

    def next(self, advance: bool) -> float:
        if self.end is None or self.length is None:
            return self.start
        share = max(0.0, 1 - self.calls / (self.length - 1)) ** 10
        self.calls += advance
        return share * self.start + (1 - share) * self.end
