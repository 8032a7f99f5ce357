"""Imports run one way."""

import re

import pytest
from support import ROOT

LAYERS = ["transport", "theory", "busemann", "slicers", "loss", "labelled", "metrics", "modules"]
ALLOWED = {f"sw_lightning/{name}": LAYERS[: index + 1] for index, name in enumerate(LAYERS)} | {
    "callbacks": [*LAYERS, "callbacks"],
    "datamodules": [*LAYERS, "datamodules"],
}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_layer_imports_only_those_below_it(folder):
    source = "".join(path.read_text() for path in (ROOT / folder).glob("*.py"))
    imported = set(re.findall(r"(?:from|import) sw_lightning\.([a-z]+)", source))
    assert imported and imported <= set(ALLOWED[folder])
