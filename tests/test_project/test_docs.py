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
RELEASE = "b5b9ef8"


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
            shown = [line for _, text in blocks(page.read_text(), "text") for line in text.splitlines() if line]
            yield pytest.param(found, shown, id=name, marks=[pytest.mark.commands] * ("sh" in dict(found)))


def is_printed(line, output):
    """With the same words, and figures within the 15% by which training differs between processors."""
    number = r"\d+(?:\.\d+)?"
    pattern = f"({number})".join(map(re.escape, re.split(number, " ".join(line.split()))))
    shown = [float(one) for one in re.findall(number, line)]
    return any(
        [float(one) for one in match.groups()] == pytest.approx(shown, rel=0.15)
        for match in re.finditer(pattern, " ".join(output.split()))
    )


def test_a_shown_line_must_have_the_printed_words_and_figures():
    output = "start 94.4%\nmodel   53.0% (3 rows)"
    assert is_printed("model 54.1% (3 rows)", output)
    assert not is_printed("model 94.4% (3 rows)", output) and not is_printed("map 53.0% (3 rows)", output)


@pytest.mark.parametrize(("found", "shown"), list(page_cases()))
def test_examples_run_and_print_what_the_page_shows(found, shown, monkeypatch, capsys, messages):
    run(found, monkeypatch)
    output = "\n".join([capsys.readouterr().out, *messages])
    assert [line for line in shown if not is_printed(line, output)] == []


def released_cases():
    """The release's pages that no longer show all their examples in order. The others run above."""

    def git(*arguments):
        return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, text=True).stdout

    for name in git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split():
        languages = "python" if name == "README.md" else "python|sh"
        released = blocks(git("show", f"{RELEASE}:{name}"), languages) if name.endswith(".md") else []
        current = iter(blocks(PAGES[name].read_text(), languages) if name in PAGES else [])
        if not all(block in current for block in released):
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
