"""What runs and checkpoints hold, and every step that brings an older format up to the present one.

No other file knows that there are older formats.
"""

import json
import re
import zipfile
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from sw_lightning._common.paths import FileName, first_line, naming

FORMAT = 5
CHECKPOINT_KEY = "sw_lightning"
CONFIG = "config.yaml"
SUMMARY = "summary.json"
RECORD = "run.json"
CHECKPOINT = "checkpoints/last.ckpt"
DECODER = "decoder.npz"

State = MutableMapping[str, Any]


def packed(value: object) -> Tensor:
    """Plain values as the bytes of their JSON, since a ``state_dict`` should hold only tensors."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def unpacked(state: Tensor) -> Any:
    return json.loads(bytes(state.float().round().long().tolist()))


def below(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


class _LaterFormatError(ValueError):
    pass


def _check_format(what: object, version: int) -> None:
    if version > FORMAT:
        raise _LaterFormatError(
            f"{what} has format {version}, and this version reads up to {FORMAT}; upgrade sw-lightning"
        )


# Runs


@dataclass
class Record:
    """What a run found out, as against what it was told.

    Attributes:
        inputs: A digest of each input's contents, by its flag.
        written: The files that the run wrote, relative to its folder.
        data: Those of them that may hold or show rows of the user's data. The others can be shared without the data.
        columns: The features' names.
        picture_shape: (C, H, W), if the run encoded pictures.
        job: The cluster job and command that began it.
        kind: What an estimator was fitted to: an "array", a "tensor", a "frame" or a "file". None for a command.
    """

    format: int = FORMAT
    inputs: dict[str, str] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    columns: list[str] | None = None
    picture_shape: list[int] | None = None
    job: list[str] | None = None
    kind: str | None = None


class StoredRun(NamedTuple):
    """A run's folder, in the present format. The summary is empty until the run has finished."""

    folder: Path
    recipe: str
    settings: dict[str, Any]
    record: Record
    summary: dict[str, Any]


_CONFIG_HEADER = re.compile(r"# sw-lightning ([\w-]+), config format (\d+)")
_CURVE = ["curve.csv", "curve.png"]
_OUTPUTS_OF_FORMAT_1 = {
    "translate": ["translated.npy", "clouds.png", "images.png"],
    "generate": ["samples.npy", "clouds.png", "images.png"],
    "flow": ["particles.npy", "flow.gif", "flow.png", *_CURVE],
    "dataset-flow": ["flowed.npz", "flow.gif", "flow.png", *_CURVE],
    "color": ["result.png", "side_by_side.png", *_CURVE],
    "distance": ["distances.csv", "errors.csv", "distances.png"],
    "encode": ["latents.npy", "labels.npy", DECODER, "reconstructions.png"],
    "sweep": ["cells.csv", "best.md", "basins.png"],
}


def config_text(recipe: str, settings: dict[str, Any]) -> str:
    return f"# sw-lightning {recipe}, config format {FORMAT}\n" + yaml.safe_dump(
        settings, sort_keys=False, allow_unicode=True
    )


def read_config(path: Path) -> tuple[str, dict[str, Any]] | None:
    """The recipe, and settings that keep the meaning that they had. None if no run wrote the file."""
    text = path.read_bytes().decode("utf-8", "surrogateescape") if path.is_file() else ""
    if (header := _CONFIG_HEADER.match(text)) is None:
        return None
    recipe = header[1]
    _check_format(path, version := int(header[2]))
    implied: dict[str, Any] = {}
    if version < 2 and recipe in ("flow", "sweep"):
        implied["raw_units"] = True
    if version < 2 and recipe == "color":
        implied["keep_luminance"] = False
    if version < 3 and recipe in ("translate", "generate"):
        implied |= {"kinds": ["none"], "demo": "gaussian"}
    if version < 5 and recipe in ("translate", "generate"):
        implied["effort"] = 1.0
    if version < 5 and recipe == "dataset-flow":
        implied["slicer"] = "sw"
    return recipe, implied | yaml.safe_load(text)


