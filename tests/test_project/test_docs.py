"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from support import ROOT

from sw_lightning.slicers import _registry

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for name, page in PAGES.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in PAGES if EXAMPLES[name]])
def test_examples_run(name, monkeypatch):
    monkeypatch.setattr(_registry, "_registered", dict(_registry._registered))
    namespace = {}
    for example in EXAMPLES[name]:
        exec(compile(example, name, "exec", dont_inherit=True), namespace)
    assert any(str(getattr(value, "__module__", "")).startswith("sw_lightning") for value in namespace.values())


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_and_named_scripts_exist(page):
    text = page.read_text()
    linked = [page.parent / target for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text)]
    named = [ROOT / script for script in re.findall(r"\b(?:benchmarks|recipes)/\w+\.py", text)]
    assert [path for path in linked + named if not path.exists()] == []
