"""The chain, which fits, applies and stores several stages."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sw_lightning._common.numerics import full_precision
from sw_lightning._common.progress import tracked
from sw_lightning.formats import migrate_chain, packed, unpacked
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._discrepancy import Discrepancy
from sw_lightning.stages._stage import KINDS, Stage

Maker = Callable[[], Stage]


@dataclass(frozen=True)
class BestOf:
    """A step of a plan that fits each candidate, and keeps the one with the least ``Discrepancy`` on validation rows.

    Attributes:
        candidates: Functions that each build a stage, the most trusted first. None stands for doing nothing.
        margin: The fraction by which a candidate must beat the best of the earlier ones.
    """

    candidates: Sequence["Step | None"]
    margin: float = 0.15


Step = Maker | BestOf


def _makers(steps: Iterable[Step | None]) -> Iterator[Maker]:
    for step in steps:
        if isinstance(step, BestOf):
            yield from _makers(step.candidates)
        elif step is not None:
            yield step


def _fitted(step: Step, training: Batch, validation: Batch | None) -> tuple[Stage, Maker] | None:
    """The fitted stage and what built it, or None if it is to be left out."""
    if not isinstance(step, BestOf):
        stage = step()
        return None if stage.fit(training, validation) is False else (stage, step)
    discrepancy = Discrepancy(training.typical_target())
    best = least = None
    for candidate in step.candidates:
        fitted = None if candidate is None else _fitted(candidate, training, validation)
        if candidate is not None and fitted is None:
            continue
        if validation is None:
            return fitted
        score = discrepancy(validation if fitted is None else fitted[0].advance(validation))
        if least is None or score < (1 - step.margin) * least:
            best = fitted
            least = score
    return best


class Chain(nn.Module):
    """Fitted stages in order. Until it is fitted, it has none and leaves rows as they are.

    Its ``state_dict`` lists those stages with their kinds and arguments, so it loads whatever the plan has become.

    Args:
        plan: What ``fit`` tries: functions of no argument that each build a ``Stage``, or ``BestOf`` several.
        fitted: Stages that are fitted already.
    """

    def __init__(self, plan: Iterable[Step] = (), fitted: Iterable[Stage] = ()) -> None:
        super().__init__()
        self.plan = list(plan)
        self.stages = nn.ModuleList(fitted)
        self._entries: list[dict[str, Any]] = []
        self.register_load_state_dict_pre_hook(_rebuild)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stages)

    def forget(self) -> None:
        """Leave rows as they are, until the next ``fit``."""
        self.stages = nn.ModuleList()
        self._entries = []

    def append(self, stage: Stage, maker: Maker | None = None) -> None:
        """Add a fitted stage. One that is not this package's needs the ``maker`` of the plan that built it."""
        arguments = stage.arguments()
        names = [type(stage).__name__, *(value for value in arguments.values() if isinstance(value, str))]
        is_ours = KINDS.get(names[0]) is type(stage) and all(name in KINDS for name in names)
        candidate = None if maker is None else list(_makers(self.plan)).index(maker)
        self.stages.append(stage)
        self._entries.append({"kind": names[0] if is_ours else None, "arguments": arguments, "candidate": candidate})

    def prepend(self, earlier: "Chain") -> None:
        """Put the fitted stages of another chain first. They must be this package's."""
        self.stages = nn.ModuleList([*earlier, *self])
        self._entries[:0] = [entry | {"candidate": None} for entry in earlier._entries]

    def fit(self, training: Batch, validation: Batch | None = None) -> dict[str, float]:
        """Fit each step of the plan on what the earlier ones leave, and return the seconds that each took, by name.

        Rows that hold one of the ``far_values`` are left out.
        """
        self.forget()
        training = training.without_far_values()
        validation = validation and validation.without_far_values()
        seconds = {}
        for step in tracked("fitting stages", self.plan):
            started = time.perf_counter()
            name = next(_makers([step]))().name
            if (fitted := _fitted(step, training, validation)) is not None:
                stage, maker = fitted
                self.append(stage, maker)
                name = stage.name
                training = stage.advance(training)
                validation = validation and stage.advance(validation)
            seconds[name] = time.perf_counter() - started
        return seconds

    def refit(self, rows: Batch) -> dict[str, float]:
        """The same for each stage's ``refit``."""
        rows = rows.without_far_values()
        seconds = {}
        for stage in tracked("refitting on all rows", list(self.cpu().float())):
            started = time.perf_counter()
            stage.refit(rows)
            rows = stage.advance(rows)
            seconds[stage.name] = time.perf_counter() - started
        return seconds

    def inverse(self, rows: Tensor) -> Tensor:
        """The rows that ``forward`` takes to these, if every stage has an inverse."""
        for stage in reversed(list(self)):
            rows = stage.inverse(rows)
        return rows

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        """Move rows (n, d) through the stages. ``context`` holds their covariates, if those are known."""
        for stage in self:
            rows = stage.given(rows, context)
        return rows

    def advance(self, batch: Batch) -> Batch:
        """The batch as the stages leave it."""
        with full_precision(batch.target.device):
            for stage in self:
                batch = stage.advance(batch)
        return batch

    def trace(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        """The rows after each stage, by its name."""
        traced: dict[str, Tensor] = {}
        for stage in self:
            parts = stage.trace(rows, context)
            traced = {name: earlier for name, earlier in traced.items() if name not in parts} | parts
            *_, rows = parts.values()
        return traced

    def get_extra_state(self) -> Tensor:
        return packed(self._entries)

    def set_extra_state(self, state: Tensor) -> None:
        """The stages have been built by then."""

    def _built(self, entry: dict[str, Any]) -> Stage:
        makers = list(_makers(self.plan))
        if entry["candidate"] is not None and entry["candidate"] < len(makers):
            planned = makers[entry["candidate"]]()
            if entry["kind"] is None or type(planned) not in KINDS.values():
                return planned
        if entry["kind"] is None:
            raise ValueError("these weights hold a stage of your own, and no code; pass the same preset again")
        arguments = {
            name: KINDS[value] if isinstance(value, str) else value for name, value in entry["arguments"].items()
        }
        return KINDS[entry["kind"]](**arguments)


def _rebuild(chain: Chain, state: dict[str, Any], prefix: str, *_: object) -> None:
    migrate_chain(state, prefix)
    if (saved := state.get(f"{prefix}_extra_state")) is not None:
        chain._entries = unpacked(saved)
        chain.stages = nn.ModuleList(map(chain._built, chain._entries))
        take_saved_shapes(chain, state, prefix)


def take_saved_shapes(owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A buffer may take any shape when it is fitted, so loading must not insist on the shape that it starts with."""
    for path, module in owner.named_modules(prefix=prefix.rstrip(".")):
        for name, buffer in module._buffers.items():
            saved = state.get(f"{path}.{name}".lstrip("."))
            if saved is not None and buffer is None:
                module._buffers[name] = saved.clone()
            elif saved is not None and buffer is not None and buffer.shape != saved.shape:
                dtype = buffer.dtype if saved.is_floating_point() else saved.dtype
                module._buffers[name] = buffer.new_empty(saved.shape, dtype=dtype)
