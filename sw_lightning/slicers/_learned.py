"""Slices along learned, nonlinear features."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from sw_lightning._common.checks import check_count, check_positive
from sw_lightning._common.random import derived_generator
from sw_lightning.slicers._ascent import InnerAdam
from sw_lightning.slicers._base import Clouds
from sw_lightning.slicers._uniform import UniformSlicer

_BETAS = (0.5, 0.99)
_NOISE_FREQUENCY = 30.0


class LearnedSlicer(UniformSlicer):
    """``learned``: uniform directions, and features of a small network that is trained to tell the clouds apart.

    Each call in training mode takes one Adam step up the features' mean cost. The features are standardised over both
    clouds, and scaled to the second cloud's spread. Compare Kolouri et al. (2019), and Chen, Yang and Li (2022).

    Args:
        num_features: F.
        weight: Of the features' mean cost beside the linear slices', for p = 2.
        width: Of the network's two hidden layers.
        noise: Blurs the points in training mode, in units of the spread, so that the network cannot memorise them.
        step_size: Adam's rate.
    """

    def __init__(
        self,
        num_features: int = 8,
        weight: float = 0.05,
        width: int = 128,
        noise: float = 0.4,
        step_size: float = 2e-3,
    ) -> None:
        super().__init__()
        check_count("num_features", num_features)
        check_count("width", width)
        check_positive("weight", weight)
        check_positive("step_size", step_size)
        if noise != 0:
            check_positive("noise", noise)
        self.num_features = num_features
        self.weight = weight
        self.width = width
        self.noise = noise
        self.step_size = step_size
        self._network: InnerAdam | None = None

    def _shapes(self, dim: int) -> list[tuple[int, int]]:
        """Each layer's last row is its bias."""
        return [(inputs + 1, outputs) for inputs, outputs in pairwise([dim, self.width, self.width, self.num_features])]

    def prepare(self, dim: int) -> None:
        if self._network is None:
            generator = derived_generator("learned slices")
            layers = [
                (2 * torch.rand(shape, generator=generator, dtype=torch.float32) - 1) / (shape[0] - 1) ** 0.5
                for shape in self._shapes(dim)
            ]
            self._network = InnerAdam.starting_at(torch.cat([layer.flatten() for layer in layers]))
        elif len(self._network.weights) != sum(rows * columns for rows, columns in self._shapes(dim)):
            raise ValueError(
                f"this LearnedSlicer was trained on other clouds than these, of {dim} features; make a new one"
            )

    def features(self, points: Tensor, clouds: Clouds) -> Tensor | None:
        target = points.detach()[clouds.sizes[0] :]
        centre = target.mean(0)
        spread = (target - centre).square().mean().sqrt()
        inputs = (points - centre) / torch.where(spread > 0, spread, 1.0)
        if self.training and self.noise:
            inputs = inputs + self.noise * _noise_of(inputs.detach(), clouds)
        with torch.inference_mode(False):
            self.prepare(clouds.dim)
            assert self._network is not None
            network = self._network.copied_to(points)
            if self.training:
                blurred = inputs.detach().clone()
                ascent = clouds.gradient(
                    lambda weights: clouds.feature_costs(self._standardised(weights, blurred)).mean(), network.weights
                )
                # A batch that is not finite must not spoil the features for good.
                network.ascend(torch.where(ascent.square().sum().isfinite(), ascent, 0.0), self.step_size, _BETAS)
                self._network = network
        return self._standardised(network.weights, inputs) * (spread * self.weight**0.5)

    def _standardised(self, weights: Tensor, rows: Tensor) -> Tensor:
        shapes = self._shapes(rows.shape[1])
        for depth, (flat, shape) in enumerate(zip(weights.split([a * b for a, b in shapes]), shapes, strict=True)):
            matrix, bias = flat.view(shape).split([shape[0] - 1, 1])
            rows = torch.addmm(bias, leaky_relu(rows, 0.2) if depth else rows, matrix)
        centred = rows - rows.mean(0)
        return centred * (centred.square().mean(0) + 1e-10).rsqrt()

    def get_extra_state(self) -> Tensor:
        if self._network is None:
            return torch.zeros(0, dtype=torch.float64)
        return self._network.packed()

    def set_extra_state(self, state: Tensor) -> None:
        self._network = InnerAdam.unpacked(state) if len(state) else None


def _noise_of(points: Tensor, clouds: Clouds) -> Tensor:
    """Noise of variance 1 that is a wildly varying function of the point, so that equal clouds stay at distance 0."""
    along, frequencies, phases = clouds.random.normal(3, clouds.dim)
    turns = (points * along).sum(1, keepdim=True) * _NOISE_FREQUENCY
    return 2**0.5 * torch.addcmul(_NOISE_FREQUENCY * phases, turns, frequencies).sin_()