def read_record(folder: Path) -> Record | None:
    """None if the folder holds no run."""
    if (folder / RECORD).exists():
        with naming(folder / RECORD):
            saved = json.loads((folder / RECORD).read_text(encoding="utf-8"))
            if not (isinstance(saved, dict) and {"format", "written"} <= set(saved)):
                raise ValueError("it is no record of a run; move it, or use another folder")
        _check_format(folder / RECORD, saved["format"])
        return replace(Record(**saved), format=FORMAT)
    if (config := read_config(folder / CONFIG)) is None:
        return None
    # Format 1 kept no record.
    classes = _read_summary(folder).get("class_files", {}).values()
    return Record(written=[CONFIG, SUMMARY, CHECKPOINT, *_OUTPUTS_OF_FORMAT_1.get(config[0], []), *classes])


def _read_summary(folder: Path) -> dict[str, Any]:
    if not (folder / SUMMARY).exists():
        return {}
    with naming(folder / SUMMARY):
        summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
    if summary["format"] == 2 and "baselines" in summary:
        start = {name.removesuffix("_start"): value for name, value in summary.items() if name.endswith("_start")}
        untranslated = start | {"displacement": 0.0} if "c2st" in start else None
        summary = {"untranslated": untranslated, "stages": [], "notes": []} | summary
    if "identities" in summary:  # Format 3 kept each line's figures of identity apart from its others.
        summary = {
            "untranslated": None,
            "baselines": {},
            "stages": [],
            "worst_column_name": "",
            "kept_step": None,
        } | summary
        for name, identity in summary.pop("identities").items():
            if name == "start":
                summary["untranslated"] = (summary["untranslated"] or {}) | identity
            elif name != "model":
                summary["baselines"][name] = summary["baselines"].get(name, {}) | identity
    return summary


def open_run(folder: FileName) -> StoredRun:
    """Open a run's folder of any released format.

    Raises:
        ValueError: If it holds no run, or one of a later format.
    """
    folder = Path(folder).expanduser()
    config = read_config(folder / CONFIG)
    if config is None or (record := read_record(folder)) is None:
        raise ValueError(f"{folder} holds no run; give the folder that a recipe wrote, with {CONFIG} in it")
    return StoredRun(folder, *config, record, _read_summary(folder))


# Checkpoints, apart from their weights


def _checkpoint_1_to_2(checkpoint: State) -> None:
    """Format 1 kept the state of all learning-rate control in one flat dict."""
    saved = checkpoint[CHECKPOINT_KEY]
    old = saved["progress"]

    def taken(*names: str) -> dict[str, Any]:
        return {name: old[name] for name in names if old.get(name) is not None}

    guard = saved.pop("guard")
    saved["controller"] = {
        "rates": taken("base_lr", "effective_lr"),
        "rule": taken("slice_curvature", "network_curvature"),
        "schedule": taken("converged", "best", "stalled", "cooling", "reheats", "hot_below"),
        "guard": guard | taken("start"),
    }
    saved["progress"] = taken("batches", "converged")
    if saved["module"] == "DatasetFlow" and checkpoint.get("hyper_parameters", {}).get("lr") == "auto":
        # The rate was folded into the velocity, and now multiplies it.
        rate = (old["effective_lr"] or 1.0) / guard["rate_share"]
        for optimizer in checkpoint.get("optimizer_states", []):
            for state in optimizer["state"].values():
                if state.get("momentum_buffer") is not None:
                    state["momentum_buffer"] = state["momentum_buffer"] / rate


def _checkpoint_2_to_3(checkpoint: State) -> None:
    saved = checkpoint[CHECKPOINT_KEY]
    saved["progress"].pop("spread", None)
    saved["progress"]["finished_within"] = None


_SCHEMA_FIELDS = {"kept": "covariates", "profiles": "imputers", "completion": "category_sampler"}


def _checkpoint_3_to_4(checkpoint: State) -> None:
    """A module held a table's whole schema, and a harmoniser kept its own among its hyperparameters."""
    saved = checkpoint[CHECKPOINT_KEY]
    old = saved.get("schema") or checkpoint.get("hyper_parameters", {}).pop("schema", {})
    saved["schema"] = {_SCHEMA_FIELDS.get(name, name): value for name, value in old.items()} or None
    saved["columns"] = old.get("columns")
    saved["limits"] = old.get("limits")
    if saved.get("module") == "DatasetFlow":
        checkpoint["hyper_parameters"]["pair_by_name"] = False


