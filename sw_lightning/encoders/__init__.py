"""From pictures to rows and back: principal components, or a pretrained model."""

from sw_lightning.encoders._base import Encoder
from sw_lightning.encoders._pca import PCAEncoder
from sw_lightning.encoders._pictures import encode_pictures, read_pictures
from sw_lightning.encoders._pretrained import pretrained_encoder

__all__ = ["Encoder", "PCAEncoder", "encode_pictures", "pretrained_encoder", "read_pictures"]
