"""Put the saved figures into a Markdown page, and draw their chart beside it.

A table replaces what is between `<!-- bench: NAME -->` and `<!-- /bench -->`. A page with no such
marks gets all of them at its end, to be moved or removed.
"""

import argparse
import re
from pathlib import Path

import chart
from processes import HERE
from results import DEFAULT_PATH, Results
from tables import TABLES

_BLOCK = re.compile(r"(<!-- bench: (\S+) -->).*?(<!-- /bench -->)", re.DOTALL)


def render(results: Results, page: Path) -> None:
    text = page.read_text()
    if not _BLOCK.search(text):
        text += "".join(f"\n<!-- bench: {name} --><!-- /bench -->\n" for name in TABLES)
    page.write_text(_BLOCK.sub(lambda m: f"{m[1]}\n\n{TABLES[m[2]](results)}\n\n{m[3]}", text))
    chart.draw(results, page.with_suffix(".svg"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=HERE.parent / "docs/performance.md")
    parser.add_argument("--results", type=Path, default=DEFAULT_PATH)
    options = parser.parse_args()
    render(Results(options.results), options.page)
