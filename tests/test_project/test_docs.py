"""The manual's examples run, its links lead somewhere, and its reference is whole."""

import importlib
import inspect
import re
import shlex
import subprocess

import pytest
from support import ROOT, command

from sw_lightning.slicers import _registry

PAGES = {page.relative_to(ROOT).as_posix(): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
RELEASED_PAGES = [
    *(f"43a66f2:docs/{page}" for page in ("callback", "conventions", "datasets", "rates", "recipes", "slicers")),
    *(f"{release}:README" for release in ("43a66f2", "aee886e")),
]

pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(text, languages="python|sh"):
    return re.findall(rf"```({languages})\n(.*?)```", text, re.DOTALL)


def run(found, monkeypatch):
    monkeypatch.setattr(_registry, "_registered", dict(_registry._registered))
    namespace = {}
    for language, text in found:
        if language == "python":
            exec(compile(text, "the example", "exec", dont_inherit=True), namespace)
        else:
            for program, *arguments in map(shlex.split, text.splitlines()):
                assert program == "sw-lightning"
                command(*arguments)


def page_cases():
    for name, page in PAGES.items():
        # CI runs the README's two commands as they stand.
        if found := blocks(page.read_text(), "python" if name == "README.md" else "python|sh"):
            yield pytest.param(found, id=name, marks=[pytest.mark.commands] * ("sh" in dict(found)))


@pytest.mark.parametrize("found", list(page_cases()))
def test_examples_run(found, monkeypatch):
    run(found, monkeypatch)


def released_blocks(name, languages):
    shown = subprocess.run(["git", "-C", ROOT, "show", f"{name}.md"], capture_output=True, text=True)
    if shown.returncode:
        pytest.skip("this is no git checkout with the release in its history")
    assert blocks(shown.stdout, languages)
    return blocks(shown.stdout, languages)


@pytest.mark.parametrize("name", RELEASED_PAGES)
def test_the_released_examples_run_unchanged(name, monkeypatch):
    run(released_blocks(name, "python"), monkeypatch)


@pytest.mark.commands
@pytest.mark.parametrize(
    "name",
    [
        *(f"tutorials/{page}" for page in ("translate", "callbacks", "compare")),
        *(
            f"how-to/{page}"
            for page in ("callback", "data", "datasets", "flows", "loss", "modules", "pictures", "runs", "slicers")
        ),
        "concepts",
    ],
)
def test_the_manual_of_version_0_2_runs_unchanged(name, monkeypatch):
    run(released_blocks(f"aee886e:docs/{name}", "python|sh"), monkeypatch)


@pytest.mark.parametrize(
    "page", [page for name, page in PAGES.items() if "reference" not in name], ids=lambda page: page.stem
)
def test_links_and_named_scripts_exist(page):
    text = page.read_text()
    linked = [page.parent / target for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text)]
    named = [ROOT / script for script in re.findall(r"\b(?:benchmarks|recipes)/\w+\.py", text)]
    assert [path for path in linked + named if not path.exists()] == []


def test_every_public_name_is_in_the_reference_with_a_docstring():
    packages = {path.parent.name for path in ROOT.glob("sw_lightning/[a-z]*/__init__.py")} | {
        "callbacks",
        "datamodules",
    }
    assert packages == {page.stem for page in ROOT.glob("docs/reference/*.md")}
    for module in (importlib.import_module(f"sw_lightning.{package}") for package in packages):
        public = {name: getattr(module, name) for name in module.__all__}
        assert [
            name
            for name, one in public.items()
            if (inspect.isfunction(one) or inspect.isclass(one)) and not one.__doc__
        ] == []
