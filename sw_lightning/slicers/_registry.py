"""Slicers by name."""

import inspect
from typing import Any

from sw_lightning._common.checks import choose
from sw_lightning.slicers._ascent import MaxKSWSlicer, MaxSWSlicer
from sw_lightning.slicers._axes import AxesSlicer
from sw_lightning.slicers._base import Slicer
from sw_lightning.slicers._distributional import DSWSlicer
from sw_lightning.slicers._learned import LearnedSlicer
from sw_lightning.slicers._markov import IMSWSlicer, OMSWSlicer, RMSWSlicer, VIMSWSlicer
from sw_lightning.slicers._subspace import SubspaceSlicer
from sw_lightning.slicers._uniform import QMCSlicer, UniformSlicer
from sw_lightning.slicers._weighted import EBRPSWSlicer, EBSWSlicer, RPSWSlicer

_BUILT_IN: dict[str, type[Slicer]] = {
    "sw": UniformSlicer,
    "maxsw": MaxSWSlicer,
    "dsw": DSWSlicer,
    "maxksw": MaxKSWSlicer,
    "imsw": IMSWSlicer,
    "vimsw": VIMSWSlicer,
    "omsw": OMSWSlicer,
    "rmsw": RMSWSlicer,
    "ebsw": EBSWSlicer,
    "rpsw": RPSWSlicer,
    "ebrpsw": EBRPSWSlicer,
    "subspace": SubspaceSlicer,
    "qmc": QMCSlicer,
    "axes": AxesSlicer,
    "learned": LearnedSlicer,
}
_registered = dict(_BUILT_IN)


def slicer_names() -> list[str]:
    """The names that ``slicer=`` accepts, in any letter case."""
    return list(_registered)


def register_slicer(name: str, slicer_class: type[Slicer]) -> None:
    """Make a ``Slicer`` subclass available by name. Built-in names cannot be replaced."""
    if not (isinstance(slicer_class, type) and issubclass(slicer_class, Slicer)):
        raise TypeError(f"register_slicer needs a subclass of Slicer, got {slicer_class!r}")
    if name.lower() in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in slicer; choose another name")
    _registered[name.lower()] = slicer_class


def make_slicer(slicer: str | Slicer, **options: Any) -> Slicer:
    """Build a slicer from its name and its constructor's arguments. A ``Slicer`` is returned as it is."""
    if isinstance(slicer, Slicer):
        if options:
            raise ValueError(f"options {sorted(options)} need a slicer's name; pass them to the object's constructor")
        return slicer
    slicer_class = _registered[choose("slicer", slicer, _registered)]
    if options and (unknown := sorted(set(options) - set(_option_names(slicer_class)))):
        known = ", ".join(_option_names(slicer_class)) or "none"
        raise ValueError(f"slicer {slicer!r} has no option {unknown[0]!r}; its options are: {known}")
    return slicer_class(**options)


def _option_names(slicer_class: type[Slicer]) -> list[str]:
    parameters = inspect.signature(slicer_class).parameters.values()
    return [option.name for option in parameters if option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD)]


def describe_slicer(slicer: Slicer) -> tuple[str, dict[str, Any]] | None:
    """The name and plain options that rebuild a built-in slicer, or None for the user's own."""
    for name, slicer_class in _BUILT_IN.items():
        if type(slicer) is slicer_class:
            return name, {option: getattr(slicer, option) for option in _option_names(slicer_class)}
    return None
