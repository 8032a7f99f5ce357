"""Write a run's model as a file that works without this package."""

from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser

from sw_lightning._runs._messages import say
from sw_lightning.color import Look
from sw_lightning.modules import SWGenerator
from sw_lightning.recipes._console import console
from sw_lightning.stages import HarmonizingMap
from sw_lightning.trained import SavedRun, export


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="sw-lightning export", description=__doc__, print_config=None)
    parser.add_argument("run", help="the folder of a translate, generate, harmonize or color run")
    parser.add_argument("--output", required=True, help="a .pt2 or .onnx file or, for a colour run, a .cube file")
    parser.add_argument("--overwrite", action="store_true", help="replace --output")
    options = parser.parse_args(arguments)
    if Path(options.output).expanduser().exists() and not options.overwrite:
        raise ValueError(f"{options.output} exists; give --overwrite to replace it, or another --output")
    saved = SavedRun(options.run)
    export(model := saved.model(), options.output)
    say(f"Wrote {options.output}.")
    if isinstance(model, SWGenerator):
        say(f"It takes standard normal float32 noise of shape (rows, {model.noise_dim}).")
    if isinstance(model, HarmonizingMap):
        batches = ", ".join(f"{number} for {name}" for number, name in enumerate(model.schema.batches))
        say(f"Its second input is each row's batch, as int64: {batches}.")
    if not isinstance(model, Look):
        names = f": {', '.join(saved.columns)}" if saved.columns else ""
        say(f"Its rows are float32, with {model.dim} columns{names}.")


if __name__ == "__main__":
    main()
