"""Evening out a frozen network's features, so that slices see the narrow ones too."""

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.numerics import full_precision, host_double


class Whitening(nn.Module):
    """From ``inputs`` features to at most ``width`` of their principal components, with a mean variance of 1.

    Each component's deviation becomes its own root, so they are half whitened. Full whitening would favour noise.
    """

    centre: Tensor
    frame: Tensor

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = min(inputs, width)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("frame", torch.eye(inputs, self.width))

    def fit(self, features: Tensor) -> None:
        """To the target's features, of shape (m, inputs). Every rank must call it, and gets the first one's result."""
        with full_precision(features.device):
            centre = features.float().mean(0)
            centred = features.float() - centre
            variances, axes = torch.linalg.eigh(host_double(centred.T @ centred) / len(centred))
        variances, axes = variances[-self.width :].clamp_min(0), axes[:, -self.width :]
        scales = (variances + 1e-4 * variances[-1] + 1e-20) ** -0.25
        frame = axes * scales / (variances * scales.square()).mean().sqrt().clamp_min(1e-10)
        for buffer, value in ((self.centre, centre), (self.frame, frame)):
            buffer.copy_(value.to(buffer.dtype))
            if group.world_size() > 1:
                torch.distributed.broadcast(buffer, 0)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) @ self.frame
