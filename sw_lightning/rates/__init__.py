"""Step-size control: rules propose a rate, schedules shape it, a guard lowers it, and one controller applies it."""

from sw_lightning.rates._controller import RateController, RateState, innermost, leading_group
from sw_lightning.rates._guard import WINDOW, DivergenceError, DivergenceGuard, GuardState
from sw_lightning.rates._rules import (
    STABLE_FACTOR,
    ConstantRate,
    CurvatureRate,
    CurvatureState,
    Observation,
    PolyakRate,
    RateRule,
    network_curvature,
    slice_curvature,
    top_eigenpair,
)
from sw_lightning.rates._schedules import HalveOnStall, ReheatOnStall, Schedule, StallState, WarmUpDecay

__all__ = [
    "ConstantRate",
    "CurvatureRate",
    "DivergenceError",
    "DivergenceGuard",
    "HalveOnStall",
    "Observation",
    "PolyakRate",
    "RateController",
    "RateRule",
    "ReheatOnStall",
    "Schedule",
    "WarmUpDecay",
    "network_curvature",
    "slice_curvature",
    "top_eigenpair",
]
