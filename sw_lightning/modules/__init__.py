"""LightningModules that train with a sliced distance and choose their own rate."""

from sw_lightning.modules._dataset_flow import DatasetFlow
from sw_lightning.modules._generator import SWGenerator
from sw_lightning.modules._guard import DivergenceError
from sw_lightning.modules._particle_flow import ParticleFlow
from sw_lightning.modules._translator import ResidualTranslator

__all__ = ["DatasetFlow", "DivergenceError", "ParticleFlow", "ResidualTranslator", "SWGenerator"]
