"""Datamodules for latents, labelled images, colour clouds and toy shapes, and the readers behind them."""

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
from sw_lightning.datamodules._pairs import CloudsDataModule
from sw_lightning.datamodules._public_sets import (
    CIFARDataModule,
    DigitsDataModule,
    FashionMNISTDataModule,
    MNISTDataModule,
    match_columns,
    open_labelled,
)
from sw_lightning.files import MAX_ARRAY_BYTES, MAX_PIXELS, Photo, read_photo, read_points
from sw_lightning.labelled import Labelled

__all__ = [
    "MAX_ARRAY_BYTES",
    "MAX_PIXELS",
    "TOY_SHAPES",
    "CIFARDataModule",
    "CloudsDataModule",
    "ColorCloudDataModule",
    "DigitsDataModule",
    "FFHQLatentsDataModule",
    "FashionMNISTDataModule",
    "FlowDataModule",
    "ImageFlowDataModule",
    "ImageFolderDataModule",
    "Labelled",
    "LabelledDataModule",
    "LabelledFileDataModule",
    "MNISTDataModule",
    "Photo",
    "ToyFlowDataModule",
    "match_columns",
    "open_labelled",
    "read_photo",
    "read_points",
    "three_rings",
]
