"""Datamodules for latents, labelled images, colour clouds and toy shapes, and the readers behind them."""

from sw_lightning.datamodules._arrays import MAX_ARRAY_BYTES, read_points
from sw_lightning.datamodules._colors import ColorCloudDataModule
from sw_lightning.datamodules._ffhq import FFHQLatentsDataModule
from sw_lightning.datamodules._flows import FlowDataModule, ImageFlowDataModule
from sw_lightning.datamodules._image_folder import ImageFolderDataModule
from sw_lightning.datamodules._labelled import Labelled, LabelledDataModule
from sw_lightning.datamodules._labelled_file import LabelledFileDataModule
from sw_lightning.datamodules._labelled_names import open_labelled
from sw_lightning.datamodules._pairs import CloudsDataModule
from sw_lightning.datamodules._photos import MAX_PIXELS, Photo, read_photo
from sw_lightning.datamodules._public_sets import (
    CIFARDataModule,
    DigitsDataModule,
    FashionMNISTDataModule,
    MNISTDataModule,
)
from sw_lightning.datamodules._toys import ToyFlowDataModule, three_rings

__all__ = [
    "MAX_ARRAY_BYTES",
    "MAX_PIXELS",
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
    "open_labelled",
    "read_photo",
    "read_points",
    "three_rings",
]
