"""Files that run without this package."""

import warnings
from copy import deepcopy
from pathlib import Path

import torch

from sw_lightning._atomic import replacing
from sw_lightning._modes import in_eval_mode
from sw_lightning._paths import FileName, from_extra
from sw_lightning.color import Look
from sw_lightning.modules import ResidualTranslator, SWGenerator
from sw_lightning.trained._run import Model


def export(model: Model, path: FileName) -> None:
    """Write a translator or generator as ``.pt2`` or ``.onnx``, or a colour look as a ``.cube`` lookup table.

    The network takes any number of float32 rows, with all scaling inside. A translator's input, "source", has the
    source's columns in their order. A generator's, "noise", is standard normal, of shape (rows, noise_dim).

    Raises:
        ValueError: If the file's type does not suit the model, or ONNX is wanted without the ``onnx`` extra.
    """
    path = Path(path).expanduser()
    if not isinstance(model, Look | ResidualTranslator | SWGenerator):
        raise ValueError("a flow moves only its own points, so it has no map to export; train with translate")
    suffixes = (".cube",) if isinstance(model, Look) else (".pt2", ".onnx")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot export this run to {path}; name a {' or '.join(suffixes)} file")
    with replacing(path) as partial:
        if isinstance(model, Look):
            partial.write_text(model.cube(), encoding="ascii")
        else:
            _export_network(model, partial)


def _export_network(model: ResidualTranslator | SWGenerator, path: Path) -> None:
    with in_eval_mode(model):
        forward = deepcopy(model.chain()).cpu().float().requires_grad_(False).eval()
    example, shapes = (model.example_inputs(4).cpu().float(),), ({0: torch.export.Dim("rows")},)
    if path.suffix.lower() == ".pt2":
        with path.open("wb") as file:
            torch.export.save(torch.export.export(forward, example, dynamic_shapes=shapes), file)
        return
    from_extra("onnxscript", "onnx", "export to ONNX")
    names = ["noise" if isinstance(model, SWGenerator) else "source"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's own internals
        # The optimiser would fold the scaling into the weights, which rounds columns that lie far from zero.
        torch.onnx.export(
            forward,
            example,
            path,
            input_names=names,
            output_names=["output"],
            dynamic_shapes=shapes,
            external_data=False,
            optimize=False,
            verbose=False,
        )
