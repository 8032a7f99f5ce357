"""The interface of encoders."""

from torch import Tensor


class Encoder:
    """Turns pictures of one shape into rows. Pictures are (N, C, H, W), from 0 to 1.

    Attributes:
        shape: (C, H, W), which pictures are cropped and resized to.
        decodes: Whether ``decode`` works.
        identity: Names the encoder's weights and shape for the cache. None if its work is not worth caching.
    """

    shape: tuple[int, ...]
    decodes: bool = False
    identity: str | None = None

    def encode(self, images: Tensor) -> Tensor:
        """Rows of shape (N, d)."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Pictures for rows of shape (N, d)."""
        raise ValueError("this encoder gives features only; use PCA or an autoencoder to get pictures back")
