"""Remove the differences between the batches of a table or an AnnData file, and keep who each row is."""

from collections.abc import Sequence
from pathlib import Path

from sw_lightning._common.paths import split_key
from sw_lightning._runs._messages import say
from sw_lightning.estimators import Harmonizer
from sw_lightning.files import ColumnChoice, check_output
from sw_lightning.recipes._console import console
from sw_lightning.recipes._options import add_column_flags, add_keep_flag, add_kinds_flags, base_parser
from sw_lightning.recipes._run import Run
from sw_lightning.trained import apply, check_place


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("harmonize", __doc__, accelerator=False)
    parser.add_argument("table", help="a table, or an .h5ad file; cells.h5ad:X_pca picks its matrix")
    parser.add_argument("--batch", type=str | None, help="the column that names each row's batch")
    parser.add_argument("--output", type=str | None, help="where the harmonised rows go; --overwrite replaces it")
    parser.add_argument("--reference", type=str | None, help="the batch that stays; by default all move to a centre")
    parser.add_argument("--extend", type=str | None, help="a run to add the table's new batches to, as a new run")
    parser.add_argument("--held-out", type=float, default=1 / 7, help="the share of the rows kept for the report")
    parser.add_argument("--raw-text", action="store_true", help="do not escape text that a spreadsheet would run")
    add_keep_flag(parser)
    add_column_flags(parser)
    add_kinds_flags(parser)
    run = Run(parser, arguments, Harmonizer.outputs)
    options = run.options
    if options.output is not None:
        check_output(Path(options.output), split_key(options.table)[0])
        check_place(options.table, Path(options.output).expanduser(), options.overwrite)
    if options.extend is None:
        Harmonizer(**{name: options[name] for name in Harmonizer().get_params() if name in options}).fit(
            options.table, run=run
        )
    else:
        harmonizer = Harmonizer.load(options.extend)
        known = len(harmonizer.batches_)
        harmonizer.partial_fit(options.table)
        run.close()
        harmonizer.save(run.folder, options.overwrite)
        say(f"Added {', '.join(harmonizer.batches_[known:]) or 'no batch'}. The new run is in {run.folder}")
    if options.output is not None:
        choice = ColumnChoice(encoding=options.encoding, header=options.header, use_lines=options.use_lines)
        count = apply(
            run.folder, options.table, options.output, choice=choice, raw_text=options.raw_text, overwrite=True
        )
        say(f"Wrote {options.output}, with {count:,} rows.")


if __name__ == "__main__":
    main()
