"""A symbol as a drawing: DOT for Graphviz, and SVG for notebooks, which needs nothing installed."""

from __future__ import annotations

import html
import os
import subprocess
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ndengine.errors import MXNetError
from ndengine.formats.atomic import replacing
from ndengine.graph.infer.types import Types
from ndengine.graph.json.attribute_text import shown_attrs
from ndengine.graph.vertex import Entry, Vertex
from ndengine.symbol.symbol import Symbol
from ndengine.viz.summary import inferred_shapes, shape_text, weights_of

_INPUT_COLOUR, _OP_COLOURS = "#cfe8cf", ("#f6c8b8", "#f9e7a8", "#c5d9f1", "#dccdea", "#f3d1e3")
_WIDTH, _HEIGHT, _GAP, _LONGEST_LINE = 200, 52, 36, 30


class Box(NamedTuple):
    """A node of the drawing: its text, its colour, and the (number, label) of each box it reads."""

    lines: list[str]
    colour: str
    sources: list[tuple[int, str]]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "\ufffd" for c in text)


def _quoted(*lines: Any) -> str:
    """DOT's form of some lines of text, in which no character has a meaning."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_printable(str(line)).translate(escapes) for line in lines) + '"'


@dataclass
class Drawing:
    """What `plot_network` gives. A notebook shows it; `source` is its DOT."""

    title: str
    format: str
    boxes: list[Box]
    node_attrs: Mapping[str, Any]

    @property
    def source(self) -> str:
        """The drawing in the DOT language."""
        style = {"shape": "box", "style": "filled", **self.node_attrs}
        settings = " ".join(f"{_quoted(key)}={_quoted(value)}" for key, value in style.items())
        lines = [f"digraph {_quoted(self.title)} {{", f"  node [{settings}]"]
        for k, box in enumerate(self.boxes):
            lines.append(f"  n{k} [label={_quoted(*box.lines)} fillcolor={_quoted(box.colour)}]")
            lines += [f"  n{j} -> n{k} [label={_quoted(label)}]" for j, label in box.sources]
        return "\n".join([*lines, "}\n"])

    def __str__(self) -> str:
        return self.source

    def save(self, filename: str | os.PathLike[str] | None = None) -> str:
        """Write the DOT to a file, by default "<title>.gv", and return its name."""
        path = Path(filename or f"{self.title}.gv")
        with replacing("save", path) as draft:
            draft.write_text(self.source, encoding="utf-8")
        return str(path)

    def render(self, filename: str | os.PathLike[str] | None = None) -> str:
        """Save, have Graphviz's `dot` draw the file in `format`, and return the picture's name."""
        path = self.save(filename)
        with replacing("render", picture := f"{path}.{self.format}") as draft:
            command = ["dot", f"-T{self.format}", f"-o{draft}", os.path.abspath(path)]
            try:
                subprocess.run(command, check=True, capture_output=True, text=True)
            except (OSError, subprocess.CalledProcessError) as error:
                why = getattr(error, "stderr", error)
                raise MXNetError(f"render: Graphviz's `dot` could not draw {path}: {why}") from None
        return picture

    def _corners(self) -> list[tuple[int, int]]:
        """Each box goes one row below its lowest source; an input, just above its first reader."""
        rows: list[int] = []
        for box in self.boxes:
            rows.append(max((rows[j] + 1 for j, _ in box.sources), default=0))
        for k, box in sorted(enumerate(self.boxes), key=lambda pair: -rows[pair[0]]):
            for j, _ in box.sources:
                rows[j] = rows[j] if self.boxes[j].sources else rows[k] - 1
        filled: Counter[int] = Counter()
        corners = []
        for row in rows:
            corners.append((_GAP + filled[row] * (_WIDTH + _GAP), 4 + row * (_HEIGHT + _GAP)))
            filled[row] += 1
        return corners

    def _repr_svg_(self) -> str:
        def text(x: int, y: int, content: str, anchor: str) -> str:
            content = html.escape(_printable(content[:_LONGEST_LINE]))
            return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{content}</text>'

        corners, edges, boxes = self._corners(), [], []
        for (x, y), box in zip(corners, self.boxes, strict=True):
            for j, label in box.sources:
                x0, y0 = corners[j][0] + _WIDTH // 2, corners[j][1] + _HEIGHT
                # An edge that skips rows bows out, so as not to hide behind the boxes between.
                bow = -_WIDTH - _GAP if y - y0 > _GAP else 0
                x1 = x + _WIDTH // 2
                curve = f"M{x0} {y0} Q{(x0 + x1) // 2 + bow} {(y0 + y) // 2} {x1} {y}"
                edges.append(f'<path d="{curve}" fill="none" stroke="#777"/>')
                edges.append(text(x0 + 6, y0 + 14, label, "start"))
            size = f'width="{_WIDTH}" height="{_HEIGHT}"'
            boxes.append(f'<rect x="{x}" y="{y}" {size} rx="5" fill="{box.colour}" stroke="#555"/>')
            top = y + _HEIGHT // 2 + 11 - 7 * len(box.lines)
            boxes += [
                text(x + _WIDTH // 2, top + 14 * k, line, "middle")
                for k, line in enumerate(box.lines)
            ]
        width = max(x for x, _ in corners) + _WIDTH + _GAP
        height = max(y for _, y in corners) + _HEIGHT + 4
        start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        style = 'font-family="sans-serif" font-size="11" style="background:white">'
        return "\n".join([f"{start} {style}", *edges, *boxes, "</svg>"])


def plot_network(
    symbol: Symbol,
    title: str = "plot",
    save_format: str = "pdf",
    shape: Mapping[str, Any] | None = None,
    dtype: Mapping[str, Any] | None = None,
    node_attrs: Mapping[str, Any] | None = None,
    hide_weights: bool = True,
) -> Drawing:
    """Draw a symbol. Given the `shape` or `dtype` of the data, edges show those of their values.

    `node_attrs` are Graphviz attributes for every node.
    """
    shapes = inferred_shapes("plot_network", symbol, shape)
    types = Types(shapes.order, dtype, shapes).assume_floats() if dtype else None
    hidden = weights_of(symbol) - set(shape or ()) if hide_weights else set()
    shown = (x for x in shapes.order if x.op is not None or x.name not in hidden)
    numbers = {vertex: k for k, vertex in enumerate(shown)}

    def label(x: Entry) -> str:
        return f"{shape_text(shapes[x]) if shape else ''} {types[x] if types else ''}".strip()

    def box(vertex: Vertex) -> Box:
        if vertex.op is None:
            return Box([vertex.name], _INPUT_COLOUR, [])
        settings = ", ".join(map("=".join, shown_attrs(vertex).items()))
        colour = _OP_COLOURS[zlib.crc32(vertex.kind.encode()) % len(_OP_COLOURS)]
        sources = [(numbers[x.vertex], label(x)) for x in vertex.entries if x.vertex in numbers]
        return Box([vertex.name, vertex.kind, *([settings] if settings else [])], colour, sources)

    return Drawing(title, save_format, list(map(box, numbers)), node_attrs or {})
