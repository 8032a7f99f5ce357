"""Datamodules for latents, labelled images, colour clouds and toy shapes, and the readers behind them."""

from sw_lightning.datamodules._clouds import CloudsDataModule, Split, held_out_mask
from sw_lightning.datamodules._colors import ColorCloudDataModule
from sw_lightning.datamodules._ffhq import FFHQLatentsDataModule
from sw_lightning.datamodules._flows import (
    TOY_SHAPES,
    FlowDataModule,
    ImageFlowDataModule,
    ToyFlowDataModule,
    three_rings,
)
from sw_lightning.datamodules._labelled import ImageFolderDataModule, LabelledDataModule, LabelledFileDataModule
from sw_lightning.datamodules._public_sets import (
    CIFARDataModule,
    DigitsDataModule,
    FashionMNISTDataModule,
    MNISTDataModule,
    match_columns,
    open_labelled,
)
from sw_lightning.labelled import Labelled

__all__ = [
    "CIFARDataModule",
    "CloudsDataModule",
    "ColorCloudDataModule",
    "DigitsDataModule",
    "FFHQLatentsDataModule",
    "FashionMNISTDataModule",
    "FlowDataModule",
    "ImageFlowDataModule",
    "ImageFolderDataModule",
    "LabelledDataModule",
    "LabelledFileDataModule",
    "MNISTDataModule",
    "Split",
    "ToyFlowDataModule",
    "open_labelled",
    "three_rings",
]
