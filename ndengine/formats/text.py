"""Tables of numbers as text. NumPy parses them; this sees to it that no row is lost on the way."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ndengine.errors import FormatError, blame
from ndengine.formats.arrays import label
from ndengine.storage import dtypes

#: UTF-8, with or without the mark that spreadsheets put first.
ENCODING = "utf-8-sig"
#: The "#" of a spreadsheet's error value, and a number in quotes.
_MARKS = re.compile(
    r'#(?=N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)|"([-+]?[\d.]+(?:[eE][-+]?\d+)?)"'
)


@contextlib.contextmanager
def lines_of(caller: str, file: Any, encoding: str = ENCODING) -> Iterator[Iterator[str]]:
    """The lines of a name, an open file or an iterable. Errors in the block name the file."""
    try:
        with contextlib.ExitStack() as stack:
            lines = file
            if isinstance(file, str | os.PathLike):
                source = np.lib.npyio.DataSource()  # which unpacks .gz, .bz2 and .xz
                lines = stack.enter_context(source.open(os.fspath(file), "rt", encoding))
            yield (x.decode(encoding) if isinstance(x, bytes) else x for x in lines)
    except UnicodeDecodeError as error:
        cause = FormatError(f"it is not {error.encoding} text ({error}). Save it as CSV UTF-8.")
        raise blame(label(caller, file), cause) from None
    except (OSError, EOFError, ValueError, TypeError) as error:
        raise blame(label(caller, file), error) from None


def unmarked(line: str) -> str:
    """A line in which "#N/A" starts no comment, and numbers have no quotes."""
    return _MARKS.sub(r"\1", line) if "#" in line or '"' in line else line


class Csv:
    """A file of `width` numbers on each line. A `dtype` of None is float32, if integers fit that.

    Attributes:
        values: The numbers, with a row for each line that is not empty.
        gaps: {count of rows so far: number of the line} for the empty lines before the last row.
    """

    def __init__(self, caller: str, file: Any, width: int, dtype: Any) -> None:
        self.name = label(caller, file)
        self.gaps: dict[int, int] = {}
        self._lines: list[tuple[int, str]] = []
        with lines_of(caller, file) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip(', \t"\r\n'):
                    self._lines.append((number, line.rstrip(", \t\r\n")))
                else:
                    self.gaps.setdefault(len(self._lines), number)
            self.gaps.pop(len(self._lines), None)
            if not self._lines:
                raise FormatError("it has no rows.")
            kind = dtypes.FLOAT32 if dtype is None else dtypes.as_dtype(dtype)
            with np.errstate(over="ignore"):  # NumPy cannot parse bfloat16
                self.values = self._parsed(width, dtypes.widened(kind)).astype(kind, copy=False)
            if dtypes.is_float(kind):
                self._check_large(may_round=dtype is not None)

    def _parsed(self, width: int, dtype: dtypes.DType) -> Any:
        reached = self._lines[0]

        def parse(lines: Any) -> Any:
            return np.loadtxt(lines, dtype, comments=None, delimiter=",", quotechar='"', ndmin=2)

        def fed() -> Iterator[str]:
            nonlocal reached
            for entry in self._lines:
                reached = entry
                yield entry[1]

        try:
            if (found := parse([reached[1]]).shape[1]) != width:
                raise ValueError(f"it has {found} columns, but a sample has {width} numbers")
            return parse(fed())
        except ValueError as error:
            cause = re.sub(r" at row \d+(;.*)?", "", str(error)).rstrip(".")  # NumPy counts from 0
            raise FormatError(
                f"line {reached[0]}, {reached[1]!r:.60}: {cause}. It must hold only"
                " numbers, with commas between them and no header."
            ) from None

    def _check_large(self, may_round: bool) -> None:
        """Refuse a number that became infinite, or an integer that became another."""
        values = self.values
        for row, column in np.argwhere(np.isinf(values) if may_round else abs(values) >= 2**24):
            number, line = self._lines[row]
            cell, value = line.split(",")[column].strip(' \t"'), float(values[row, column])
            whole = re.fullmatch(r"([-+]?\d+)(\.0*)?", cell)
            if (whole and int(whole[1]) != value) or (np.isinf(value) and "n" not in cell.lower()):
                rounding = "" if np.isinf(value) else ', or "float32" to round it'
                raise FormatError(
                    f"line {number}, column {column + 1}: {cell:.40} would become {value:.0f} in"
                    f' {values.dtype}. Pass dtype="float64" or "int64" to keep it{rounding}.'
                )
