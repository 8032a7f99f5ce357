"""Random draws that follow the global seed or a generator, wherever that generator lives."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.numerics import unit


def derived_seed(*keys: int | str) -> int:
    """Hash a seed and a position into a new seed, so that a stream can be resumed from its counter alone."""
    digest = hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def derived_generator(*keys: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derived_seed(*keys))


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Inside the block, torch's CPU generator follows these keys. It is then put back as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derived_seed(*keys))
        yield


def sample_rows(rows: Tensor, most: int, generator: torch.Generator) -> Tensor:
    if len(rows) <= most:
        return rows
    return rows[torch.randperm(len(rows), generator=generator)[:most]]


def in_random_order(rows: int, count: int) -> Tensor:
    """``count`` indices of that many rows. Each row comes once before any comes again."""
    return torch.rand(-(-count // rows), rows).argsort(1).flatten()[:count]


@dataclass
class Draws:
    """Makes random tensors of one dtype on one device.

    Tensors come from ``on_device`` if that is set, so that they need not be copied from the host.
    """

    generator: torch.Generator | None
    dtype: torch.dtype
    device: torch.device
    on_device: torch.Generator | None = None

    @property
    def _origin(self) -> torch.device:
        return self.device if self.generator is None else self.generator.device

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values."""
        if self.generator is None:  # torch.compile cannot trace the keyword with symbolic sizes
            return torch.randn(shape, dtype=self.dtype, device=self.device)
        return self._drawn(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform values in [0, 1)."""
        return self._drawn(torch.rand, shape)

    def _drawn(self, draw: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        if self.on_device is not None:
            return draw(shape, generator=self.on_device, dtype=self.dtype, device=self.device)
        return self._here(draw(shape, generator=self.generator, dtype=self.dtype, device=self._origin))

    def _here(self, values: Tensor) -> Tensor:
        # A copy to the host must be waited for, and MPS reads the host's memory after it has been freed.
        return values.to(self.device, non_blocking=values.is_cpu and self.device.type != "mps")

    def sphere(self, count: int, dim: int) -> Tensor:
        """``count`` uniform unit vectors of R^dim."""
        vectors = self.normal(count, dim)
        # An exact zero is drawn once in 2^24 values, and would be no direction at all on a line.
        if dim == 1:
            return torch.ones_like(vectors).copysign(vectors)
        if dim < 4:
            return unit(vectors)
        return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)

    def seed(self) -> int:
        """A seed for another library's generator."""
        return int(torch.randint(2**62, (), generator=self.generator, device=self._origin))

    def numpy(self) -> np.random.Generator:
        """A NumPy generator, for the distributions that torch cannot draw from a given generator."""
        return np.random.default_rng(self.seed())

    def tensor(self, values: np.ndarray) -> Tensor:
        """Bring values drawn by NumPy to this dtype and device."""
        return self._here(torch.as_tensor(values, dtype=self.dtype))


def capped_rows(cloud: Tensor, most: int) -> Tensor:
    """Rows at evenly spaced ranks along a fixed direction, so that equal clouds give equal samples."""
    if len(cloud) <= most:
        return torch.arange(len(cloud))
    direction = torch.randn(cloud.shape[1], generator=derived_generator("sample")).to(cloud)
    return (cloud @ direction).argsort().cpu()[(2 * torch.arange(most) + 1) * len(cloud) // (2 * most)]
