"""The paper's networks have no closed-form start, and the loss sees their outputs as they are."""

from collections.abc import Callable

import torch
from torch import Tensor

from sw_lightning._common.numerics import mean_variance
from sw_lightning.modules._coordinates import Coordinates, Network
from sw_lightning.stages import Batch


class BareGenerator(Coordinates):
    """A network of the user's, which gets its inputs in their own shape."""

    checks_width = sharpens = needs_all_rows = False

    def fit(self, rows: Batch) -> None:
        self.fitted.fill_(1)

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        return network(standard)

    def trained_rows(self, standard: Tensor, network: Network) -> Tensor:
        return network(standard)


class ClassGenerator(BareGenerator):
    """Its inputs are noise and then one-hot classes, which a network of the user's gets as two arguments."""

    def __init__(self, noise_dim: int, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim)
        self._noise_dim = noise_dim

    def moved(self, standard: Tensor, network: Callable[..., Tensor]) -> Tensor:
        return network(standard[:, : self._noise_dim], standard[:, self._noise_dim :].argmax(1))

    def trained_rows(self, standard: Tensor, network: Network) -> Tensor:
        return self.moved(standard, network)


class BareTranslator(BareGenerator):
    def moved(self, standard: Tensor, network: Network) -> Tensor:
        return standard + network(standard)


class PlainGenerator(BareGenerator):
    """The network works in units of the first batch's spread. Its batch norm keeps it as sharp as it starts."""

    checks_width = True
    centre: Tensor

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim)
        self.register_buffer("centre", torch.zeros(dim))

    def fit(self, rows: Batch) -> None:
        super().fit(rows)
        self.unit.fill_(mean_variance(rows.target) ** 0.5 or 1.0)
        self.centre.copy_(rows.target.float().mean(0))

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        return torch.addcmul(self.centre, network(standard), self.unit)


class PlainTranslator(PlainGenerator):
    input_unit: Tensor

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim)
        self.register_buffer("input_unit", torch.ones(()))

    def fit(self, rows: Batch) -> None:
        source = rows.source.float()
        target = rows.target.float()
        shift = (source.mean(0) - target.mean(0)).square().mean().item()
        self.fitted.fill_(1)
        self.unit.fill_(((mean_variance(source) + mean_variance(target) + shift) / 2) ** 0.5 or 1.0)
        self.input_unit.fill_(mean_variance(source) ** 0.5 or 1.0)
        self.centre.copy_(source.mean(0))

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        return torch.addcmul(standard, self.trained_rows(standard, network), self.unit)

    def trained_rows(self, standard: Tensor, network: Network) -> Tensor:
        return network((standard - self.centre) / self.input_unit)
