"""Text for a terminal: names from outside, and rows in columns."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """A name with nothing in it that a terminal would obey."""
    return text if text.isprintable() and text else ascii(text)


def aligned(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> list[str]:
    """Indented lines. With `numbers`, the columns after the first are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if numbers else str.ljust
    return [
        "  ".join(["", first.ljust(widths[0]), *map(pad, rest, widths[1:])]).rstrip()
        for first, *rest in rows
    ]