def _checkpoint_4_to_5(checkpoint: State) -> None:
    """A translator or a generator goes on from the weights that it predicts with, so its optimiser starts afresh."""
    saved = checkpoint[CHECKPOINT_KEY]
    limits = saved.pop("limits", None)
    seconds = saved.get("progress", {}).pop("seconds", {})
    if saved.get("module") in ("ResidualTranslator", "SWGenerator"):
        saved["seconds"] = seconds
        saved["controller"]["guard"] |= {"limit": None, "window": [], "good": {}}
        checkpoint["hyper_parameters"]["effort"] = 1
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = []
        if limits is not None:
            checkpoint["state_dict"]["limits"] = limits


_CHECKPOINT_STEPS: list[Callable[[State], None]] = [
    _checkpoint_1_to_2,
    _checkpoint_2_to_3,
    _checkpoint_3_to_4,
    _checkpoint_4_to_5,
]


def migrate_checkpoint(checkpoint: State) -> None:
    """In place. Its weights are migrated as they are loaded, as bare weights are."""
    version = checkpoint[CHECKPOINT_KEY]["format"]
    _check_format("the checkpoint", version)
    for step in _CHECKPOINT_STEPS[version - 1 :]:
        step(checkpoint)
    checkpoint[CHECKPOINT_KEY]["format"] = FORMAT


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A run's checkpoint, in the present format. Nothing but tensors and plain values is unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not read the checksums
            if (member := archive.testzip()) is not None:
                raise ValueError(f"the checksum of {member} is wrong")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        migrate_checkpoint(checkpoint)
    except _LaterFormatError:
        raise
    except Exception as error:  # torch raises half a dozen kinds
        raise ValueError(
            f"{path} is damaged ({first_line(error)}); restore it, or start again with --overwrite"
        ) from error
    return checkpoint


def migrated_callback_state(saved: dict[str, Any], p: float, root: bool) -> dict[str, Any]:
    """Format 1 of ``ESSFCallback`` had one estimate, and did not keep its p and root. So it is measured again."""
    _check_format("the callback's state", saved["format"])
    later = {"readouts": [], "sightings": [], "has_warned": False}
    if saved["format"] > 1:
        return later | saved
    estimate = {name: saved[name] for name in ("effective_dim", "ambient_dim", "scaling")}
    estimate |= {"p": p, "root": root, "source": "the checkpoint", "due_at": 0, "count": saved["estimates"]}
    estimates = {} if saved["scaling"] is None else {"": estimate}
    return later | {
        "batches": saved["batches"],
        "look_at": 0,
        "applied": None,
        "has_terms": False,
        "estimates": estimates,
        "lanes": [],
    }


# Weights, which name no format and are known by their keys


def migrate_loss_weights(state: State, prefix: str) -> None:
    """In format 1, the loss and the slicers kept dicts in the ``state_dict``, where they now keep one tensor."""
    for key, saved in state.items():
        if not (key.startswith(prefix) and isinstance(saved, dict)):
            continue
        if set(saved) == {"train", "eval"}:
            state[key] = torch.tensor([saved["train"], saved["eval"]])
        elif "calls" in saved and set(saved) <= {"calls", "adam"}:
            adam = saved.get("adam", {})
            parts = [adam[name].cpu().double().flatten() for name in ("step", "layer", "mean", "square") if adam]
            state[key] = torch.cat([torch.tensor([saved["calls"]], dtype=torch.float64), *parts])


def _put(state: State, prefix: str, part: Mapping[str, Any]) -> None:
    state.update({prefix + key: value for key, value in part.items()})


def _taken(state: State, prefix: str) -> dict[str, Any]:
    """Remove all that is below ``prefix``, and return it under today's names."""
    names = {"frame": "coordinates", "kept": "best_weights", "inlet": "project", "outlet": "lift"}
    return {
        ".".join(names.get(part, part) for part in key.removeprefix(prefix).split(".")): state.pop(key)
        for key in [key for key in state if key.startswith(prefix)]
    }


class _Stored(NamedTuple):
    """An operation. One of no ``kind`` is a stage of the user's."""

    kind: str | None
    tensors: State
    arguments: Mapping[str, Any] = {}
    name: str | None = None


