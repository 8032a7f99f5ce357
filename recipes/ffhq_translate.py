"""Train a residual translator between two sets of rows or pictures, and compare it with closed forms."""

from collections.abc import Sequence

from sw_lightning._common.checks import choose
from sw_lightning._runs._files import DECODER
from sw_lightning.estimators import Translator
from sw_lightning.recipes._console import console
from sw_lightning.recipes._network_task import add_network_flags, add_report_flags, train_network
from sw_lightning.recipes._options import (
    add_column_flags,
    add_keep_flag,
    add_kinds_flags,
    add_slicer_flags,
    add_training_flags,
    base_parser,
)
from sw_lightning.recipes._run import Run


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("translate", __doc__)
    parser.add_argument("--task", type=str, default="m2f", help="m2f, f2m, a2c or c2a: male, female, adult, child")
    parser.add_argument(
        "--source", type=str | None, help="your own source, a file or a folder of pictures, in place of --data"
    )
    parser.add_argument("--target", type=str | None, help="your own target")
    parser.add_argument(
        "--shares",
        choices=["equal", "free"],
        default="equal",
        help="free lets groups have different shares in the two sets",
    )
    add_keep_flag(parser)
    add_network_flags(parser)
    add_column_flags(parser)
    add_kinds_flags(parser)
    add_slicer_flags(parser, default=None)
    add_training_flags(parser, steps=None)
    add_report_flags(parser)
    run = Run(parser, arguments, [*Translator.outputs, DECODER])
    train_network(run, choose("task", run.options.task, ("m2f", "f2m", "a2c", "c2a")))


if __name__ == "__main__":
    main()
