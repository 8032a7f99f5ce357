"""The ``sw-lightning`` command. It imports nothing heavy until a recipe has work to do."""

import argparse
import sys
from importlib import import_module

from sw_lightning import __version__
from sw_lightning.recipes import _flags as flags

_SCRIPTS: dict[type[flags.Flags], str] = {
    flags.Translate: "ffhq_translate",
    flags.Generate: "ffhq_generate",
    flags.Harmonize: "harmonize_batches",
    flags.Apply: "apply_run",
    flags.Export: "export_run",
    flags.Compare: "compare_sets",
    flags.Flow: "particle_flow",
    flags.Color: "color_transfer",
    flags.Distance: "dataset_distance",
    flags.DatasetFlow: "dataset_flow",
    flags.Sweep: "lr_sweep",
    flags.Encode: "encode_images",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="sw-lightning", description="Sliced-Wasserstein recipes. Each has its own --help."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="RECIPE", required=True)
    for kind in _SCRIPTS:
        commands.add_parser(kind.recipe, help=str(kind.__doc__).partition(". ")[0]).set_defaults(kind=kind)
    kind = parser.parse_args(sys.argv[1:2] or ["--help"]).kind
    flags.answer_help(kind, sys.argv[2:])
    import_module(f"sw_lightning.recipes.{_SCRIPTS[kind]}").main(sys.argv[2:])
