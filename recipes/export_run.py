"""Write a run's model as a file that works without this package."""

from collections.abc import Sequence
from pathlib import Path

from sw_lightning._runs._messages import say
from sw_lightning.harmonize import HarmonizingMap
from sw_lightning.maps import Generation, Model
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._parsing import parse
from sw_lightning.trained import export, load, schema_of


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(flags.Export, arguments)
    if Path(options.output).expanduser().exists() and not options.overwrite:
        raise ValueError(f"{options.output} exists; give --overwrite to replace it, or another --output")
    export(model := load(options.run), options.output, options.with_context)
    say(f"Wrote {options.output}.")
    if isinstance(model, Generation):
        say(f"It takes standard normal float32 noise of shape (rows, {model.noise_dim}).")
    if isinstance(model, HarmonizingMap):
        batches = ", ".join(f"{number} for {name}" for number, name in enumerate(model.schema.batches))
        say(f"Its second input is each row's batch, as int64: {batches}.")
    if isinstance(model, Model | HarmonizingMap):
        columns = schema_of(model).columns
        names = f": {', '.join(columns)}" if columns else ""
        say(f"Its rows are float32, with {model.dim} columns{names}.")
        for name, classes in schema_of(model).covariates.items() if options.with_context else ():
            codes = ", ".join(f"{number} for {one}" for number, one in enumerate(classes or ())) or "a number"
            say(f"The next column of its context is {name}: {codes}, or NaN if it is not known.")


if __name__ == "__main__":
    main()
