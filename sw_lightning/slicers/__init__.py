"""Slicers: how directions are chosen, and how their costs are weighted.

With ``convention="sum"``, these settings give the flows that the slicers' authors published:

| Slicer | ``num_slices`` | Options |
|---|---|---|
| ``maxsw`` | | ``steps=30`` |
| ``maxksw`` | | ``frame_size=2, steps=15`` |
| ``dsw`` | 10 | ``law="vmf", steps=10, kappa=10`` |
| ``imsw``, ``vimsw``, ``rmsw`` | 10 | ``steps=5`` |
| ``omsw`` | 10 | ``steps=2`` |
| ``rpsw`` | 10 | ``kappa=100, kappa_end=1, kappa_steps=`` the run's length |
| ``ebrpsw`` | 10 | The same with ``kappa=50`` |
"""

from sw_lightning.slicers._ascent import MaxKSWSlicer, MaxSWSlicer
from sw_lightning.slicers._axes import AxesSlicer
from sw_lightning.slicers._base import Clouds, Slicer
from sw_lightning.slicers._distributional import DSWSlicer
from sw_lightning.slicers._learned import LearnedSlicer
from sw_lightning.slicers._markov import IMSWSlicer, OMSWSlicer, RMSWSlicer, VIMSWSlicer
from sw_lightning.slicers._registry import describe_slicer, make_slicer, register_slicer, slicer_names
from sw_lightning.slicers._sphere import sample_power_spherical, sample_von_mises_fisher
from sw_lightning.slicers._subspace import SubspaceSlicer, span_basis
from sw_lightning.slicers._uniform import QMCSlicer, UniformSlicer
from sw_lightning.slicers._weighted import EBRPSWSlicer, EBSWSlicer, PhiWeightedSlicer, RPSWSlicer

__all__ = [
    "AxesSlicer",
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
    "make_slicer",
    "register_slicer",
    "slicer_names",
    "span_basis",
]
