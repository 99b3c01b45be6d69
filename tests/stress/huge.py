"""Arrays of more than 2**31 elements, where a 32-bit size or offset would wrap around.

Each array is one value with a few marks, so the right answers are known without a second copy.
"""

import os

import ndengine as mx
from ndengine import np
from ndengine.storage import pool

ROWS, COLS = 32_771, 65_539
SIZE = ROWS * COLS
#: On both sides of 2**31, and at both ends.
MARKS = [0, 2**31 - 1, 2**31, SIZE - 1]
NEEDED_BYTES = 14 << 30


def marked(dtype):
    """Ones, with 2, 3, 4 and 5 at the marks."""
    x = np.ones(SIZE, dtype)
    for value, place in enumerate(MARKS, 2):
        x[place] = value
    return x


def at_marks(x):
    return [x[place].item() for place in MARKS]


def elementwise(x):
    y = x * 3 + 1
    assert at_marks(y) == [7, 10, 13, 16] and y[2**31 + 1].item() == 4
    y -= x
    assert at_marks(y) == [5, 7, 9, 11]
    del y
    large = x > 3
    assert at_marks(large) == [False, False, True, True]
    assert np.count_nonzero(~large).item() == SIZE - 2
    assert large.any().item() and not large.all().item()
    del large
    shifted = x.reshape(ROWS, COLS) + (np.arange(ROWS) % 2).astype(x.dtype)[:, None]
    assert shifted[-2:, -1].tolist() == [2, 5]


def reductions(x):
    assert x.sum().item() == SIZE + 10
    assert (x.max().item(), x.min().item(), x.argmax().item()) == (5, 1, SIZE - 1)
    assert (x * 2).sum().item() == 2 * SIZE + 20
    matrix = x.reshape(ROWS, COLS)
    assert matrix.sum(axis=1)[-2:].tolist() == [COLS, COLS + 4]
    assert matrix.sum(axis=0)[-2:].tolist() == [ROWS, ROWS + 4]


def copies(x):
    assert at_marks(x.copy()) == [2, 3, 4, 5]
    assert x[::-1].copy()[[0, SIZE - 1 - 2**31, SIZE - 1]].tolist() == [5, 4, 2]
    assert at_marks(np.concatenate([x[:5], x[5:]])) == [2, 3, 4, 5]
    matrix = x.reshape(ROWS, COLS)
    assert matrix.T.copy()[-1, -2:].tolist() == [1, 5]
    assert (matrix[:: ROWS - 1, :: COLS - 1] + 1).tolist() == [[3, 2], [2, 6]]


def indexing(x):
    places = np.array(MARKS, dtype="int64")
    assert x[places].tolist() == np.take(x, places).tolist() == [2, 3, 4, 5]
    assert np.nonzero(x > 1)[0].tolist() == MARKS
    assert x.reshape(ROWS, COLS)[np.array([ROWS - 1], dtype="int64")][0, -1].item() == 5
    x[places[2:]] = 9
    x[2**31 :] += 1
    assert at_marks(x) == [2, 3, 10, 10]


def floats(x):
    """There is room for only one such array, so every result is small or written in place."""
    x *= 2
    assert at_marks(x) == [4, 6, 8, 10] and x.max().item() == 10
    assert abs(np.sqrt(x * 2).mean().item() - 2) < 1e-5
    matrix = x.reshape(ROWS, COLS)
    for width in (1, 20):
        assert (matrix @ np.ones((COLS, width)))[-2:, -1].tolist() == [2 * COLS, 2 * COLS + 8]
        assert (np.ones((width, ROWS)) @ matrix)[-1, -2:].tolist() == [2 * ROWS, 2 * ROWS + 8]
    assert mx.npx.embedding(np.array([ROWS - 1]), matrix)[0, -2:].tolist() == [2, 10]


def run():
    """Run each check, if the machine has the memory."""
    if not hasattr(os, "sysconf") or (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < NEEDED_BYTES
    ):
        print(f"skipped: it needs {NEEDED_BYTES >> 30} GiB of memory")
        return
    checks = [(elementwise, "int8"), (reductions, "uint8"), (copies, "int8"), (indexing, "uint8")]
    for check, dtype in [*checks, (floats, "float32")]:
        check(marked(dtype))
        print(f"{check.__name__}: right on {SIZE:,} elements of {dtype}", flush=True)
        pool.release()
