"""The examples in the README and the manual run as written, each page in order."""

import re
from pathlib import Path

import pytest

from jmjax.study import workers

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These sample at full length or repeat many fits, or share a compiled model with those that do.
BUSY = ("README", "checking", "comparing", "fitting", "power", "sampling", "validating")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.optimised] * (page.stem in BUSY))
        for page in PAGES
        if examples(page)
    ],
)
def test_examples_run_and_print(page, capsys, monkeypatch):
    # Workers would each import and trace again. `test_study.py` starts some.
    monkeypatch.setattr(workers, "START_SECONDS", float("inf"))
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
        assert capsys.readouterr().out


@pytest.mark.optimised
def test_the_readme_shows_what_its_example_prints(capsys):
    exec(examples(PAGES[0])[0], {})
    shown = re.search(
        r"^```text\n(.*?)^\.\.\.", PAGES[0].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )[1]
    numbers = [[float(x) for x in re.findall(r"\d+\.\d+", text)] for text in (shown, capsys.readouterr().out)]
    assert numbers[0] == pytest.approx(numbers[1][: len(numbers[0])], rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
