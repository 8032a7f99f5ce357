"""The one place where a rate is set, and the optimiser hooks that it uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sw_lightning.rates._guard import DivergenceGuard, Weights
from sw_lightning.rates._rules import Observation, RateRule
from sw_lightning.rates._schedules import Schedule


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimiser that makes the update: ``optimizer`` itself, or the one inside a wrapper such as Lookahead."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value is not optimizer]
    return innermost(inner[0]) if len(inner) == 1 else optimizer


def leading_group(optimizer: Optimizer) -> dict[str, Any]:
    """The first group of parameters that is not frozen by a rate of 0. The others' rates keep their ratio to its."""
    groups = optimizer.param_groups
    return next((group for group in groups if group["lr"] or group.get("initial_lr")), groups[0])


class UpdateHooks:
    def __init__(self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before = before
        self._after = after
        self._depth = 0
        self._is_open = False
        self._handles = [optimizer.register_step_pre_hook(self._enter), optimizer.register_step_post_hook(self._leave)]

    def remove(self) -> None:
        self.close()
        for handle in self._handles:
            handle.remove()

    def close(self) -> None:
        if self._is_open:
            self._after()
        self._depth = 0
        self._is_open = False

    def _open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._before()

    def _enter(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # a subclass calling its parent's step fires the hooks again
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._open()
            return None

        # Lightning runs the forward pass inside the closure, and the rate may depend on it.
        def closure_then_open() -> object:
            loss = closure()
            self._open()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_open, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_open}

    def _leave(self, *_: object) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self.close()


@dataclass
class RateState:
    """The latest rates of the optimiser's ``leading_group``. All are None before the first update.

    Attributes:
        base_lr: The rate before the schedule and the multiplier.
        effective_lr: ``base_lr`` times the multiplier.
        applied_lr: The rate that the update used.
    """

    base_lr: float | None = None
    effective_lr: float | None = None
    applied_lr: float | None = None


class RateController:
    """Gives each update of an optimiser the rate ``proposal * schedule * guard's share * multiplier``.

    The rate is written for the instant of the update and then put back, so that schedulers, checkpoints and monitors
    only ever see the optimiser's own.

    Args:
        rule: Proposes the rate. None takes the optimiser's own.
        schedule: Shapes it over time. None keeps it level.
        guard: Lowers it after divergence.

    Attributes:
        multiplier: ESSF's factor. A rule whose proposal is already effective is not multiplied.
        state: A ``RateState``.
    """

    def __init__(
        self, rule: RateRule | None = None, schedule: Schedule | None = None, guard: DivergenceGuard | None = None
    ) -> None:
        self.rule = rule
        self.schedule = schedule
        self.guard = guard
        self.multiplier = 1.0
        self.state = RateState()
        self._stored: dict[str, dict[str, Any]] = {}
        self._link: _Link | None = None

    def use(self, rule: RateRule | None, schedule: Schedule | None) -> None:
        """Change the rule and the schedule. They take over any state of the same names, loaded or left behind."""
        stored = self.state_dict()
        self.rule = rule
        self.schedule = schedule
        self.load_state_dict(stored)

    def attach(self, optimizer: Optimizer, observe: Callable[[], Observation], unit_rate: float | None = None) -> None:
        """Control the updates of ``optimizer``, or of the one inside it if it is a wrapper.

        Args:
            optimizer: It is hooked until ``detach``.
            observe: Called before each update, once the gradients are there.
            unit_rate: The optimiser's own rate that stands for the rule's proposal, so that a scheduler and the ratios
                between groups still count. None gives the proposal to all groups, and leaves it in them, unmultiplied.
        """
        self.detach()
        optimizer = innermost(optimizer)
        self._link = _Link(optimizer, UpdateHooks(optimizer, self._set, self._put_back), observe, unit_rate, [])

    def detach(self) -> None:
        """Remove the hooks."""
        if self._link is not None:
            self._link.hooks.remove()
        self._link = None

    def restore_lr(self) -> None:
        """Put the optimiser's own rates back, after an update that raised and was caught."""
        if self._link is not None:
            self._link.hooks.close()

    def review(self, weights: Weights, step: int, final: Tensor | None = None) -> bool:
        """Run the guard's ``check``. After divergence, the optimiser also forgets its momentum."""
        return self._forget_unless(self.guard is None or self.guard.check(weights, step, final))

    def mend(self, weights: Weights, step: int) -> bool:
        """The same for the guard's ``mend``."""
        return self._forget_unless(self.guard is None or self.guard.mend(weights, step))

    def _forget_unless(self, sound: bool) -> bool:
        if not sound and self._link is not None:
            self._link.optimizer.state.clear()
        return sound

    def _set(self) -> None:
        link = self._link
        assert link is not None
        observation = link.observe()
        groups = link.optimizer.param_groups
        leading = leading_group(link.optimizer)
        kept = 1.0 if self.guard is None else self.guard.state.rate_share
        shape = 1.0 if self.schedule is None else self.schedule.share(observation)
        multiplier = 1.0 if self.rule is not None and self.rule.is_effective else self.multiplier
        if self.rule is None:
            rate = float(leading["lr"]) * kept
            factor = kept * shape
        else:
            rate = self.rule.propose(observation) * kept
            factor = 1.0 if link.unit_rate is None else rate * shape / link.unit_rate
            for group in groups if link.unit_rate is None else []:
                group["lr"] = rate * shape
        # Groups are read afresh, as they may be added or replaced. A tensor rate is not changed in place.
        link.own_rates = [(group, group["lr"]) for group in groups]
        for group, own in link.own_rates:
            group["lr"] = own * (factor * multiplier)
        effective = float(rate * multiplier)
        self.state = RateState(effective / self.multiplier, effective, float(leading["lr"]))

    def _put_back(self) -> None:
        link = self._link
        assert link is not None
        for group, rate in link.own_rates:
            group["lr"] = rate
        link.own_rates = []

    def _states(self) -> dict[str, object]:
        pieces = {"rates": self, "rule": self.rule, "schedule": self.schedule, "guard": self.guard}
        return {name: piece.state for name, piece in pieces.items() if piece is not None and piece.state is not None}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """The state of the controller and its pieces, as plain values and tensors."""
        return self._stored | {name: _shallow_copy(vars(state)) for name, state in self._states().items()}

    def load_state_dict(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Restore ``state_dict``. State for a piece that is not in use is kept for ``use``."""
        self._stored = {name: _shallow_copy(values) for name, values in saved.items()}
        for name, state in self._states().items():
            vars(state).update({key: value for key, value in self._stored.pop(name, {}).items() if key in vars(state)})

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_link": None}


@dataclass
class _Link:
    optimizer: Optimizer
    hooks: UpdateHooks
    observe: Callable[[], Observation]
    unit_rate: float | None
    own_rates: list[tuple[dict[str, Any], float | Tensor]]


def _shallow_copy(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.copy() if isinstance(value, list | dict) else value for key, value in values.items()}
