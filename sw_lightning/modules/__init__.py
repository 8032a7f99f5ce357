"""LightningModules that train with a sliced distance and choose their own rate."""

from sw_lightning.fitting import (
    GENERATOR_PRESETS,
    TRANSLATOR_PRESETS,
    Adam,
    CloudPair,
    Displacement,
    Method,
    SemiDual,
    Stopping,
    Teaching,
)
from sw_lightning.modules._base import SWModule
from sw_lightning.modules._dataset_flow import DatasetFlow
from sw_lightning.modules._generator import SWGenerator
from sw_lightning.modules._network import NetworkModule
from sw_lightning.modules._particle_flow import ParticleFlow
from sw_lightning.modules._translator import ResidualTranslator
from sw_lightning.rates import DivergenceError

__all__ = [
    "GENERATOR_PRESETS",
    "TRANSLATOR_PRESETS",
    "Adam",
    "CloudPair",
    "DatasetFlow",
    "Displacement",
    "DivergenceError",
    "Method",
    "ParticleFlow",
    "ResidualTranslator",
    "SWGenerator",
    "SWModule",
    "SemiDual",
    "Stopping",
    "Teaching",
]
