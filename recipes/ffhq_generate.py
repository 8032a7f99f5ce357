"""Train a generator of rows or pictures, and compare it with closed forms."""

from collections.abc import Sequence

from sw_lightning._runs._files import DECODER
from sw_lightning.estimators import Synthesizer
from sw_lightning.recipes._console import console
from sw_lightning.recipes._network_task import add_network_flags, add_report_flags, train_network
from sw_lightning.recipes._options import (
    add_column_flags,
    add_kinds_flags,
    add_slicer_flags,
    add_training_flags,
    base_parser,
)
from sw_lightning.recipes._run import Run


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("generate", __doc__)
    parser.add_argument("--target", type=str | None, help="your own file or folder of pictures, in place of --data")
    parser.add_argument("--noise-dim", type=int | None, help="the dimension of the noise; by default the preset's")
    parser.add_argument("--samples", type=int, default=2000, help="the rows of samples.npy")
    add_network_flags(parser)
    add_column_flags(parser)
    add_kinds_flags(parser)
    add_slicer_flags(parser, default=None)
    add_training_flags(parser, steps=None)
    add_report_flags(parser)
    train_network(Run(parser, arguments, [*Synthesizer.outputs, DECODER], may_change=["samples"]), "generate")


if __name__ == "__main__":
    main()
