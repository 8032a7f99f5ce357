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
RELEASE = "380ffee"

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


def released_cases():
    """The release's pages whose examples have changed since. The others run above."""

    def git(*arguments):
        return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, text=True).stdout

    for name in git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split():
        languages = "python" if name == "README.md" else "python|sh"
        released = blocks(git("show", f"{RELEASE}:{name}"), languages) if name.endswith(".md") else []
        if released and (name not in PAGES or released != blocks(PAGES[name].read_text(), languages)):
            yield pytest.param(released, id=name)


@pytest.mark.commands
@pytest.mark.parametrize("released", list(released_cases()))
def test_the_released_examples_run_unchanged(released, monkeypatch):
    run(released, monkeypatch)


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
        "settings",
    }
    assert packages == {page.stem for page in ROOT.glob("docs/reference/*.md")}
    for module in (importlib.import_module(f"sw_lightning.{package}") for package in packages):
        public = {name: getattr(module, name) for name in module.__all__}
        assert [
            name
            for name, one in public.items()
            if (inspect.isfunction(one) or inspect.isclass(one)) and not one.__doc__
        ] == []
