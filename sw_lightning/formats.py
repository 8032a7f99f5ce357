"""Stored data of formats 1 and 2, in the form of the present format."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

FORMAT = 3
CHECKPOINT_KEY = "sw_lightning"


def earlier_settings(recipe: str, version: int) -> dict[str, object]:
    """The values of later flags that give a config of this format the meaning that it had."""
    first = {"raw_units": True} if version < 2 and recipe in ("flow", "sweep") else {}
    second = {"kinds": ["none"]} if recipe in ("translate", "generate") else {}
    return {**first, **second, "demo": "gaussian"} if version < 3 else {}


def check_format(what: str, version: int) -> None:
    if version > FORMAT:
        raise ValueError(f"{what} has format {version}, and this version reads up to {FORMAT}; upgrade sw-lightning")


def migrated_extra_state(saved: dict[str, Any]) -> Tensor:
    """The loss and the slicers kept dicts in the ``state_dict``, where they now keep one tensor."""
    if "train" in saved:
        return torch.tensor([saved["train"], saved["eval"]])
    adam = saved.get("adam", {})
    parts = [adam[name].cpu().double().flatten() for name in ("step", "layer", "mean", "square") if adam]
    return torch.cat([torch.tensor([saved["calls"]], dtype=torch.float64), *parts])


def migrate_network_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Before format 3, a network's module had no stages, and kept the paper network's units outside its frame."""
    if f"{prefix}unit" not in state:
        return
    own = module.state_dict(prefix=prefix)
    units = {name: state.pop(prefix + name) for name in ("unit", "centre", "input_unit") if prefix + name in state}
    state.setdefault(f"{prefix}frame.fitted", ((units["unit"] != 1) | units["centre"].any()).float())
    state |= {key: value for name, value in units.items() if (key := f"{prefix}frame.{name}") in own}
    state |= {key: own[key] for key in (f"{prefix}before._extra_state", f"{prefix}after._extra_state")}


def migrate_checkpoint(checkpoint: MutableMapping[str, Any]) -> None:
    """Format 1 kept the state of all step-size control in one flat dict."""
    saved = checkpoint[CHECKPOINT_KEY]
    check_format("the checkpoint", saved["format"])
    if saved["format"] > 1:
        saved["progress"].pop("spread", None)
        return
    old = saved["progress"]

    def taken(*names: str) -> dict[str, Any]:
        return {name: old[name] for name in names if old.get(name) is not None}

    controller = {
        "rates": taken("base_lr", "effective_lr"),
        "rule": taken("slice_curvature", "network_curvature"),
        "schedule": taken("converged", "best", "stalled", "cooling", "reheats", "hot_below"),
        "guard": saved["guard"] | taken("start"),
    }
    progress = taken("batches", "converged")
    checkpoint[CHECKPOINT_KEY] = {
        **{name: saved[name] for name in ("module", "own_objects", "seed")},
        **{"format": FORMAT, "controller": controller, "progress": progress},
    }
    if saved["module"] == "DatasetFlow" and checkpoint.get("hyper_parameters", {}).get("lr") == "auto":
        # The rate was folded into the velocity, and now multiplies it.
        rate = (old["effective_lr"] or 1.0) / saved["guard"]["rate_share"]
        for optimizer in checkpoint.get("optimizer_states", []):
            for state in optimizer["state"].values():
                if state.get("momentum_buffer") is not None:
                    state["momentum_buffer"] = state["momentum_buffer"] / rate


def migrated_callback_state(saved: dict[str, Any], p: float, root: bool) -> dict[str, Any]:
    """Format 1 of ``ESSFCallback`` had one estimate, and did not keep its p and root.

    So it is measured again at once.
    """
    check_format("the callback's state", saved["format"])
    if saved["format"] > 1:
        return saved
    estimate = {name: saved[name] for name in ("effective_dim", "ambient_dim", "scaling")}
    estimate |= {"p": p, "root": root, "source": "the checkpoint", "due_at": 0, "count": saved["estimates"]}
    estimates = {} if saved["scaling"] is None else {"": estimate}
    return {
        "batches": saved["batches"],
        "look_at": 0,
        "applied": None,
        "has_terms": False,
        "estimates": estimates,
        "lanes": [],
    }
