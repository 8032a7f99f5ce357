"""Use a finished run: translate or recolour new data, or draw samples."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from sw_lightning._runs._messages import say
from sw_lightning._runs._options import chosen_device
from sw_lightning.recipes._console import console
from sw_lightning.recipes._options import add_accelerator_flag, add_column_flags, add_missing_flag, column_choice
from sw_lightning.trained import apply


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="sw-lightning apply", description=__doc__, print_config=None)
    parser.add_argument("run", help="the folder of a translate, generate, harmonize or color run")
    parser.add_argument("--input", help="a file of rows, a picture, or a folder of pictures")
    parser.add_argument(
        "--output", required=True, help="a .npy, .csv, .tsv, .parquet or .h5ad file, a picture, or a folder"
    )
    parser.add_argument("--count", type=int | None, help="the number of samples, for a generator")
    parser.add_argument("--strength", type=float | None, help="the share of the way to move, from 0 to 1")
    parser.add_argument(
        "--keep-luminance", action="store_true", help="for a colour run: change hue and saturation only"
    )
    parser.add_argument("--raw-text", action="store_true", help="do not escape text that a spreadsheet would run")
    parser.add_argument("--overwrite", action="store_true", help="replace --output")
    parser.add_argument("--seed", type=int, default=0, help="chooses a generator's samples")
    add_column_flags(parser)
    add_missing_flag(parser)
    add_accelerator_flag(parser)
    options = parser.parse_args(arguments)
    settings = {name: options[name] for name in ("count", "strength", "raw_text", "overwrite", "seed")}
    settings |= {"keep_luminance": options.keep_luminance or None, "choice": column_choice(options)}
    count = apply(options.run, options.input, options.output, device=chosen_device(options), **settings)
    say(f"Wrote {options.output}, with {count:,} result(s).")


if __name__ == "__main__":
    main()
