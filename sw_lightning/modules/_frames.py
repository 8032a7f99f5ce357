"""The closed-form start of the presets, and the coordinates that their networks and losses work in.

*Standard* rows are centred, in column units, and scaled so that the target's mean variance is 1. The loss sees them
whitened, since uniform slices hardly notice narrow directions. Many columns are only half whitened, since most of their
narrow directions are noise, which would outvote the signal.
"""

import torch
from torch import Tensor, nn

from sw_lightning._gaussians import Moments, SymmetricMap, fit_moments

_MOST_WHITE, _LEAST_HALF_WHITE = 8, 32


class Frame(nn.Module):
    fitted: Tensor
    units: Tensor
    varies: Tensor
    target_centre: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.zeros(()))
        self.register_buffer("units", torch.ones(dim))
        self.register_buffer("varies", torch.ones(dim))
        self.register_buffer("target_centre", torch.zeros(dim))
        self.view, self.outlet = SymmetricMap(dim), SymmetricMap(dim)

    def fit(self, *clouds: Tensor) -> Moments:
        moments = fit_moments(*clouds)
        self.fitted.fill_(1)
        _assign(self.units, moments.units)
        _assign(self.varies, moments.varies)
        _assign(self.target_centre, moments.means[-1])
        view = moments.covariances[-1].whitening(_whitening_power(len(self.units)))
        self.view.assign(view)
        self.outlet.assign(view.power(-1))
        return moments

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        return inputs

    def standard_target(self, target: Tensor) -> Tensor:
        return (target - self.target_centre) / self.units

    def moved(self, standard: Tensor, network: nn.Module) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor, network: nn.Module) -> Tensor:
        moved = self.moved(self.standard_inputs(inputs), network)
        return torch.addcmul(self.target_centre, moved, self.units * self.varies)


class TranslatorFrame(Frame):
    """Starts at the Gaussian map."""

    source_centre: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.register_buffer("source_centre", torch.zeros(dim))
        self.start, self.inlet = SymmetricMap(dim), SymmetricMap(dim)

    def fit(self, *clouds: Tensor) -> Moments:
        moments = super().fit(*clouds)
        _assign(self.source_centre, moments.means[0])
        self.start.assign(moments.transport)
        self.inlet.assign(moments.covariances[0].whitening(_whitening_power(len(self.units))))
        return moments

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        return (inputs - self.source_centre) / self.units

    def moved(self, standard: Tensor, network: nn.Module) -> Tensor:
        return self.start(standard) + self.outlet(network(self.inlet(standard)))


class PotentialFrame(TranslatorFrame):
    """A gradient stays one only if its outlet is its inlet's transpose."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.inverse = SymmetricMap(dim)

    def fit(self, *clouds: Tensor) -> Moments:
        moments = super().fit(*clouds)
        source = moments.covariances[0]
        self.inlet.assign(source.whitening(0))
        self.outlet.assign(source.whitening(0))
        self.inverse.assign(moments.transport.power(-1))
        return moments


class GeneratorFrame(Frame):
    """Starts as the target's Gaussian, along as many principal axes as the noise has dimensions."""

    start: Tensor

    def __init__(self, dim: int, noise_dim: int) -> None:
        super().__init__(dim)
        self.register_buffer("start", torch.eye(noise_dim, dim))

    def fit(self, *clouds: Tensor) -> Moments:
        moments = super().fit(*clouds)
        core, _, axes = moments.covariances[0]
        variances, vectors = torch.linalg.eigh(core)
        factor = (vectors * variances.clamp_min(0).sqrt()).T.flip(0)[: len(self.start)]
        _assign(self.start.zero_()[: len(factor)], factor if axes is None else factor @ axes.T)
        return moments

    def moved(self, standard: Tensor, network: nn.Module) -> Tensor:
        return standard @ self.start + self.outlet(network(standard))


def _whitening_power(dim: int) -> float:
    return 0.25 + 0.25 * min(1, max(0, (_LEAST_HALF_WHITE - dim) / (_LEAST_HALF_WHITE - _MOST_WHITE)))


def _assign(buffer: Tensor, value: Tensor) -> None:
    buffer.copy_(value.to(buffer.dtype))
    if not buffer.isfinite().all():
        raise ValueError(f"the data's range does not fit in {buffer.dtype}; train in 32-bit or mixed precision")
