"""Slicers: how directions are chosen, and how their costs are weighted."""

from sw_lightning.slicers._base import Slicer
from sw_lightning.slicers._clouds import Clouds
from sw_lightning.slicers._distributional import DSWSlicer
from sw_lightning.slicers._energy import EBSWSlicer
from sw_lightning.slicers._learned import LearnedSlicer
from sw_lightning.slicers._markov import IMSWSlicer, OMSWSlicer, RMSWSlicer, VIMSWSlicer
from sw_lightning.slicers._max import MaxKSWSlicer, MaxSWSlicer
from sw_lightning.slicers._phi import PhiWeightedSlicer
from sw_lightning.slicers._random_path import EBRPSWSlicer, RPSWSlicer
from sw_lightning.slicers._registry import describe_slicer, make_slicer, register_slicer, slicer_names
from sw_lightning.slicers._sphere import sample_power_spherical, sample_von_mises_fisher
from sw_lightning.slicers._subspace import SubspaceSlicer, span_basis
from sw_lightning.slicers._uniform import QMCSlicer, UniformSlicer

__all__ = [
    "Clouds",
    "DSWSlicer",
    "EBRPSWSlicer",
    "EBSWSlicer",
    "IMSWSlicer",
    "LearnedSlicer",
    "MaxKSWSlicer",
    "MaxSWSlicer",
    "OMSWSlicer",
    "PhiWeightedSlicer",
    "QMCSlicer",
    "RMSWSlicer",
    "RPSWSlicer",
    "Slicer",
    "SubspaceSlicer",
    "UniformSlicer",
    "VIMSWSlicer",
    "describe_slicer",
    "make_slicer",
    "register_slicer",
    "sample_power_spherical",
    "sample_von_mises_fisher",
    "slicer_names",
    "span_basis",
]
