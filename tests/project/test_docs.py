"""The README and the manual: their examples run, and their links lead somewhere.

The `python` blocks of a page run in order, in one process. It has to print each `output` block.
"""

import re
import textwrap

import pytest
from helpers import run_program
from places import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, kind):
    return [textwrap.dedent(text) for _, tag, text in FENCED.findall(read(page)) if tag == kind]


def anchors(page):
    """The names that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays within the project."""
    prose = re.sub(r"`[^`]*`", "code", FENCED.sub("", read(page)))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_examples_run(page, tmp_path):
    examples = "\n".join(blocks(page, "python"))
    done = run_program(f"import os\nos.chdir({str(tmp_path)!r})\ndel np, mx, os\n{examples}")
    for output in blocks(page, "output"):
        assert output in done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"
