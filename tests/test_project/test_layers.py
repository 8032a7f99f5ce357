"""Imports run one way, and never into another subpackage's private files."""

import ast
import re
import subprocess
import sys

import pytest
from support import ROOT

CORE = [
    "_common",
    "formats",
    "transport",
    "theory",
    "slicers",
    "loss",
    "busemann",
    "labelled",
    "metrics",
    "rates",
    "maps",
    "stages",
    "fitting",
    "modules",
    "files",
    "color",
    "callbacks",
    "datamodules",
]
TOOLKIT = [
    "settings",
    "pictures",
    "tables",
    "comparison",
    "reports",
    "harmonize",
    "_runs",
    "trained",
    "estimators",
    "recipes",
]
ROOMS = [*CORE, *TOOLKIT]


def files_of(room):
    return [*ROOT.glob(f"sw_lightning/{room}.py"), *ROOT.glob(f"sw_lightning/{room}/*.py"), *ROOT.glob(f"{room}/*.py")]


def imported(room):
    """Each import from this package, as the parts of its dotted name after ``sw_lightning``."""
    for path in files_of(room):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if package == "sw_lightning" and parts and parts[0] in ROOMS:
                        yield parts


def test_every_room_is_listed():
    inside = {path.stem for path in ROOT.glob("sw_lightning/*") if not path.name.startswith(("__", "py."))}
    assert inside | {"callbacks", "datamodules", "recipes"} == set(ROOMS)


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_from_those_before_it_and_not_their_private_files(room):
    others = [parts for parts in imported(room) if parts[0] != room]
    assert {parts[0] for parts in others} <= set(ROOMS[: ROOMS.index(room)])
    assert [parts for parts in others if parts[0] != "_runs" and any(part[0] == "_" for part in parts[1:])] == []


def test_only_formats_tests_a_version():
    sources = [path for room in ROOMS if room != "formats" for path in files_of(room)]
    assert [
        path.name for path in sources if re.search(r'(\["format"\]|\.format) *[<>]|\bFORMAT *[<>=!]', path.read_text())
    ] == []


@pytest.mark.parametrize(
    ("before", "statement", "unwanted"),
    [
        ("lightning", "from sw_lightning import SlicedWassersteinLoss, SWGenerator, callbacks", "pandas pyarrow"),
        ("os", "import sw_lightning.recipes._command, sw_lightning.recipes.ffhq_translate", "torch sklearn"),
    ],
)
def test_what_is_light_stays_light(before, statement, unwanted):
    script = f"import sys, {before}; known = {{*sys.modules}}; {statement}; print(*{{*sys.modules}} - known)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert loaded and not {*unwanted.split(), "sw_lightning.files", "sw_lightning.tables"} & set(loaded)


@pytest.mark.parametrize("run", ["format-1/translate", "format-3/chain-generator", "format-4/taught"])
def test_a_stored_model_runs_without_lightning_or_any_fitting_code(run):
    uses = ["--count", "3"] if "generator" in run else ["--input", "rows.npy"]
    script = (
        "import sys, numpy, sw_lightning; from sw_lightning.recipes.apply_run import main\n"
        "numpy.save('rows.npy', numpy.eye(sw_lightning.load(sys.argv[1]).dim))\n"
        "main([*sys.argv[1:], '--output', 'made.npy']); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, ROOT / "tests/fixtures" / run, *uses]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "sw_lightning.maps" in loaded
    assert loaded & {"lightning", *(f"sw_lightning.{room}" for room in ("stages", "fitting", "modules"))} == set()
