"""What an autograd graph says about a step: which parameters a tensor reaches, and how sharply."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad


def graph_nodes(outputs: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> set[Any]:
    """The autograd nodes that gradients from ``outputs`` reach without passing through ``stops``."""
    return _reached([tensor.grad_fn for tensor in outputs], {tensor.grad_fn for tensor in stops})


def _reached(pending: list[Any], blocked: Collection[object] = ()) -> set[Any]:
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node not in blocked:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


def reached_leaves(outputs: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> set[int]:
    """The ids of the parameters among those nodes."""
    return {id(node.variable) for node in graph_nodes(outputs, stops) if hasattr(node, "variable")}


def normalised_leaves(outputs: Iterable[Tensor]) -> set[int]:
    """The ids of the parameters whose effect on ``outputs`` passes through a batch normalisation."""
    inputs = [node.next_functions[0][0] for node in graph_nodes(outputs) if "BatchNorm" in node.name()]
    return {id(node.variable) for node in _reached(inputs) if hasattr(node, "variable")}


Operator = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def gauss_newton(outputs: Sequence[Tensor], weights: Sequence[float], parameters: Sequence[Tensor]) -> Operator:
    """The sum of ``weight J'J`` over the outputs.

    It differentiates the backward pass, so needs no second forward one.
    """
    probes = [torch.zeros_like(output, requires_grad=True) for output in outputs]
    pulled = grad(outputs, parameters, probes, create_graph=True, materialize_grads=True)
    _check_twice_differentiable(pulled)

    def product(vector: Sequence[Tensor]) -> Sequence[Tensor]:
        changes = _pull(pulled, probes, vector)
        # The largest weight is applied last, as it may be too small for half precision.
        scaled = [change * (weight / max(weights)) for change, weight in zip(changes, weights, strict=True)]
        return [part * max(weights) for part in _pull(outputs, parameters, scaled)]

    return product


def hessian(loss: Tensor, parameters: Sequence[Tensor]) -> Operator:
    """The second derivative of ``loss`` in the parameters, as a function from a vector to its product with that."""
    gradients = grad(loss, parameters, create_graph=True, materialize_grads=True)
    _check_twice_differentiable(gradients)
    return lambda vector: _pull(gradients, parameters, vector)


def _check_twice_differentiable(gradients: Sequence[Tensor]) -> None:
    """A function marked once_differentiable cuts the graph in silence, and all behind it would count as flat."""
    if any(node.name().endswith("::Error") for node in graph_nodes(gradients)):
        raise RuntimeError("a layer has no second derivative")


def _pull(outputs: Sequence[Tensor], inputs: Sequence[Tensor], vector: Sequence[Tensor]) -> Sequence[Tensor]:
    live = [(output, part.to(output)) for output, part in zip(outputs, vector, strict=True) if output.requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return grad(
        [pair[0] for pair in live], inputs, [pair[1] for pair in live], retain_graph=True, materialize_grads=True
    )
