"""Callbacks: the ESSF rate rescaling, distances in the logs, and pictures."""

from sw_lightning.callbacks._distances import DistanceMonitor
from sw_lightning.callbacks._essf import ESSFCallback
from sw_lightning.callbacks._flow_monitor import FlowMonitor
from sw_lightning.callbacks._pictures import SamplePictures

__all__ = ["DistanceMonitor", "ESSFCallback", "FlowMonitor", "SamplePictures"]
