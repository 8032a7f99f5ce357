"""All that a translator's or a generator's ``preset`` decides, as one value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn

from sw_lightning._common.checks import choose
from sw_lightning.modules._best_weights import Stopping, discrepancy
from sw_lightning.modules._coordinates import (
    Coordinates,
    GeneratorCoordinates,
    PotentialCoordinates,
    TranslatorCoordinates,
)
from sw_lightning.modules._networks import (
    FlowNetwork,
    Potential,
    paper_generator,
    paper_network,
    smooth_network,
    unnormalised_network,
)
from sw_lightning.modules._penalties import Displacement, Penalty, SemiDual
from sw_lightning.modules._plain_coordinates import BareGenerator, BareTranslator, PlainGenerator, PlainTranslator
from sw_lightning.modules._subspace_coordinates import FlowCoordinates, SubspaceCoordinates, whole_width
from sw_lightning.modules._teaching import Teaching
from sw_lightning.slicers import Slicer
from sw_lightning.stages import (
    SLICED_STEPS,
    BestOf,
    ColumnStage,
    GaussianStage,
    MixtureStage,
    NormalScoresStage,
    RoundingStage,
    ShiftStage,
    SlicedStage,
    SpreadStage,
    Step,
)

CoordinatesMaker = Callable[[int, int], Coordinates]


def _eight(dim: int) -> int:
    return 8


class Adam(NamedTuple):
    """A method's settings for Adam: its ``rate``, which is warmed up and decayed, and its ``betas``."""

    rate: float
    betas: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a translator or a generator is built and trained. Make your own from a preset, with ``dataclasses.replace``.

    Rows pass through the stages ``before``, then the network in its ``coordinates``, and then the stages ``after``.

    Attributes:
        name: What runs and checkpoints call it.
        before: Functions of no argument, such as classes, that each build a ``Stage`` to fit before training.
        coordinates: Builds the network's start, and the view that the loss has, from the inputs' and the outputs'
            widths.
        network: Builds the network from its widths, inputs first.
        hidden: The hidden widths, or a function that gives them for rows of d columns.
        teaching: How the network is taught before SW trains it. None starts SW from the untrained network.
        stand_in: Stages that are fitted in a taught network's place, and replace it if validation rows prefer them.
        after: Like ``before``, for stages that are fitted after training.
        noise_dim: Gives a generator's dimension of noise for rows of d columns.
        penalty: What training descends beside the loss, or None.
        slicer: The slicer's name.
        num_slices: L.
        momentum: SGD's.
        adam: Train with Adam. None is SGD at the automatic rate.
        batch_size: The global batch that the estimators and the commands use.
        steps: The most updates that they make.
        validation: The share of the training rows that is set aside. With 0 it is a tenth if there is a ``patience``.
        stopping: How validation rows choose the weights.
        with_features: Other values for any of these fields, for a slicer that has features.
        with_own_network: The same, for a network of the user's. None refuses one.
    """

    name: str
    before: Sequence[Step] = ()
    coordinates: CoordinatesMaker
    network: Callable[[Sequence[int]], nn.Module]
    hidden: Sequence[int] | Callable[[int], Sequence[int]]
    teaching: Teaching | None = None
    stand_in: Sequence[Step] = ()
    after: Sequence[Step] = ()
    noise_dim: Callable[[int], int] = _eight
    penalty: Penalty | None = None
    slicer: str = "sw"
    num_slices: int = 50
    momentum: float = 0.0
    adam: Adam | None = None
    batch_size: int
    steps: int
    validation: float = 0.1
    stopping: Stopping = field(default_factory=Stopping)
    with_features: Mapping[str, Any] = field(default_factory=dict)
    with_own_network: Mapping[str, Any] | None = field(default_factory=dict)

    def for_slicer(self, slicer: Slicer) -> "Method":
        """This method, with the values of ``with_features`` if that slicer has features."""
        return replace(self, **self.with_features) if slicer.has_features else self

    def for_own_network(self) -> "Method":
        """This method, with the values of ``with_own_network``."""
        if self.with_own_network is None:
            raise ValueError(f"preset={self.name!r} trains a network of its own; leave out network=, or use 'standard'")
        return replace(self, **self.with_own_network)

    def hidden_widths(self, dim: int) -> Sequence[int]:
        return self.hidden(dim) if callable(self.hidden) else self.hidden


def _own_width(dim: int) -> int:
    return min(max(dim, 8), 512)


def _flow_widths(dim: int) -> Sequence[int]:
    return [min(192, max(64, 8 * dim))] * 3


def _one_more(dim: int) -> int:
    return min(dim, 1024) + 1


# Learned features improve a map in ways that the validation's linear slices do not see.
_UNSEEN_GAINS = Stopping(tolerance=0.2, least_gain=0.0)
_PAPER = Method(
    name="paper",
    coordinates=PlainTranslator,
    with_own_network={"coordinates": BareTranslator},
    network=paper_network,
    hidden=(1024, 1024),
    batch_size=2048,
    steps=10_000,
    validation=0.0,
    with_features={"stopping": _UNSEEN_GAINS},
)
_PAPER_GENERATOR = replace(
    _PAPER,
    coordinates=PlainGenerator,
    with_own_network={"coordinates": BareGenerator},
    network=paper_generator,
    hidden=(256, 512, 1024),
)
_STANDARD = Method(
    name="standard",
    coordinates=TranslatorCoordinates,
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
    coordinates=PotentialCoordinates,
    with_own_network=None,
    network=Potential,
    hidden=(128, 64),
    teaching=Teaching(steps=6000, block=1024, rounds=4, keep=1.0, blur=0.25),
    penalty=SemiDual(10.0, 3.0),
    adam=Adam(1e-3, (0.9, 0.99)),
    batch_size=512,
    steps=2000,
    stopping=Stopping(patience=3),
    with_features={},
)


_START = BestOf([GaussianStage, ShiftStage, None, NormalScoresStage])
_MIXTURE = BestOf([MixtureStage, partial(NormalScoresStage, MixtureStage, of_source=False)])
_FINISH = BestOf([partial(SpreadStage, ColumnStage), RoundingStage, BestOf([None, SpreadStage], 0.02), None], 0.25)

_BY_DISCREPANCY = Stopping(
    discrepancy, "val_discrepancy", tolerance=0.03, patience=3, least_progress=0.02, averaging=0.98
)
# A network that is no velocity field starts at zero, and leaves more for the sliced steps to do.
UNTAUGHT: Mapping[str, Any] = {
    "coordinates": SubspaceCoordinates,
    "network": smooth_network,
    "teaching": None,
    "after": (SlicedStage, _FINISH),
    "penalty": Displacement(0.03, 0.01),
    "steps": 1500,
    "validation": 0.2,
    "with_features": {
        "network": unnormalised_network,
        "adam": Adam(2e-3, (0.5, 0.99)),
        "stopping": replace(_BY_DISCREPANCY, patience=15, least_progress=0.0, averaging=0.99),
        "batch_size": 256,
        "steps": 7000,
    },
}
_CHAIN = Method(
    name="chain",
    before=(_START,),
    coordinates=FlowCoordinates,
    network=FlowNetwork,
    hidden=_flow_widths,
    teaching=Teaching(),
    stand_in=SLICED_STEPS,
    after=(partial(SlicedStage, least_gain=0.25), _FINISH),
    num_slices=256,
    momentum=0.9,
    batch_size=512,
    steps=800,
    validation=0.15,
    stopping=_BY_DISCREPANCY,
    with_own_network={**UNTAUGHT, "coordinates": whole_width},
)


def _by_name(*methods: Method) -> Mapping[str, Method]:
    return MappingProxyType({method.name: method for method in methods})


TRANSLATOR_PRESETS = _by_name(
    _CHAIN, _STANDARD, _OPTIMAL, replace(_PAPER, name="small", hidden=(256, 256), batch_size=256, steps=1000), _PAPER
)
"""The translator's methods, by name. The first is the one that "auto" stands for."""

GENERATOR_PRESETS = _by_name(
    replace(_CHAIN, before=(_MIXTURE,), teaching=Teaching(keep=1.0), noise_dim=_one_more),
    replace(
        _STANDARD,
        coordinates=GeneratorCoordinates,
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