def _put_map(state: State, prefix: str, operations: Sequence[_Stored]) -> None:
    for place, operation in enumerate(operations):
        _put(state, f"{prefix}operations.{place}.", operation.tensors)
    entries = [{"kind": one.kind, "arguments": dict(one.arguments), "name": one.name} for one in operations]
    state[f"{prefix}_extra_state"] = packed(entries)


def migrate_model(state: State, prefix: str, settings: Mapping[str, Any], is_own_network: bool = False) -> None:
    """Before format 5, a model was a network in its coordinates, between two chains of stages. It becomes one map.

    Args:
        state: Holds the weights of a translator or a generator below ``prefix``, and is changed in place.
        prefix: Of their keys.
        settings: The module's hyperparameters.
        is_own_network: Whether the network is the user's.
    """
    if f"{prefix}learner._extra_state" in state or not below(state, f"{prefix}network."):
        return
    ours = ("before", "after", "network", "coordinates", "frame", "kept", "best_weights", "teacher")
    old: dict[str, Any] = {}
    for part in ours:
        name = {"frame": "coordinates", "kept": "best_weights"}.get(part, part)
        # A network of the user's keeps its own names.
        found = _taken(state, f"{prefix}{part}.") if part in ("before", "after", "coordinates", "frame") else {}
        found |= {key: state.pop(f"{prefix}{part}.{key}") for key in below(state, f"{prefix}{part}.")}
        _put(old, f"{name}.", found)
    units = {name: state.pop(prefix + name) for name in ("unit", "centre", "input_unit") if prefix + name in state}
    coordinates = below(old, "coordinates.")
    if units and "units" not in coordinates:  # formats 1 and 2 kept the paper's units outside the coordinates
        coordinates = {"fitted": (units["unit"] != 1) | units["centre"].any()} | ({} if is_own_network else units)
    levels = [len(classes or ()) for classes in (settings.get("keep") or {}).values()]
    before, after = (_operations(below(old, f"{name}."), levels) for name in ("before", "after"))
    if (limits := state.pop(f"{prefix}limits", None)) is not None:
        after.append(_Stored("Limits", {"limits": limits}))

    kept_step = int(old["best_weights._extra_state"][0]) if "best_weights._extra_state" in old else -1
    network = below(old, "best_weights.network." if kept_step >= 0 else "network.")
    body = _body(coordinates, settings, is_own_network)
    _put(body.tensors, "network.", network)
    is_left_out = "teacher._extra_state" in old and bool(old["teacher._extra_state"][1])
    _put_map(state, f"{prefix}learner.map.", [*before, *[body] * (not is_left_out), *after])
    _put_map(state, f"{prefix}learner.aside.", [body] * is_left_out)
    if "best_weights._extra_state" in old:
        _put(state, f"{prefix}learner.kept.", network)
    choices = {"start_length": len(before) if coordinates["fitted"] else None, "is_finished": True}
    state[f"{prefix}learner._extra_state"] = packed(choices | {"kept_step": kept_step if kept_step >= 0 else None})


def _body(old: State, settings: Mapping[str, Any], is_own_network: bool) -> _Stored:
    """Each of the earlier kinds of coordinates is known by its keys."""
    if "length" in old:
        tensors = {name: value for name, value in old.items() if name not in ("fitted", "unit")}
        return _Stored("Flow", tensors, {"passes": 4, "order": 1})
    one = torch.ones(())
    new = {"centres": torch.zeros(2), "units": torch.ones(2), "varies": one, "bounds": torch.empty(0)}
    new |= {f"{name}.rest": one for name in ("start", "project", "lift", "view", "back")}
    if "bounds" in old:
        new |= {"centres": old["centre"].repeat(2, 1), "bounds": old["bounds"], "lift.core": old["lift"]}
        new |= {"project.core": old["project"], "view.core": old["project"]}
    elif "target_centre" in old:
        new |= {key.replace("inverse.", "back."): value for key, value in old.items() if "." in key}
        new["centres"] = torch.stack([old.get("source_centre", old["target_centre"]), old["target_centre"]])
        new |= {"units": old["units"].repeat(2, 1), "varies": old["varies"]}
        new |= {"start.core": old["start"]} if "start" in old else {}
    elif "centre" in old:
        new |= {"centres": old["centre"].repeat(2, 1), "units": old["unit"].repeat(2)}
        new["project.rest"] = old["unit"] / old.get("input_unit", old["unit"])
    classes = [settings["num_classes"]] if settings.get("num_classes") else []
    of_noise = "noise_dim" in settings and "bounds" not in old
    arguments = {"levels": classes, "of_noise": of_noise, "takes_labels": is_own_network and bool(classes)}
    return _Stored("Residual", new, arguments)


