"""LightningModules that train with a sliced distance and choose their own rate."""

from ._base import CloudPair, DivergenceError, SWModule
from ._best_weights import Stopping
from ._dataset_flow import DatasetFlow
from ._generator import SWGenerator
from ._methods import GENERATOR_PRESETS, TRANSLATOR_PRESETS, Adam, Method
from ._network import NetworkModule as NetworkModule
from ._particle_flow import ParticleFlow
from ._penalties import Displacement, SemiDual
from ._stored_chain import StoredChain as StoredChain
from ._teaching import Teaching
from ._translator import ResidualTranslator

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
