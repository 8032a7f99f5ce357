"""A checkpoint of the default translator as plain stages. Importing Lightning would take most of a short job's time."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from sw_lightning._common.numerics import clipped
from sw_lightning.formats import CHECKPOINT_KEY
from sw_lightning.modules._coordinates import NetworkStage
from sw_lightning.modules._networks import FlowNetwork
from sw_lightning.modules._subspace_coordinates import FlowCoordinates
from sw_lightning.stages import Chain

_ROWS_AT_ONCE = 8192


class StoredChain(nn.Module):
    """It predicts as the ``ResidualTranslator`` of that checkpoint does, and cannot be trained."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        super().__init__()
        state = checkpoint["state_dict"]
        saved = checkpoint[CHECKPOINT_KEY]
        self.dim: int = checkpoint["hyper_parameters"]["dim"]
        self.columns: list[str] | None = saved["columns"]
        self.table_schema: dict[str, Any] | None = saved["schema"]
        self._limits = saved["limits"]

        def loaded(module: Any, prefix: str) -> Any:
            module.load_state_dict({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})
            return module

        coordinates = loaded(FlowCoordinates(self.dim, self.dim), "coordinates.")
        width = coordinates.widths[0]
        with torch.random.fork_rng([]):
            network = FlowNetwork([width, *checkpoint["hyper_parameters"]["hidden"], width])
        is_chosen = state["best_weights._extra_state"][0] >= 0
        stage = NetworkStage(coordinates, loaded(network, "best_weights.network." if is_chosen else "network."))
        is_left_out = bool(state["teacher._extra_state"][1])
        stages = [*loaded(Chain(), "before."), *([] if is_left_out else [stage]), *loaded(Chain(), "after.")]
        self.chain = Chain(fitted=stages)
        self.register_buffer("place", torch.empty(0))

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Self | None:
        """None if the checkpoint is of another kind of translator."""
        is_ours = "preset" not in checkpoint[CHECKPOINT_KEY]["own_objects"]
        return cls(checkpoint) if is_ours and "teacher.network.clock.weight" in checkpoint["state_dict"] else None

    @torch.no_grad()
    def predict(self, source: Tensor, context: Tensor | None = None) -> Tensor:
        moved = []
        for start in range(0, len(source), _ROWS_AT_ONCE):
            parts = (one[start : start + _ROWS_AT_ONCE] for one in (source, context) if one is not None)
            moved.append(clipped(self.chain(*(part.to(self.get_buffer("place")) for part in parts)), self._limits))
        return torch.cat(moved).to(source.device)
