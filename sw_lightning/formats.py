"""What runs and checkpoints hold, and every step that brings an older format up to the present one.

No other file knows that there are older formats.
"""

import json
import re
import zipfile
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from sw_lightning._common.paths import FileName, first_line, naming

FORMAT = 4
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


_CHECKPOINT_STEPS: list[Callable[[State], None]] = [_checkpoint_1_to_2, _checkpoint_2_to_3, _checkpoint_3_to_4]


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


def _rename(state: State, prefix: str, pattern: str, replacement: str) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        state[prefix + re.sub(pattern, replacement, key.removeprefix(prefix))] = state.pop(key)


def _rename_projections(state: State, prefix: str) -> None:
    _rename(state, prefix, r"(^|subspace\.)inlet\b", r"\1project")
    _rename(state, prefix, r"(^|subspace\.)outlet\b", r"\1lift")


def migrate_network_weights(state: State, prefix: str, expected: State) -> None:
    """``expected`` is the ``state_dict`` of the translator or the generator that loads them."""
    if f"{prefix}unit" in state:  # Formats 1 and 2 had no stages, and kept the paper's units outside the coordinates.
        units = {name: state.pop(prefix + name) for name in ("unit", "centre", "input_unit") if prefix + name in state}
        state.setdefault(f"{prefix}frame.fitted", ((units["unit"] != 1) | units["centre"].any()).float())
        for name, value in units.items():
            if f"{prefix}coordinates.{name}" in expected:
                state[f"{prefix}frame.{name}"] = value
        state[f"{prefix}before._extra_state"] = state[f"{prefix}after._extra_state"] = packed([])
    if f"{prefix}frame.fitted" in state:
        _rename_projections(state, f"{prefix}frame.")
        _rename(state, prefix, r"^frame\.", "coordinates.")
        _rename(state, prefix, r"^kept\.", "best_weights.")
    if f"{prefix}teacher._extra_state" in expected and f"{prefix}teacher._extra_state" not in state:
        # Before format 4 no network was taught, and these weights must not be taught over.
        state.update(_renamed_copy(state, f"{prefix}network.", f"{prefix}teacher.network."))
        state[f"{prefix}teacher._extra_state"] = torch.tensor([1, 0])


def _renamed_copy(state: State, old: str, new: str) -> State:
    return {new + key: value for key, value in _below(state, old).items()}


def widths_of_untaught_chain(state: State, prefix: str) -> list[int] | None:
    """The hidden widths, if these are weights of the "chain" of format 3, whose network was a plain perceptron."""
    is_chain = any(f"{prefix}{owner}.bounds" in state for owner in ("frame", "coordinates"))
    layers = [value for key, value in _below(state, f"{prefix}network.").items() if re.fullmatch(r"\d+\.weight", key)]
    return [len(weight) for weight in layers if weight.ndim == 2][:-1] if is_chain and layers else None


# The stages of format 3, by what each held directly.
_STAGES_OF_FORMAT_3 = {
    "shift": "ShiftStage",
    "centres matrix units": "GaussianStage",
    "functions kinds least": "ColumnStage",
    "directions knots subspace": "SlicedStage",
    "laws scales subspace units": "SpreadStage",
    "bounds factors means rest rest_scales roots shares subspace": "MixtureStage",
    "alignment centres forced groups ratios subspace": "SharesStage",
    "inner least out": "NormalScoresStage",
}


def migrate_chain(state: State, prefix: str) -> None:
    """Format 3 stored the tree of a preset's candidates, the losers too. It becomes the list of the fitted stages."""
    flags = state.get(f"{prefix}_extra_state")
    if flags is None or (len(flags) and flags.max() > 1):
        return
    old = {key.removeprefix(prefix): state.pop(key) for key in [key for key in state if key.startswith(prefix)]}
    entries: list[dict[str, Any]] = []
    for candidate, (in_use, stage) in enumerate(_candidates_of_format_3(old, True)):
        if in_use:
            state.update({f"{prefix}stages.{len(entries)}.{key}": value for key, value in stage.items()})
            entries.append(_entry_of_format_3(stage) | {"candidate": candidate})
    state[f"{prefix}_extra_state"] = packed(entries)
    _rename_projections(state, prefix)


def _below(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _candidates_of_format_3(chain: State, is_reached: bool) -> list[tuple[bool, State]]:
    candidates = []
    for index, in_use in enumerate(chain["_extra_state"].bool().tolist()):
        stage = _below(chain, f"stages.{index}.")
        if "choice._extra_state" in stage:
            candidates += _candidates_of_format_3(_below(stage, "choice."), is_reached and in_use)
        else:
            candidates.append((is_reached and in_use, stage))
    return candidates


def _entry_of_format_3(stage: State) -> dict[str, Any]:
    """A stage of no known kind is built by the plan, as the covariates' is, whose arguments were not stored."""
    parts = {key.partition(".")[0] for key in stage}
    kind = _STAGES_OF_FORMAT_3.get(" ".join(sorted(parts - {"into", "then"})))
    arguments: dict[str, Any] = {"of_source": "into" in parts} if "inner" in parts else {}
    for part, argument in (("inner", "make"), ("then", "then")):
        if part in parts:
            arguments[argument] = _entry_of_format_3(_below(stage, f"{part}."))["kind"]
    return {"kind": None if None in arguments.values() else kind, "arguments": arguments}
