"""Imports run one way, and never into another subpackage's private files."""

import ast

import pytest
from support import ROOT

CORE = [
    "files",
    "transport",
    "theory",
    "busemann",
    "slicers",
    "loss",
    "stages",
    "encoders",
    "color",
    "labelled",
    "metrics",
    "rates",
    "tracing",
    "modules",
    "_runs",
    "trained",
]
ALLOWED = {f"sw_lightning/{name}": CORE[: index + 1] for index, name in enumerate(CORE)} | {
    "callbacks": [*CORE, "callbacks"],
    "datamodules": [*CORE, "datamodules"],
    "sw_lightning/estimators": [*CORE, "callbacks", "datamodules", "estimators"],
    "recipes": [*CORE, "callbacks", "datamodules", "estimators", "recipes"],
}


def imported(folder):
    """Each import from this package, as the parts of its dotted name after ``sw_lightning``."""
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if package == "sw_lightning" and parts and parts[0] in ALLOWED["recipes"]:
                        yield parts


def test_every_subpackage_is_listed():
    assert {path.parent.name for path in ROOT.glob("sw_lightning/*/__init__.py")} == {*CORE, "estimators"}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_layer_imports_only_public_names_from_below(folder):
    others = [parts for parts in imported(folder) if parts[0] != folder.split("/")[-1]]
    assert {parts[0] for parts in others} <= set(ALLOWED[folder])
    assert [parts for parts in others if parts[0] != "_runs" and any(part[0] == "_" for part in parts)] == []


def test_the_shared_helpers_import_no_subpackage():
    helpers = "".join(path.read_text() for path in ROOT.glob("sw_lightning/_[a-z]*.py"))
    assert helpers and not any(f"sw_lightning.{name}" in helpers for name in CORE)
