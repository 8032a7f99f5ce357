"""Train a residual translator between two sets of latents."""

from collections.abc import Sequence

from sw_lightning import ResidualTranslator
from sw_lightning._checks import choose
from sw_lightning.datamodules import FFHQLatentsDataModule
from sw_lightning.recipes._console import console
from sw_lightning.recipes._network_task import PICTURES, add_network_flags, add_report_flags, held_out, train_network
from sw_lightning.recipes._options import add_slicer_flags, add_training_flags, base_parser
from sw_lightning.recipes._run import Run


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("translate", __doc__)
    parser.add_argument("--task", type=str, default="m2f", help="m2f, f2m, a2c or c2a: male, female, adult, child")
    parser.add_argument("--source", type=str | None, help="your own source points, in place of --data")
    parser.add_argument("--target", type=str | None, help="your own target points")
    add_network_flags(parser)
    add_slicer_flags(parser)
    add_training_flags(parser, steps=None)
    add_report_flags(parser)
    run = Run(parser, arguments, ["translated.npy", *PICTURES])

    def save_translation(translator: ResidualTranslator, data: FFHQLatentsDataModule) -> None:
        run.save_array("translated.npy", translator.predict(held_out(data)[0]))

    train_network(run, choose("task", run.options.task, ("m2f", "f2m", "a2c", "c2a")), save_translation)


if __name__ == "__main__":
    main()
