"""Use a finished run: translate or recolour new data, or draw samples."""

from collections.abc import Sequence

from sw_lightning._common.settings import ColumnChoice, converted
from sw_lightning._runs._arguments import chosen_device
from sw_lightning._runs._messages import say
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._parsing import parse
from sw_lightning.trained import apply


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(flags.Apply, arguments)
    settings = {name: getattr(options, name) for name in ("count", "strength", "raw_text", "overwrite", "seed")}
    settings |= {"keep_luminance": options.keep_luminance or None, "choice": converted(options, ColumnChoice)}
    count = apply(options.run, options.input, options.output, device=chosen_device(options), **settings)
    say(f"Wrote {options.output}, with {count:,} result(s).")


if __name__ == "__main__":
    main()
