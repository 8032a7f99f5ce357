"""Write a run's model as a file that works without this package."""

from collections.abc import Sequence
from pathlib import Path

from sw_lightning._runs._messages import say
from sw_lightning.harmonize import HarmonizingMap
from sw_lightning.modules import ResidualTranslator, SWGenerator
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._parsing import parse
from sw_lightning.trained import export, load, schema_of


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(flags.Export, arguments)
    if Path(options.output).expanduser().exists() and not options.overwrite:
        raise ValueError(f"{options.output} exists; give --overwrite to replace it, or another --output")
    export(model := load(options.run), options.output)
    say(f"Wrote {options.output}.")
    if isinstance(model, SWGenerator):
        say(f"It takes standard normal float32 noise of shape (rows, {model.noise_dim}).")
    if isinstance(model, HarmonizingMap):
        batches = ", ".join(f"{number} for {name}" for number, name in enumerate(model.schema.batches))
        say(f"Its second input is each row's batch, as int64: {batches}.")
    if isinstance(model, ResidualTranslator | SWGenerator | HarmonizingMap):
        columns = schema_of(model).columns
        names = f": {', '.join(columns)}" if columns else ""
        say(f"Its rows are float32, with {model.dim} columns{names}.")


if __name__ == "__main__":
    main()