def migrate_map(state: State, prefix: str, levels: Sequence[int]) -> None:
    """A chain of stages, from before format 5, becomes a map. ``levels`` are those of its kept columns."""
    entries = state.get(f"{prefix}_extra_state")
    if entries is not None and not below(state, f"{prefix}operations."):
        _put_map(state, prefix, _operations(_taken(state, prefix), levels))


def _operations(chain: State, levels: Sequence[int]) -> list[_Stored]:
    if (flags := chain.get("_extra_state")) is None:
        return []
    stages: list[State]
    if len(flags) and flags.max() > 1:
        stages = [below(chain, f"stages.{place}.") for place in range(len(unpacked(flags)))]
    else:
        stages = _stages_of_format_3(chain)
    return [operation for stage in stages for operation in _of_stage(stage, levels)]


def _stages_of_format_3(chain: State) -> list[State]:
    """It stored the whole tree of a preset's candidates, with a flag on those that were in use."""
    stages: list[State] = []
    for place in chain["_extra_state"].nonzero()[:, 0].tolist():
        stage = below(chain, f"stages.{place}.")
        stages += _stages_of_format_3(below(stage, "choice.")) if "choice._extra_state" in stage else [stage]
    return stages


# The earlier stages that are operations as they stand, by what each held directly.
_KINDS_OF_STAGE = {
    "centres matrix units": "Affine",
    "functions kinds least": "Quantiles",
    "directions knots subspace": "SlicedSteps",
    "alignment centres forced groups ratios subspace": "Shares",
}


def _of_stage(stage: State, levels: Sequence[int]) -> list[_Stored]:
    parts = " ".join(sorted({key.partition(".")[0] for key in stage} - {"into", "then"}))
    largest = torch.finfo(torch.float32).max
    if parts == "shift":
        tensors = {"centres": torch.stack([0 * stage["shift"], stage["shift"]]), "units": torch.ones(2)}
        return [_Stored("Affine", tensors | {"matrix.rest": torch.ones(())}, name="mean shift")]
    if parts == "is_whole":
        steps = stage["is_whole"]
        return [
            _Stored(
                "Limits", {"limits": torch.stack([0 * steps - largest, 0 * steps + largest, steps])}, {}, "rounding"
            )
        ]
    if parts == "ends slopes":
        (low, high), slopes = stage["ends"], stage["slopes"]
        reach = high - low
        knots = [[low - reach, low, high, high + reach], [low - reach * slopes[0], low, high, high + reach * slopes[1]]]
        tensors = {
            "functions.knots": torch.stack([torch.stack(side, dim=1) for side in knots]),
            "least": 0 * low - largest,
        }
        return [
            _Stored("Quantiles", tensors | {"kinds": torch.stack([(slopes < 1).any(0).float(), 0 * low])}, {}, "tails")
        ]
    if parts == "laws scales subspace units":
        radial = _Stored("Radial", {key: value for key, value in stage.items() if not key.startswith("then.")})
        return [radial, *(_of_stage(then, levels) if (then := below(stage, "then.")) else [])]
    if parts == "bounds factors means rest rest_scales roots shares subspace":
        return [_Stored("Mixture", {key: value for key, value in stage.items() if key not in ("roots", "shares")})]
    if parts == "inner least out":
        tensors = {key: value for key, value in stage.items() if key not in ("inner.roots", "inner.shares")}
        return [_Stored("NormalScores", tensors, {"of_source": "into.knots" in stage})]
    if "class_shifts" in stage and "balance" in stage:
        return [_Stored("Covariates", stage, {"levels": list(levels), "free": "shares.centres" in stage})]
    return [_Stored(_KINDS_OF_STAGE.get(parts), stage)]
