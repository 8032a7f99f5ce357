"""An MkDocs hook. The reference's reader does not follow setuptools' package-dir mapping, so it is given a copy."""

import shutil
import tempfile
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority

_ROOT = Path(__file__).parents[1]
_folder = tempfile.TemporaryDirectory()


@event_priority(100)
def on_config(config: MkDocsConfig) -> None:
    for source, place in (("sw_lightning", ""), ("callbacks", "callbacks"), ("datamodules", "datamodules")):
        shutil.copytree(_ROOT / source, Path(_folder.name, "sw_lightning", place), dirs_exist_ok=True)
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_folder.name]
