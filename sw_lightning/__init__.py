"""Sliced-Wasserstein training for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sw_lightning.estimators import Harmonizer, Report, Synthesizer, Translator
    from sw_lightning.labelled import dataset_distance, dataset_distance_matrix
    from sw_lightning.loss import (
        SlicedWassersteinLoss,
        UniformSphere,
        sampling_floor,
        sliced_plan,
        sliced_wasserstein,
        spherical_sliced_wasserstein,
        unbalanced_sliced_wasserstein,
    )
    from sw_lightning.metrics import c2st, compare
    from sw_lightning.modules import (
        DatasetFlow,
        DivergenceError,
        ParticleFlow,
        ResidualTranslator,
        SWGenerator,
        SWModule,
    )
    from sw_lightning.slicers import Clouds, Slicer
    from sw_lightning.stages import SlicedMap
    from sw_lightning.theory import effective_dimension, essf
    from sw_lightning.trained import load
    from sw_lightning.transport import GaussianMap

__version__ = "0.3.0"

__all__ = [
    "Clouds",
    "DatasetFlow",
    "DivergenceError",
    "GaussianMap",
    "Harmonizer",
    "ParticleFlow",
    "Report",
    "ResidualTranslator",
    "SWGenerator",
    "SWModule",
    "SlicedMap",
    "SlicedWassersteinLoss",
    "Slicer",
    "Synthesizer",
    "Translator",
    "UniformSphere",
    "c2st",
    "compare",
    "dataset_distance",
    "dataset_distance_matrix",
    "effective_dimension",
    "essf",
    "load",
    "sampling_floor",
    "sliced_plan",
    "sliced_wasserstein",
    "spherical_sliced_wasserstein",
    "unbalanced_sliced_wasserstein",
]

# Lightest first: a name is found before anything heavier than its own subpackage is imported.
_SUBPACKAGES = (
    "transport",
    "theory",
    "slicers",
    "loss",
    "stages",
    "labelled",
    "metrics",
    "modules",
    "trained",
    "estimators",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command's help does not wait for torch."""
    if name in __all__:
        for subpackage in _SUBPACKAGES:
            module = import_module(f"{__name__}.{subpackage}")
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
