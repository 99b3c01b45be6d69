"""Run the Python examples of the README and the manual, each page's in order, in one process."""

import re
from pathlib import Path

import pytest
from helpers import run_program

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    examples = "\n".join(EXAMPLE.findall(page.read_text()))
    run_program(f"import os\nos.chdir({str(tmp_path)!r})\ndel np, mx, os\n{examples}")
