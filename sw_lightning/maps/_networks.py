"""The default networks. Each starts at zero, so that it leaves the map that it is added to as it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sw_lightning._common.checks import check_count
from sw_lightning._common.modes import in_fast_precision


def paper_network(widths: Sequence[int]) -> nn.Sequential:
    return _perceptron(widths, lambda width: [nn.BatchNorm1d(width), nn.LeakyReLU(0.2)])


def paper_generator(widths: Sequence[int]) -> nn.Sequential:
    """Identical samples would be matched by their row numbers, which tells the network nothing. So it starts near 0."""
    network = paper_network(widths)
    nn.init.normal_(cast(Tensor, network[-1].weight), std=0.05 / widths[-2] ** 0.5)
    return network


def smooth_network(widths: Sequence[int]) -> nn.Sequential:
    """Nothing in it depends on the other rows of a batch, so any number of devices trains it alike."""
    return _perceptron(widths, lambda width: [nn.LayerNorm(width), nn.SiLU()])


def unnormalised_network(widths: Sequence[int]) -> nn.Sequential:
    """Layer norm lets SGD keep a high rate. Adam does better without it."""
    return _perceptron(widths, lambda width: [nn.SiLU()])


def _perceptron(widths: Sequence[int], activation: Callable[[int], list[nn.Module]]) -> nn.Sequential:
    for width in widths:
        check_count("each width of the network", width)
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after), *activation(after)]
    return nn.Sequential(*layers, _starting_at_zero(widths[-2], widths[-1]))


def _starting_at_zero(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _checked(widths: Sequence[int]) -> Sequence[int]:
    if len(widths) < 3:
        raise ValueError("this preset's network needs at least one hidden width")
    for width in widths:
        check_count("each width of the network", width)
    return widths


class FlowNetwork(nn.Module):
    """How far rows move in unit time along a learned velocity field. Inputs past the last width are conditions.

    The field is a perceptron with residual layers. It gives a shift and a gain for each coordinate, since a narrow
    hidden layer could not otherwise carry a contraction of all of them.
    """

    def __init__(self, widths: Sequence[int], frequencies: int = 8) -> None:
        super().__init__()
        inputs, *hidden, self.dim = _checked(widths)
        self.first = nn.Linear(inputs, hidden[0])
        self.clock = nn.Linear(frequencies, hidden[0], bias=False)
        self.layers = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(hidden))
        self.last = _starting_at_zero(hidden[-1], 2 * self.dim)

    def clocks(self, times: Tensor) -> Tensor:
        """What times (n, 1), from 0 to 1, add to the first layer."""
        waves = torch.arange(1, self.clock.in_features + 1, device=times.device)
        return self.clock(torch.cos(times * (torch.pi * waves)).to(self.clock.weight.dtype))

    def hidden(self, inputs: Tensor, clocks: Tensor) -> Tensor:
        """The last hidden layer."""
        hidden = silu(self.first(inputs) + clocks)
        for layer in self.layers:
            change = silu(layer(hidden))
            hidden = hidden + change if layer.in_features == layer.out_features else change
        return hidden

    def velocity(self, inputs: Tensor, clocks: Tensor) -> Tensor:
        shift, gain = self.last(self.hidden(inputs, clocks)).to(inputs.dtype).chunk(2, dim=1)
        return torch.addcmul(shift, gain, inputs[:, : self.dim])

    def forward(self, inputs: Tensor, passes: int = 8, order: int = 2) -> Tensor:
        """Solve in that many passes through the network. Each step reads the clock at its middle.

        Order 1 is Euler's rule, in even steps. Order 2 is the midpoint rule, which finds each step's middle from the
        last step's velocity, and so needs no second pass. Its steps are shorter at both ends, where paths bend most.
        """
        even = torch.arange(passes + 1, device=inputs.device)[:, None] / passes
        times = even - (order - 1) * torch.sin(2 * torch.pi * even) / (4 * torch.pi)
        lengths, clocks = times.diff(dim=0).to(inputs.dtype), self.clocks((times[1:] + times[:-1]) / 2)
        rows, conditions = inputs[:, : self.dim], inputs[:, self.dim :]
        velocity = None
        for index in range(passes):
            middle = rows if velocity is None or order == 1 else rows.addcmul(velocity, lengths[index], value=0.5)
            velocity = self.velocity(
                torch.cat([middle, conditions], 1) if self.first.in_features > self.dim else middle, clocks[index]
            )
            rows = rows.addcmul(velocity, lengths[index])
        return rows - inputs[:, : self.dim]


class Potential(nn.Module):
    """The gradient of a scalar network, as an optimal map is. Each layer also sees squared linear features of the rows.

    The gradient is written out, which is quicker to train than a double backward pass, and can be exported.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        dim, *hidden, _ = _checked(widths)
        self.layers = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise([dim, *hidden]))
        self.squares = nn.ModuleList(nn.Linear(dim, width) for width in hidden)
        self.readout = nn.Parameter(torch.zeros(hidden[-1]))
        self._gain = dim**0.5

    def value(self, rows: Tensor) -> Tensor:
        return self._activations(rows)[0] @ (self._gain * self.readout)

    def forward(self, rows: Tensor) -> Tensor:
        return self.value_and_gradient(rows)[1]

    def value_and_gradient(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        (hidden, passed) = self._activations(rows)
        pulled = self._gain * self.readout
        value = hidden @ pulled
        gradient = torch.zeros_like(rows)
        for layer, square, (inputs, root) in reversed(list(zip(self.layers, self.squares, passed, strict=True))):
            gate = inputs.sigmoid()
            pulled = pulled * gate * (1 + inputs * (1 - gate))
            gradient = torch.addmm(gradient, pulled * root, cast(Tensor, square.weight), alpha=2)
            pulled = pulled @ layer.weight
        return value, gradient + pulled

    def _activations(self, rows: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        hidden = rows
        passed = []
        for layer, square in zip(self.layers, self.squares, strict=True):
            root = square(rows)
            passed.append((torch.addcmul(layer(hidden), root, root), root))
            hidden = silu(passed[-1][0])
        return hidden, passed


class PictureNetwork(nn.Module):
    """From noise, and labels if there are ``classes``, to pictures of ``shape`` (C, H, W) with values from 0 to 1.

    It doubles a grid of about 4 by 4 until that covers the picture, with one convolution at each size.
    """

    sizes: Tensor

    def __init__(self, noise_dim: int, shape: Sequence[int], classes: int = 0) -> None:
        super().__init__()
        if len(shape) != 3:
            raise ValueError(f"picture_shape must be (channels, height, width), got {tuple(shape)}")
        for size in (noise_dim, *shape):
            check_count("noise_dim and each number of picture_shape", size)
        self.register_buffer("sizes", torch.tensor([noise_dim, classes, *shape]))
        self._classes, (channels, self._height, self._width) = classes, shape
        doublings = max(1, round(math.log2(max(shape[1:]) / 4)))
        grid = [-(-side // 2**doublings) for side in shape[1:]]
        widths = [128, *(max(24, 96 >> level) for level in range(doublings))]
        layers = [nn.Linear(noise_dim + classes, 128 * math.prod(grid)), nn.Unflatten(1, (128, *grid)), nn.ReLU()]
        for before, after in pairwise(widths):
            convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
            layers += [nn.Upsample(scale_factor=2), convolution, nn.BatchNorm2d(after), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(widths[-1], channels, 3, padding=1))

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is not None:
            noise = torch.cat([noise, 4 * (labels[:, None] == torch.arange(self._classes, device=noise.device))], dim=1)
        with in_fast_precision(noise.device, 128, noise.dtype) if self.training else nullcontext():
            grid = self.layers[1](self.layers[0](noise)).contiguous(memory_format=torch.channels_last)
            logits = self.layers[2:](grid)
        return torch.sigmoid(2 * logits[..., : self._height, : self._width].to(noise.dtype))


def network_like(weights: Mapping[str, Tensor]) -> nn.Module:
    """The default network that has these weights' names and shapes."""
    if "sizes" in weights:
        noise_dim, classes, *shape = weights["sizes"].tolist()
        return PictureNetwork(noise_dim, shape, classes)
    matrices = [value for name, value in weights.items() if value.ndim == 2 and not name.startswith(("clock", "squ"))]
    widths = [matrices[0].shape[1], *map(len, matrices)]
    if "clock.weight" in weights:
        return FlowNetwork([*widths[:-1], widths[-1] // 2], weights["clock.weight"].shape[1])
    if "readout" in weights:
        return Potential([*widths, widths[0]])
    if "1.running_mean" in weights:
        return paper_network(widths)
    return smooth_network(widths) if "1.weight" in weights else unnormalised_network(widths)
