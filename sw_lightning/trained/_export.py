"""Files that run without this package."""

from __future__ import annotations

import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from sw_lightning._common.paths import FileName, from_extra, replacing
from sw_lightning.color import Look
from sw_lightning.harmonize import HarmonizingMap
from sw_lightning.maps import Covariates, Model


def export(model: Any, path: FileName, with_context: bool = False) -> None:
    """Write a translator or generator as ``.pt2`` or ``.onnx``, or a colour look as a ``.cube`` lookup table.

    The network takes any number of float32 rows, with all scaling inside. A translator's input, "source", has the
    source's columns in their order. A generator's, "noise", is standard normal, of shape (rows, noise_dim).
    A harmoniser also takes "batch", each row's place in ``schema.batches``, and a model with ``num_classes`` takes
    "labels", both as int64. A translator's kept columns are predicted from the rows. ``with_context`` makes them an
    input, "context", of shape (rows, kept columns): each is a number, its class's place in the schema, or NaN.

    Raises:
        ValueError: If the file's type does not suit the model, or ONNX is wanted without the ``onnx`` extra.
    """
    path = Path(path).expanduser()
    model = getattr(model, "map", model)
    if not isinstance(model, Look | Model | HarmonizingMap):
        raise ValueError("a flow moves only its own points, so it has no map to export; train with translate")
    suffixes = (".cube",) if isinstance(model, Look) else (".pt2", ".onnx")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot export this run to {path}; name a {' or '.join(suffixes)} file")
    with replacing(path) as partial:
        if isinstance(model, Look):
            partial.write_text(model.cube(), encoding="ascii")
        else:
            _export_network(model, partial, with_context)


def _export_network(model: Model | HarmonizingMap, path: Path, with_context: bool) -> None:
    forward = deepcopy(model).cpu().float().requires_grad_(False).eval()
    for buffer in forward.buffers():  # torch stores a transposed or partial view with a warning
        buffer.data = buffer.clone(memory_format=torch.contiguous_format)
    if isinstance(forward, HarmonizingMap):
        inputs = {"source": torch.zeros(4, forward.dim), "batch": torch.zeros(4, dtype=torch.int64)}
    else:
        inputs = forward.example_inputs(4)
    if with_context:
        if len(inputs) > 1 or not (kept := [one for one in forward if isinstance(one, Covariates)]):  # type: ignore[union-attr]
            raise ValueError("only a translator with kept columns has a context; leave out --with-context")
        inputs["context"] = torch.zeros(4, len(kept[0].levels))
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
