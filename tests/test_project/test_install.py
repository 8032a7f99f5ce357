"""The built package, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
EXTRAS = ["pyarrow", "anndata", "onnx", "onnxscript", "diffusers"]  # torchmetrics imports any transformers itself
HIDING_EXTRAS = f"""
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **named: None if name in {EXTRAS} else find(name, *rest, **named)
"""
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def installed(source):
    subprocess.run([*PIP, "install", *OFFLINE, "--target", "site", source], check=True)
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "sw_lightning"}
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), str(Path("site").resolve())])}


def test_a_wheel_runs_on_two_devices_beside_a_projects_own_packages():
    shutil.copytree(
        ROOT, "copy", ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "runs", "*.egg-info", "data")
    )
    subprocess.run([*PIP, "wheel", *OFFLINE, "./copy"], check=True)
    environment = installed(next(Path().glob("*.whl")))
    for package in ("callbacks", "datamodules"):
        Path(package).mkdir()
        Path(package, "__init__.py").write_text("raise RuntimeError('this belongs to the user')")
    np.save("a.npy", np.random.default_rng(0).normal(size=(100, 3)))
    flags = ["--source", "a.npy", "--target", "a.npy", "--steps", "5", "--devices", "2", "--accelerator", "cpu"]
    done = subprocess.run(
        ["site/bin/sw-lightning", "translate", *flags], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "2 CPU processes" in done.stdout, done.stderr
    assert "warn" not in done.stderr.lower() and "site-packages" not in done.stderr, done.stderr
    assert json.loads(Path("runs/translate/1/summary.json").read_text())["steps"] == 5
    # A plain install has none of the extras.
    Path("sitecustomize.py").write_text(HIDING_EXTRAS)
    for arguments in (
        ["apply", "runs/translate/1", "--input", "a.npy", "--output", "b.csv"],
        ["compare", "a.npy", "b.csv"],
    ):
        subprocess.run(["site/bin/sw-lightning", *arguments], env=environment, check=True)
    assert json.loads(Path("runs/compare/1/summary.json").read_text())["rows"] == [100, 100]


def test_from_a_git_url_the_main_job_runs_and_the_help_imports_nothing_heavy():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    environment = installed(f"git+{ROOT.as_uri()}") | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        ["site/bin/sw-lightning", "--help"], env=environment, capture_output=True, text=True, check=True
    )
    assert "dataset-flow" in done.stdout and "sw_lightning" in done.stderr
    assert not {"torch", "numpy"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    np.save("a.npy", np.random.default_rng(0).normal(size=(100, 3)))
    del environment["PYTHONPROFILEIMPORTTIME"]
    flags = ["--source", "a.npy", "--target", "a.npy", "--steps", "2", "--accelerator", "cpu", "--out", "run"]
    subprocess.run(["site/bin/sw-lightning", "translate", *flags], env=environment, check=True)
    assert np.load("run/translated.npy").shape == (14, 3)


def test_the_lowest_versions_that_are_tested_are_the_bounds():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = {
        need.name: Version(bound.version)
        for need in map(Requirement, needs)
        for bound in need.specifier
        if bound.operator == ">="
    }
    pins = (line.split("==") for line in (ROOT / ".ci/lowest.txt").read_text().splitlines() if "==" in line)
    assert {name: Version(version) for name, version in pins} == bounds


def test_the_loss_and_the_callbacks_import_nothing_heavy():
    """Lightning itself imports matplotlib and torchvision where they are installed, through torchmetrics."""
    heavy = ["pandas", "matplotlib", "ot", "torchvision"]
    script = f"""
import sys
from sw_lightning import SlicedWassersteinLoss
assert not {{*{heavy}, "lightning"}} & set(sys.modules)
import lightning
sys.modules |= {{name: None for name in [*sys.modules, *{heavy}] if name.partition(".")[0] in {heavy}}}
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
"""
    subprocess.run([sys.executable, "-c", script], check=True)
