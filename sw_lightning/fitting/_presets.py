"""The named methods."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from sw_lightning._common.checks import choose
from sw_lightning.fitting._coordinates import (
    flow_components,
    gaussian_start,
    plain_units,
    potential_start,
    target_components,
)
from sw_lightning.fitting._methods import Adam, Method
from sw_lightning.fitting._penalties import Displacement, SemiDual
from sw_lightning.fitting._stopping import Stopping, by_discrepancy
from sw_lightning.fitting._teaching import Teaching
from sw_lightning.maps import (
    FlowNetwork,
    Potential,
    paper_generator,
    paper_network,
    smooth_network,
    unnormalised_network,
)
from sw_lightning.stages import (
    BestOf,
    column_maps,
    gaussian_map,
    gaussian_mixture,
    mean_shift,
    mixture_of_ranks,
    normal_scores,
    rounding,
    sliced_steps,
    tails,
)


def _own_width(dim: int) -> int:
    return min(max(dim, 8), 512)


def _flow_widths(dim: int) -> Sequence[int]:
    return [min(384, max(64, 16 * dim))] * 4


def _one_more(dim: int) -> int:
    return min(dim, 1024) + 1


# Learned features improve a map in ways that the validation's linear slices do not see.
_UNSEEN_GAINS = Stopping(tolerance=0.2, least_gain=0.0)
_PAPER = Method(
    name="paper",
    coordinates=plain_units,
    with_own_network={"coordinates": None},
    sharpens=False,
    least_rows=2048,
    network=paper_network,
    hidden=(1024, 1024),
    batch_size=2048,
    steps=10_000,
    validation=0.0,
    with_features={"stopping": _UNSEEN_GAINS},
)
_PAPER_GENERATOR = replace(_PAPER, network=paper_generator, hidden=(256, 512, 1024))
_STANDARD = Method(
    name="standard",
    coordinates=gaussian_start,
    start_name="Gaussian map",
    network=smooth_network,
    hidden=(256, 256),
    penalty=Displacement(0.01, 0.001),
    num_slices=128,
    momentum=0.9,
    batch_size=1024,
    steps=1500,
    # Features move under the network's feet, which SGD's measured rate cannot follow.
    with_features={
        "network": unnormalised_network,
        "adam": Adam(2e-3, (0.5, 0.99)),
        "stopping": _UNSEEN_GAINS,
        "batch_size": 256,
        "steps": 7000,
    },
)
_OPTIMAL = replace(
    _STANDARD,
    name="optimal",
    coordinates=potential_start,
    with_own_network=None,
    network=Potential,
    hidden=(128, 64),
    teaching=Teaching(
        6000, 3, steps_per_row=1, pairs=60_000, pairs_per_row=12, block=6000, smoothings=(0.0,), blur=0.25
    ),
    penalty=SemiDual(10.0, 3.0),
    adam=Adam(1e-3, (0.9, 0.99)),
    batch_size=512,
    steps=2000,
    stopping=Stopping(patience=3),
    with_features={},
)
_MORE_STEPS = partial(sliced_steps, least_gain=0.15)
_FINISH = BestOf([column_maps, rounding, None], 0.25)
_CHAIN = Method(
    name="chain",
    # Ranks move rows further, and off the subspace that they lie in, so they must be far ahead.
    before=(BestOf([BestOf([gaussian_map, mean_shift, None], ties=False), normal_scores], 0.5, ties=False),),
    coordinates=flow_components,
    network=FlowNetwork,
    hidden=_flow_widths,
    teaching=Teaching(),
    features=256,
    stand_in=(sliced_steps,),
    after=(_MORE_STEPS, _FINISH, tails),
    spares_columns=True,
    # Flow matching leaves the slices' costs so small that new features, at their usual weight, would drown them.
    slicer_options={"learned": {"weight": 0.001}},
    num_slices=256,
    rate=0.018,
    momentum=0.9,
    sharpens=False,
    batch_size=1024,
    steps=200,
    full_rows=20_000,
    gpu_effort=8,
    validation=0.15,
    stopping=Stopping(by_discrepancy, "val_discrepancy", tolerance=0.03, least_gain=0.0, patience=10),
    # A network that is no velocity field starts at zero, and leaves more for the sliced steps to do.
    with_own_network={
        "coordinates": target_components,
        "teaching": None,
        "stand_in": (),
        "slicer_options": {},
        "after": (sliced_steps, _FINISH, tails),
        "penalty": Displacement(0.03, 0.01),
        "sharpens": True,
        "gpu_effort": 1,
        "with_features": {"adam": Adam(2e-3, (0.5, 0.99))},
    },
)


def _by_name(*methods: Method) -> Mapping[str, Method]:
    return MappingProxyType({method.name: method for method in methods})


TRANSLATOR_PRESETS = _by_name(
    _CHAIN, _STANDARD, _OPTIMAL, replace(_PAPER, name="small", hidden=(256, 256), batch_size=256, steps=1000), _PAPER
)
"""The translator's methods, by name. The first is the one that "auto" stands for."""

GENERATOR_PRESETS = _by_name(
    replace(
        _CHAIN,
        before=(BestOf([gaussian_mixture, mixture_of_ranks]),),
        teaching=Teaching(smoothings=(0.0,)),
        after=(_MORE_STEPS, _FINISH),
        spares_columns=False,
        noise_dim=_one_more,
        with_own_network={**(_CHAIN.with_own_network or {}), "after": (sliced_steps, _FINISH)},
    ),
    replace(
        _STANDARD,
        noise_dim=_own_width,
        penalty=None,
        slicer="learned",
    ),
    replace(_PAPER_GENERATOR, name="small", hidden=(128, 256, 256), batch_size=256, steps=1000),
    _PAPER_GENERATOR,
)
"""The same for the generator."""


def find_method(preset: "str | Method | None", presets: Mapping[str, Method]) -> Method:
    if isinstance(preset, Method):
        return preset
    name = "paper" if preset is None else choose("preset", preset, ["auto", *TRANSLATOR_PRESETS])
    if name not in ("auto", *presets):
        raise ValueError(f"the preset {name} is for translators, since noise has no place to stay near; leave it out")
    return next(iter(presets.values())) if name == "auto" else presets[name]
