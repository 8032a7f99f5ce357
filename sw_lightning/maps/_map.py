"""The list of operations, and how it is stored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common.batch import Batch
from sw_lightning._common.numerics import full_precision
from sw_lightning.formats import below, packed, unpacked
from sw_lightning.maps._bodies import Body
from sw_lightning.maps._networks import network_like
from sw_lightning.maps._operation import KINDS, Operation


class Map(nn.Module):
    """Operations in order. With none, it leaves rows as they are.

    Its ``state_dict`` names the operations, so loading one replaces them, whatever they were. It holds no code.

    Attributes:
        own_parts: For loading: unfitted copies of any operations of the user's, and a network to load weights into.
    """

    def __init__(self, operations: Iterable[Operation] = ()) -> None:
        super().__init__()
        self.operations = nn.ModuleList(operations)
        self.own_parts: Sequence[nn.Module] = []
        self.register_buffer("like", torch.empty(0), persistent=False)
        self.register_load_state_dict_pre_hook(_rebuild)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.operations)

    def __add__(self, later: "Map") -> "Map":
        return Map([*self, *later])

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        """Move rows (n, d). ``context`` (n, k) holds their classes' indices and kept numbers, if those are known."""
        given = rows
        with full_precision(rows.device):
            for operation in self:
                rows, context = operation.given(rows, context)
                rows = operation.restored(rows, given)
        return rows

    def advance(self, batch: Batch) -> Batch:
        """The batch as the operations leave it."""
        given = batch.source
        with full_precision(batch.target.device):
            for operation in self:
                batch = operation.advance(batch)
                batch = batch._replace(source=operation.restored(batch.source, given))
        return batch

    def inverse(self, rows: Tensor) -> Tensor:
        """The rows that ``forward`` takes to these, if every operation can be undone."""
        for operation in reversed(list(self)):
            rows = operation.inverse(rows)
        return rows

    def get_extra_state(self) -> Tensor:
        def entry(operation: Operation) -> dict[str, Any]:
            kind = type(operation).__name__ if type(operation) in KINDS.values() else None
            return {"kind": kind, "name": operation.name, "arguments": operation.arguments()}

        return packed(list(map(entry, self)))

    def set_extra_state(self, state: Tensor) -> None:
        """The operations have been built by then."""

    def _built(self, entry: Mapping[str, Any], state: Mapping[str, Tensor]) -> Operation:
        if entry["kind"] is None:
            for part in self.own_parts:
                if set(part.state_dict()) == set(state) and entry["name"] in (None, getattr(part, "name", "")):
                    return deepcopy(part)  # type: ignore[return-value]
            raise ValueError("these weights hold a stage of your own, and no code; pass the same preset again")
        kind: Any = KINDS[entry["kind"]]
        network = [self._network(below(state, "network."))] if issubclass(kind, Body) else []
        operation = kind(*network, **entry["arguments"])
        operation.name = entry["name"] or operation.name
        return operation

    def _network(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """An optimiser may already hold the present one's parameters, so that is kept if the weights fit it."""
        for part in self.own_parts:
            own = part.state_dict()
            if set(own) == set(weights) and all(own[name].shape == weights[name].shape for name in own):
                return part
        with torch.random.fork_rng([]):
            return network_like(weights)


def _rebuild(owner: Map, state: dict[str, Any], prefix: str, *_: object) -> None:
    if (saved := state.get(f"{prefix}_extra_state")) is not None:
        parts = [(entry, below(state, f"{prefix}operations.{at}.")) for at, entry in enumerate(unpacked(saved))]
        owner.operations = nn.ModuleList(owner._built(*part) for part in parts)
        take_saved_shapes(owner, state, prefix)
        owner.to(owner.get_buffer("like")).train(owner.training)


def take_saved_shapes(owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A buffer may take any shape when it is fitted, so loading must not insist on the shape that it starts with."""
    for path, module in owner.named_modules(prefix=prefix.rstrip(".")):
        for name, buffer in module._buffers.items():
            saved = state.get(f"{path}.{name}".lstrip("."))
            if saved is not None and (buffer is None or buffer.shape != saved.shape):
                module._buffers[name] = torch.empty_like(saved, device=None if buffer is None else buffer.device)
