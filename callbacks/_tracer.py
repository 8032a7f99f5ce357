"""Watching a step's tensor operations, to see what is projected and sorted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import unfold
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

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
    if len(args) > 1:
        return _pair(args[0], args[1], _same, lambda b: b.mT if b.ndim > 1 else b)
    return None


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

    if summed:
        return _pair(operands[0], operands[1], rows_of(first), rows_of(second))
    return None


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
    stride = kwargs.get("stride", args[3] if len(args) > 3 else 1)
    size = args[1].shape[2:]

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


# Calls after which a tensor still holds the same projections, at most scaled, shifted or repeated.
_KEEPING = frozenset(
    "__get__ __getitem__ chunk clone contiguous cpu cuda detach double expand expand_as flatten float movedim narrow "  # noqa: SIM905
    "permute repeat repeat_interleave reshape split squeeze swapaxes t tensor_split to transpose type type_as unbind "
    "unflatten unsqueeze view view_as add sub mul div true_divide __mul__ __rmul__ __truediv__".split()
)
_SORTS = ("sort", "argsort", "msort", "topk")
_COMPARISONS = ("sub", "__sub__", "__rsub__", "subtract", "mse_loss", "l1_loss")


class Sorted(NamedTuple):
    """Projections, the dimension that they were sorted along, and the product that they came from.

    Attributes:
        product: None for sorted constants that a projection was compared with, such as a distribution's quantiles.
        part: If two clouds were sorted in one call, the dimension that stacks them, and this one's place in it.
    """

    values: Tensor
    dim: int
    product: Product | None
    part: tuple[int, int] | None = None

    @property
    def rows(self) -> Tensor:
        return self.rows_of(self.values)

    def rows_of(self, like_values: Tensor) -> Tensor:
        """With each slice in a row."""
        own = like_values if self.part is None else like_values.narrow(*self.part, 1)
        return own.movedim(self.dim, -1)


class Tracer(TorchFunctionMode):
    """Collects sorted products, and calls ``before_backward`` with each loss that is about to be differentiated."""

    def __init__(self, before_backward: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.sorted: list[Sorted] = []
        self.is_active = True
        self._before_backward = before_backward
        # For each tensor of projections: its product, and the tensor that it was detached from, if any.
        self._origins = WeakTensorKeyDictionary()
        self._results = WeakTensorKeyDictionary()
        self.compared: list[tuple[Sorted, Sorted]] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_active = self.is_active
        self.is_active = False
        try:
            yield
        finally:
            self.is_active = was_active

    def _note_constants(self, operands: Sequence[object]) -> None:
        """Sorted projections may be compared with values that are in order already."""
        tensors = [one for one in operands if isinstance(one, Tensor)]
        for own, other in [tensors, tensors[::-1]] if len(tensors) == 2 else []:
            is_constant = not (other.requires_grad or other in self._results)
            if (
                (found := self._results.get(own)) is not None
                and is_constant
                and torch.broadcast_shapes(own.shape, other.shape) == own.shape
            ):
                steps = (values := other.expand_as(own).to(own)).diff(dim=found.dim)
                if steps.any() and ((steps >= 0).all() or (steps <= 0).all()):
                    self.compared.append((found, Sorted(values, found.dim, None)))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.is_active:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("input")
        if name == "backward" and isinstance(loss := first[0] if isinstance(first, tuple) else first, Tensor):
            with self.paused():
                self._before_backward(loss)
        result = func(*args, **kwargs)
        origin = self._origins.get(first) if isinstance(first, Tensor) else None
        if name in _COMPARISONS:
            self._note_constants([*args, *kwargs.values()][:2])
        if first is None or origin is None or not (name in _SORTS or name in _KEEPING):
            if isinstance(result, Tensor) and (product := read_product(name, args, kwargs)) is not None:
                self._origins[result] = product, None
        elif name in _SORTS:
            place = 2 if name == "topk" else 1
            dim = (
                args[place]
                if len(args) > place and type(args[place]) is int
                else kwargs.get("dim", kwargs.get("axis", -1))
            )
            ordered = result if isinstance(result, Tensor) else result[0]
            if ordered.shape == first.shape:  # the top few are no distribution
                self.sorted.append(
                    Sorted(first if origin[1] is None else origin[1], 0 if name == "msort" else dim, origin[0])
                )
                self._results[ordered] = self.sorted[-1]
        else:
            for part in result if isinstance(result, tuple | list) else [result]:
                if isinstance(part, Tensor) and part is not first:
                    cut_off = first.requires_grad and not part.requires_grad and part.shape == first.shape
                    self._origins[part] = origin[0], first if cut_off else None
        return result
