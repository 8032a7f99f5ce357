"""Fitting a list of steps, each to what the earlier ones leave."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sw_lightning._common.batch import Batch
from sw_lightning._common.progress import tracked
from sw_lightning.maps import Map, Operation
from sw_lightning.stages._problem import Problem


class Stage(Operation):
    """A step of your own that is also its operation. Write ``fit`` and ``forward``, and keep what is fitted in buffers.

    A buffer may start empty and take any shape in ``fit``. Checkpoints restore it at that shape.

    Attributes:
        name: What the report calls it.
    """

    name = "stage"

    def fit(self, training: Batch, validation: Batch | None) -> bool | None:
        """Learn to move ``training.source``, which earlier operations have moved already, towards ``training.target``.

        Rows are float32 and on the CPU. ``validation`` holds other rows, for any choice that the stage has to make.
        Return False to be left out of the map.
        """
        raise NotImplementedError


Step = Callable[[Problem], Operation | None] | Callable[[], Stage]


@dataclass(frozen=True)
class BestOf:
    """A step that fits each candidate, and keeps the one with the least ``Discrepancy`` on validation rows.

    Attributes:
        candidates: Steps, the most trusted first. None stands for doing nothing.
        margin: The fraction by which a candidate must beat the best of the earlier ones.
        ties: False overlooks columns with ties, for a step after which they will be restored.
    """

    candidates: Sequence[Step | None]
    margin: float = 0.15
    ties: bool = True

    def __call__(self, problem: Problem) -> Operation | None:
        best = least = None
        for candidate in self.candidates:
            fitted = candidate and _fitted(candidate, problem)
            if fitted is None and not (candidate is None or isinstance(candidate, BestOf)):
                continue
            if problem.validation is None:
                return fitted
            score = problem.discrepancy(Map(filter(None, [fitted])).advance(problem.validation), self.ties)
            if least is None or score < (1 - self.margin) * least:
                best, least = fitted, score
        return best


def _builds_a_stage(step: Any) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return all(one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters)


def _fitted(step: Any, problem: Problem) -> Operation | None:
    if not _builds_a_stage(step):
        return step(problem)
    stage = step()
    return None if stage.fit(problem.training, problem.validation) is False else stage


def own_stages(steps: Iterable[Any]) -> Iterator[Stage]:
    """An unfitted copy of each ``Stage`` that these steps build."""
    for step in filter(None, steps):
        yield from (
            own_stages(step.candidates) if isinstance(step, BestOf) else [step()] if _builds_a_stage(step) else []
        )


def fit_steps(steps: Iterable[Step], problem: Problem, seconds: dict[str, float] | None = None) -> tuple[Map, Problem]:
    """The map of the steps that were kept, and the problem that it leaves.

    Args:
        steps: Functions from a ``Problem`` to an operation or None, or functions of no argument that build a ``Stage``.
        problem: The rows.
        seconds: It gets how long each kept step took, by its operation's name.
    """
    operations = []
    for step in tracked("fitting stages", list(steps)):
        started = time.perf_counter()
        if (operation := _fitted(step, problem)) is not None:
            operations.append(operation)
            problem = problem.after([operation])
            if seconds is not None:
                seconds[operation.name] = time.perf_counter() - started
    return Map(operations), problem
