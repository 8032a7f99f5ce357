"""From pictures to rows and back."""

from sw_lightning.pictures._encoders import Encoder, PCAEncoder, pretrained_encoder
from sw_lightning.pictures._encoding import encode_pictures
from sw_lightning.pictures._feature_maps import FeatureMaps
from sw_lightning.pictures._writing import as_images, wants_pictures, write_pictures

__all__ = ["Encoder", "FeatureMaps", "PCAEncoder", "encode_pictures", "pretrained_encoder"]
