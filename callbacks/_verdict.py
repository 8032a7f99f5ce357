"""The callback's one message: what it found, and what it did."""

from collections.abc import Sequence

from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer

from sw_lightning.callbacks._optimizer_state import OptimizerState, Policy
from sw_lightning.callbacks._watch import Estimate, Watch


def names(optimizers: Sequence[Optimizer]) -> list[str]:
    return [type(optimizer).__name__ for optimizer in optimizers]


def say_nothing_found(suggestion: Estimate | None, problem: str | None) -> None:
    cause = "" if problem is None else f" The loss could not be examined ({problem})."
    advice = "If there is one, name the rows that it compares with samples=, or give effective_dim= and ambient_dim=."
    if suggestion is not None:
        advice += f" The batch has {suggestion}. That is no guide if the term compares other rows, such as codes."
    rank_zero_info(f"ESSFCallback found no SW term in the loss, and changes nothing.{cause}\n{advice}")


def say_found(watch: Watch, action: str) -> None:
    rank_zero_info(f"ESSFCallback: {'; '.join(map(str, watch.estimates.by_kind.values()))}.\n{action}")


def left_alone(cause: str, factor: float) -> str:
    return f'{cause}, so nothing is changed. mode="loss" would multiply the SW term alone by {factor:.3g}.'


def action_on(state: OptimizerState, policy: Policy, factor: float) -> str:
    applied = 1.0 if policy.automatic else state.allowed(factor)
    problem = state.found.problem or "it is zero or not finite"
    if not state.is_sgd:
        return left_alone(f"{type(state.optimizer).__name__} is not SGD, and chooses its own step lengths", factor)
    if policy.automatic and state.controller.rule is not None:
        rate = state.controller.state.effective_lr
        return f"The rate is set from the measured curvature, to {rate:.3g} after a warm-up."
    if state.found.has_others and not (policy.force or policy.automatic):
        return left_alone("The loss has other terms", factor)
    if state.found.curvature is None and (policy.automatic or (policy.limited and applied < factor)):
        return f"The curvature could not be measured ({problem}), so the rate is left as it is."
    if applied < factor:
        return (
            f"The rate is multiplied by {applied:.3g}, as the curvature allows no more; limit=False gives {factor:.3g}."
        )
    return f"The rate is multiplied by {applied:.3g}."
