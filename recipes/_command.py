"""The ``sw-lightning`` command. It imports nothing heavy until a recipe is chosen."""

import argparse
import sys
from importlib import import_module

from sw_lightning import __version__

RECIPES = {
    "translate": ("ffhq_translate", "train a translator between two sets of rows or pictures"),
    "generate": ("ffhq_generate", "train a generator of rows or pictures"),
    "harmonize": ("harmonize_batches", "remove the differences between any number of batches"),
    "apply": ("apply_run", "use a finished run on new data"),
    "export": ("export_run", "write a run's model as .pt2, .onnx or .cube"),
    "compare": ("compare_sets", "test whether two unlabelled sets are the same"),
    "flow": ("particle_flow", "flow one point cloud into another"),
    "color": ("color_transfer", "give a photograph the colours of another"),
    "distance": ("dataset_distance", "measure distances between labelled data sets"),
    "dataset-flow": ("dataset_flow", "flow one labelled data set into another"),
    "sweep": ("lr_sweep", "compare slicers and learning rates"),
    "encode": ("encode_images", "turn pictures into latents"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="sw-lightning",
        description="Sliced-Wasserstein recipes. Each has its own --help.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="recipe", metavar="RECIPE", required=True)
    for name, (_, purpose) in RECIPES.items():
        commands.add_parser(name, help=purpose)
    recipe = parser.parse_args(sys.argv[1:2] or ["--help"]).recipe
    import_module(f"sw_lightning.recipes.{RECIPES[recipe][0]}").main(sys.argv[2:])
