"""Synthetic latents in the FFHQ layout, so that the recipes run with nothing downloaded."""

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning._common.random import derived_generator

_ROWS, _DIM, _FACTORS = 14_000, 512, 48


def demo_latents(clustered: bool = False) -> tuple[Tensor, dict[str, np.ndarray]]:
    """Latents with a decaying spectrum, whose "gender" and "age" shift, stretch and bend the leading factors.

    If they are ``clustered``, women's also lie on a ring and in two humps, and the young's in three.
    """
    generator = derived_generator("demo latents")
    factors = torch.randn(_ROWS, _FACTORS, generator=generator)
    female = torch.rand(_ROWS, generator=generator) < 0.5
    age = (70 * torch.rand(_ROWS, generator=generator) ** 1.3).floor()
    sign, youth = 2.0 * female - 1, torch.exp(-age / 12)
    factors[:, 0] += 0.4 * sign * (factors[:, 1].square() - 1) + 0.4 * sign
    factors[:, 2] = factors[:, 2] * (1 + 0.4 * sign) + 2.5 * youth
    factors[:, 3] = factors[:, 3] * (1 - 0.7 * youth) + 1.5 * youth * factors[:, 0].abs()
    if clustered:
        ring = 1.3 * unit(factors[:, 4:6]) + 0.15 * factors[:, 4:6]
        humps = 0.85 * factors[:, 6].sign() + 0.2 * factors[:, 6]
        factors[female, 4:7] = torch.cat([ring, humps[:, None]], dim=1)[female]
        factors[:, 7] = factors[:, 7].lerp(1.2 * factors[:, 7].round().clamp(-1, 1), 0.85 * (age < 10))
    scales = 6 * torch.arange(1, _FACTORS + 1) ** -0.6
    axes = orthonormalise(torch.randn(_FACTORS, _DIM, generator=generator))
    latents = (factors * scales) @ axes + 0.05 * torch.randn(_ROWS, _DIM, generator=generator)
    return latents, {"gender": np.where(female.numpy(), "female", "male"), "age": age.numpy()}
