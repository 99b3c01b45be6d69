"""Time single ops on shapes that never repeat, and watch memory over 100,000 shapes.

Each library runs in a process of its own, and they take turns. An op first meets a thousand other
shapes, and results are checked equal.
"""

import argparse
import importlib
import os
import resource
import tempfile
from pathlib import Path

import harness
import numpy

JOBS = "elementwise op on a new shape", "element update", "100,000 shapes"


def shapes(count):
    """Distinct small shapes."""
    every = [(rows, cols) for rows in range(2, 60) for cols in range(2, 60)]
    return [every[k] for k in numpy.random.default_rng(0).permutation(len(every))[:count]]


def new_shapes(convert):
    arrays = [convert(numpy.full(shape, 1.5, "float32")) for shape in shapes(3000)]
    for x in arrays[:1000]:
        x + x

    def job():
        for x in arrays[1000:]:
            y = x + x
        return y

    seconds, last = harness.timed(job, False)
    return seconds / 2000, last


def element_updates(convert):
    first, second = map(convert, numpy.random.default_rng(0).random((2, 100, 100)))

    def job(a):
        for i in range(100):
            for j in range(1, 100):
                a[i, j] += a[i, j - 1]
        return a

    job(first)
    seconds, result = harness.timed(lambda: job(second), False)
    return seconds / 9900, result


def many_shapes():
    """The peak memory, in bytes, after each 20,000 training steps, no two of the same shape."""
    mx = importlib.import_module("ndengine")
    sizes = [(a, b, c) for a in range(2, 52) for b in range(2, 52) for c in range(2, 42)]
    peaks = []
    for step, k in enumerate(numpy.random.default_rng(0).permutation(len(sizes)), 1):
        rows, terms, cols = sizes[k]
        x, w = mx.np.ones((rows, terms)), mx.np.ones((terms, cols))
        w.attach_grad()
        with mx.autograd.record():
            loss = mx.npx.softmax(x @ w).reshape(rows * cols)[1:].mean()
        loss.backward()
        if step % 20_000 == 0:
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return peaks


def child(options: argparse.Namespace) -> None:
    name, library = options.child
    if name == JOBS[2]:
        return harness.answer(options, {}, many_shapes())
    module = importlib.import_module(library)
    convert = module.tensor if library == "torch" else module.np.asarray
    seconds, result = (new_shapes if name == JOBS[0] else element_updates)(convert)
    harness.answer(options, {"each": seconds}, [result])


def main() -> None:
    options = harness.parse(harness.parser(__doc__, "NAME", "LIBRARY"), JOBS)
    if options.child:
        return child(options)
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            cache, times = Path(folder), {"ndengine": [], "torch": []}
            _, results = harness.spawn(__file__, (name, "ndengine"), 1, cache)
            if name == JOBS[2]:
                stored = sum(map(os.path.getsize, cache.glob("*/*")))
                peaks = ", ".join(f"{peak / 2**20:.0f}" for peak in results)
                print(f"{name}: peaks of {peaks} MiB; {stored / 2**20:.1f} MiB on disk")
                continue
            for _ in range(options.rounds):
                for library, found in times.items():
                    seconds, theirs = harness.spawn(__file__, (name, library), 1, cache)
                    harness.check(name, results, theirs, 1e-12)
                    found.append(seconds["each"])
            each = (f"{key} {numpy.median(found) * 1e6:.2f} µs" for key, found in times.items())
            print(f"{name}: {', '.join(each)}; {harness.median_ratio(*times.values()):.2f}x")


if __name__ == "__main__":
    main()
