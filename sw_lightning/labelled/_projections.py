"""Convolutional projections of images (Nguyen and Ho, 2022)."""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from sw_lightning._common.random import Draws

_PUBLISHED_STACKS = {
    (32, 32): [(5, 2), (5, 2), (3, 2), (2, 1)],
    (28, 28): [(5, 1)] * 4 + [(3, 1)] * 5 + [(2, 1)],
}


def convolutional_directions(draws: Draws, count: int, row_shape: tuple[int, ...]) -> Tensor:
    """Stacks of convolutions with unit Gaussian kernels, as vectors of shape (count, d).

    A stack has no bias or non-linearity, so it is one linear form. Running it backwards from its single output gives
    that form once, and all images are then projected by one matrix product.
    """
    channels_last = len(row_shape) == 3 and row_shape[2] <= 4 < row_shape[0]
    channels, height, width = (row_shape[2], *row_shape[:2]) if channels_last else (1, *row_shape)[-3:]
    layers, size = [], (height, width)
    for kernel, stride in _PUBLISHED_STACKS.get(size) or _halving_stack(min(size)):
        layers.append((size, (kernel, kernel), stride))
        size = ((size[0] - kernel) // stride + 1, (size[1] - kernel) // stride + 1)
    if size != (1, 1) or not layers:
        layers.append((size, size, 1))
    form = torch.ones(1, count, 1, 1, dtype=draws.dtype, device=draws.device)
    for depth, (size, shape, stride) in reversed(list(enumerate(layers))):
        inputs = 1 if depth else channels
        kernels = draws.sphere(count, inputs * shape[0] * shape[1]).view(count, inputs, *shape)
        form = conv2d_input((1, count * inputs, *size), kernels, form, stride, groups=count)
    form = form.reshape(count, channels, height, width)
    return (form.permute(0, 2, 3, 1) if channels_last else form).flatten(1)


def _halving_stack(side: int) -> list[tuple[int, int]]:
    stack = []
    while side > 6:
        stack.append((5, 2))
        side = (side - 5) // 2 + 1
    return stack
