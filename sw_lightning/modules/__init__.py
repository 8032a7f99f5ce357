"""LightningModules that train with a sliced distance and choose their own rate."""

from sw_lightning.modules._base import CloudPair, SWModule
from sw_lightning.modules._dataset_flow import DatasetFlow
from sw_lightning.modules._generator import SWGenerator
from sw_lightning.modules._particle_flow import ParticleFlow
from sw_lightning.modules._translator import ResidualTranslator
from sw_lightning.rates import DivergenceError

__all__ = [
    "CloudPair",
    "DatasetFlow",
    "DivergenceError",
    "ParticleFlow",
    "ResidualTranslator",
    "SWGenerator",
    "SWModule",
]
