"""The ways in which people project a cloud on directions, each read back as two sets of rows in R^d."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import unfold

Rows = Callable[[], Tensor]
"""Gives an operand with the summed dimension last. It is called only for a product that is sorted."""


class Product(NamedTuple):
    operands: tuple[Tensor, Tensor]
    rows: tuple[Rows, Rows]


def read_product(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    reader = _READERS.get(name)
    given = (
        [*args, *kwargs.values()] if name == "einsum" else [*args, *(kwargs[key] for key in _SECOND if key in kwargs)]
    )
    return None if reader is None else reader(given, kwargs)


def _pair(a: object, b: object, left: Callable[[Tensor], Tensor], right: Callable[[Tensor], Tensor]) -> Product | None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_floating_point()):
        return None
    return Product((a, b), (lambda: torch.atleast_2d(left(a)), lambda: torch.atleast_2d(right(b))))


def _same(operand: Tensor) -> Tensor:
    return operand


def _matrix_product(args: Sequence[Any], _: object) -> Product | None:
    return _pair(args[0], args[1], _same, lambda b: b.mT if b.ndim > 1 else b) if len(args) > 1 else None


def _linear(args: Sequence[Any], _: object) -> Product | None:
    return _pair(args[0], args[1], _same, _same) if len(args) > 1 else None


def _einsum(args: Sequence[Any], _: object) -> Product | None:
    operands = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
    if not isinstance(args[0], str) or len(operands) != 2:
        return None
    inputs, _, output = args[0].replace(" ", "").partition("->")
    first, second = inputs.split(",")
    summed = [letter for letter in first if letter.isalpha() and letter in second and letter not in output]

    def rows_of(letters: str) -> Callable[[Tensor], Tensor]:
        before, _, after = letters.partition("...")
        places = [before.index(one) if one in before else after.index(one) - len(after) for one in summed]
        return lambda operand: operand.movedim(places, list(range(-len(places), 0))).flatten(-len(places))

    return _pair(operands[0], operands[1], rows_of(first), rows_of(second)) if summed else None


def _tensordot(args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    dims = kwargs.get("dims", args[2] if len(args) > 2 else 2)
    left, right = ([-1], [0]) if dims == 1 else dims if isinstance(dims, list | tuple) else ([], [])
    if not (isinstance(left, list | tuple) and len(left) == 1):
        return None
    return _pair(args[0], args[1], lambda a: a.movedim(left[0], -1), lambda b: b.movedim(right[0], -1))


def _convolution(args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    """Each patch is a point. Padding is left out, since it hardly changes the cloud."""
    if len(args) < 2 or kwargs.get("groups", args[6] if len(args) > 6 else 1) != 1:
        return None
    stride, size = kwargs.get("stride", args[3] if len(args) > 3 else 1), args[1].shape[2:]

    def patches(images: Tensor) -> Tensor:
        images = images if images.ndim == len(size) + 2 else images[None]
        if size.numel() == 1:
            return images.flatten(2).mT
        return (unfold(images, size, stride=stride) if len(size) == 2 else unfold(images[..., None], (*size, 1))).mT

    return _pair(args[0], args[1], patches, lambda kernels: kernels.flatten(1))


_SECOND = ("other", "mat2", "weight")
_READERS: dict[str, Callable[[Sequence[Any], dict[str, Any]], Product | None]] = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "mv"), _matrix_product),
    **dict.fromkeys(("linear", "inner"), _linear),
    **dict.fromkeys(("conv1d", "conv2d"), _convolution),
    "einsum": _einsum,
    "tensordot": _tensordot,
}
