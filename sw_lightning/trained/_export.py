"""Files that run without this package."""

from __future__ import annotations

import warnings
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from sw_lightning import modules
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._common.paths import FileName, from_extra, replacing
from sw_lightning.color import Look
from sw_lightning.harmonize import HarmonizingMap

if TYPE_CHECKING:
    from sw_lightning.trained._load import Model


def export(model: Model, path: FileName) -> None:
    """Write a translator or generator as ``.pt2`` or ``.onnx``, or a colour look as a ``.cube`` lookup table.

    The network takes any number of float32 rows, with all scaling inside. A translator's input, "source", has the
    source's columns in their order. A generator's, "noise", is standard normal, of shape (rows, noise_dim).
    A harmoniser also takes "batch", each row's place in ``schema.batches`` as int64. Kept columns are no input, and are
    predicted from the rows.

    Raises:
        ValueError: If the file's type does not suit the model, or ONNX is wanted without the ``onnx`` extra.
    """
    path = Path(path).expanduser()
    if not isinstance(model, Look | modules.ResidualTranslator | modules.SWGenerator | HarmonizingMap):
        raise ValueError("a flow moves only its own points, so it has no map to export; train with translate")
    suffixes = (".cube",) if isinstance(model, Look) else (".pt2", ".onnx")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot export this run to {path}; name a {' or '.join(suffixes)} file")
    with replacing(path) as partial:
        if isinstance(model, Look):
            partial.write_text(model.cube(), encoding="ascii")
        else:
            _export_network(model, partial)


def _export_network(model: modules.ResidualTranslator | modules.SWGenerator | HarmonizingMap, path: Path) -> None:
    if isinstance(model, HarmonizingMap):
        whole: nn.Module = model
        inputs = {"source": torch.zeros(4, model.dim), "batch": torch.zeros(4, dtype=torch.int64)}
    else:
        with in_eval_mode(model):
            whole = model.chain()
        inputs = {
            "noise" if isinstance(model, modules.SWGenerator) else "source": model.example_inputs(4).cpu().float()
        }
    forward = deepcopy(whole).cpu().float().requires_grad_(False).eval()
    rows = torch.export.Dim("rows", max=2**40)  # torch 2.7 cannot export a slice with no bound on the rows
    example = tuple(inputs.values())
    shapes = tuple({0: rows} for _ in inputs)
    if path.suffix.lower() == ".pt2":
        program = torch.export.export(forward, example, dynamic_shapes=shapes, strict=False)
        for node in program.graph.nodes:  # these hold this machine's paths
            node.meta.pop("stack_trace", None)
        with path.open("wb") as file:
            torch.export.save(program, file)
        return
    from_extra("onnxscript", "onnx", "export to ONNX")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's own internals
        # The optimiser would fold the scaling into the weights, which rounds columns that lie far from zero.
        exported: Any = torch.onnx.export(
            forward,
            example,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_shapes=shapes,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    for operation in exported.model.graph:
        operation.metadata_props.clear()
    exported.save(path, external_data=False)
