"""Who decides a module's rate: the module, or the user's optimiser or scheduler."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

# As in lightning.pytorch.cli, which is slow to import.
OptimizerCallable = Callable[[Iterable], Optimizer]
LRSchedulerCallable = Callable[[Optimizer], LRScheduler | ReduceLROnPlateau]

UNIT_RATE = 1.0
"""What an optimiser holds while its rate is automatic, so that a scheduler's values are shares of that rate."""


def users_optimizer(make: OptimizerCallable, parameters: list[Tensor], lr: float | str) -> tuple[Optimizer, bool]:
    """Build it, and say whether its rate is left to be automatic. Only SGD that was given no rate is."""
    make = _without_filled_rate(make)
    kind = make.func if isinstance(make, partial) else make
    if isinstance(kind, type) and "lr" not in getattr(make, "keywords", {}):
        if not isinstance(lr, str) or issubclass(kind, SGD):
            rate = {"lr": UNIT_RATE if isinstance(lr, str) else lr}
            return make(parameters, **rate), isinstance(lr, str)
        return make(parameters), False
    optimizer = make(parameters)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer= returned {optimizer!r}; give a callable such as partial(torch.optim.Adam, lr=1e-3)"
        )
    own = optimizer.param_groups[0]["lr"]
    if not isinstance(lr, str) and own != lr:
        raise ValueError(
            f"lr={lr} contradicts the rate {own} of your {type(optimizer).__name__}; give only one of them"
        )
    return optimizer, False


def _without_filled_rate(make: OptimizerCallable) -> OptimizerCallable:
    """LightningCLI fills in every default, so there a class's default rate counts as none given."""
    if not (isinstance(make, partial) and make.func.__module__.startswith("jsonargparse")):
        return make
    kind = next((one for one in make.args if isinstance(one, type) and issubclass(one, Optimizer)), None)
    rate = None if kind is None else inspect.signature(kind).parameters.get("lr")
    if kind is None or rate is None or make.keywords.get("lr") != rate.default:
        return make
    if issubclass(kind, SGD):
        rank_zero_info(
            f"SGD's lr={rate.default} is its default, so it counts as none. To use it, give the module that lr."
        )
    return partial(kind, **{name: value for name, value in make.keywords.items() if name != "lr"})


def check_factory(name: str, make: object, example: str) -> None:
    if make is not None and not callable(make):
        raise TypeError(f"{name} must be a callable that builds one, such as {example}; got {type(make).__name__}")


def scheduler_config(make: LRSchedulerCallable, optimizer: Optimizer, has_metrics: bool) -> dict[str, object]:
    scheduler = make(optimizer)
    if not isinstance(scheduler, ReduceLROnPlateau):
        if has_metrics:
            return {"scheduler": scheduler, "interval": "step"}
        return {"scheduler": scheduler}
    if not (has_metrics and hasattr(scheduler, "monitor")):
        raise ValueError(
            "ReduceLROnPlateau needs a logged value to watch. For a network, use lightning.pytorch.cli's, with "
            "monitor=; a flow lowers its automatic rate on a plateau by itself"
        )
    return {"scheduler": scheduler, "monitor": scheduler.monitor}


def scheduler_sets_rate(optimizer: Optimizer) -> bool:
    """Schedulers such as OneCycleLR replace the optimiser's starting rate with one that the user gave them."""
    return optimizer.param_groups[0].get("initial_lr", UNIT_RATE) != UNIT_RATE


def is_searching(trainer: Trainer) -> bool:
    """Whether Lightning's rate finder is at work, which goes past divergence on purpose."""
    modules = [inspect.getmodule(config.scheduler) for config in trainer.lr_scheduler_configs]
    return any(module is not None and module.__name__.endswith("tuner.lr_finder") for module in modules)


def momentum_of(optimizer: Optimizer) -> float:
    return optimizer.param_groups[0].get("momentum", 0.0)
