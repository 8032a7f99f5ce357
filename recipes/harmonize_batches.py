"""Remove the differences between the batches of a table or an AnnData file."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from sw_lightning._common.paths import split_key
from sw_lightning._common.settings import ColumnChoice, converted
from sw_lightning._runs._messages import say
from sw_lightning.estimators import Harmonizer
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._start import start
from sw_lightning.tables import check_output
from sw_lightning.trained import apply, check_place


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options, run = start(flags.Harmonize, arguments, Harmonizer.outputs)
    if options.output is not None:
        check_output(Path(options.output), split_key(options.table)[0])
        check_place(options.table, Path(options.output).expanduser(), options.overwrite)
    if options.extend is None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The kept column")  # the report says it
            harmonizer = converted(options, Harmonizer).fit(options.table)
        message = f"\nData: {options.table}\n{harmonizer.report_}"
    else:
        harmonizer = Harmonizer.load(options.extend)
        known = len(harmonizer.batches_)
        message = f"Added {', '.join(harmonizer.partial_fit(options.table).batches_[known:]) or 'no batch'}."
    harmonizer.summary_["settings"] = run.settings if options.extend is None else harmonizer.summary_["settings"]
    harmonizer.write(run)
    say(f"{message}\nThe run is in {run.folder}")
    if options.output is not None:
        choice = ColumnChoice(encoding=options.encoding, header=options.header, use_lines=options.use_lines)
        count = apply(
            run.folder, options.table, options.output, choice=choice, raw_text=options.raw_text, overwrite=True
        )
        say(f"Wrote {options.output}, with {count:,} rows.")


if __name__ == "__main__":
    main()
