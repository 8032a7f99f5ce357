"""The default networks. Each starts at zero, so that it leaves the map that it is added to as it is."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sw_lightning._common.checks import check_count

_FREQUENCIES = 6
_PASSES = 4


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
    """How far rows move in unit time along a learned velocity field, by four Euler steps.

    The field is a perceptron with residual layers. It gives a shift and a gain for each coordinate, since a narrow
    hidden layer could not otherwise carry a contraction of all of them.
    """

    frequencies: Tensor
    times: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        dim, *hidden, _ = _checked(widths)
        self.first = nn.Linear(dim, hidden[0])
        self.clock = nn.Linear(_FREQUENCIES, hidden[0], bias=False)
        nn.init.uniform_(self.clock.weight, -0.3, 0.3)
        self.layers = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(hidden))
        self.last = _starting_at_zero(hidden[-1], 2 * dim)
        self.register_buffer("frequencies", torch.pi * torch.arange(1, _FREQUENCIES + 1), persistent=False)
        self.register_buffer("times", (torch.arange(_PASSES)[:, None] + 0.5) / _PASSES, persistent=False)

    def velocity(self, rows: Tensor, times: Tensor) -> Tensor:
        """At rows (n, d), and times (n, 1) from 0 to 1."""
        return self._velocity(rows, self.clock(torch.cos(times * self.frequencies)))

    def followed(self, rows: Tensor, steps: int = 8) -> Tensor:
        """Where the field takes rows, by the midpoint rule. It is slower than ``forward``, and more exact."""
        for step in range(steps):
            now = rows.new_full((1, 1), step / steps)
            middle = rows + self.velocity(rows, now) / (2 * steps)
            rows = rows + self.velocity(middle, now + 0.5 / steps) / steps
        return rows

    def _velocity(self, rows: Tensor, clock: Tensor) -> Tensor:
        hidden = silu(self.first(rows) + clock)
        for layer in self.layers:
            change = silu(layer(hidden))
            hidden = hidden + change if layer.in_features == layer.out_features else change
        shift, gain = self.last(hidden).chunk(2, dim=1)
        return torch.addcmul(shift, gain, rows)

    def forward(self, rows: Tensor) -> Tensor:
        clocks = self.clock(torch.cos(self.times * self.frequencies))
        moved = rows
        for index in range(_PASSES):
            moved = moved.add(self._velocity(moved, clocks[index]), alpha=1 / _PASSES)
        return moved - rows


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
