"""Time plain NumPy kernels, unchanged, on `numpy` and on `ndengine.np`.

Every timing is a new process, which runs the kernel twice on inputs converted beforehand.
ndengine's disk cache holds what the same kernel left at another size. Results are checked equal
first. A ratio is the median over rounds of our time over NumPy's.

--scale multiplies each kernel's size. A LIBRARY is numpy or ndengine.
"""

import argparse
import functools
import importlib
from pathlib import Path

import harness
from numpy_kernels import KERNELS, TOLERANCE

LIBRARIES = {"numpy": "numpy", "ndengine": "ndengine.np"}
RUNS = ("first", "second")


def child(options: argparse.Namespace) -> None:
    name, library = options.child
    kernel, np = KERNELS[name], importlib.import_module(LIBRARIES[library])
    # A kernel may overwrite its inputs.
    inputs = {run: kernel.inputs(np, kernel.size(options.scale)) for run in RUNS}
    seconds, results = {}, []
    for run in RUNS:
        if options.profile:
            print(f"## The {run} run")
        job = functools.partial(kernel.run, np, inputs[run])
        seconds[run], result = harness.timed(job, options.profile)
        results += result
    harness.answer(options, seconds, results)


def measure(options: argparse.Namespace, name: str, cache: Path) -> dict[str, list[float]]:
    kernel, scale = KERNELS[name], options.scale
    other = kernel.size(scale) * 4 // 5
    if other < kernel.least:
        other = kernel.size(scale) * 2
    harness.spawn(__file__, (name, "ndengine"), other / kernel.full, cache)
    times: dict[str, list[float]] = {f"{x} {run}": [] for run in RUNS for x in LIBRARIES}
    for _ in range(options.rounds):
        results = {}
        for library in LIBRARIES:
            seconds, results[library] = harness.spawn_on_copy(
                __file__, (name, library), scale, cache
            )
            for run in RUNS:
                times[f"{library} {run}"].append(seconds[run])
        harness.check("ndengine", results["ndengine"], results["numpy"], TOLERANCE)
    return times


def ratio(times: dict[str, list[float]], run: str) -> float:
    return harness.median_ratio(times[f"ndengine {run}"], times[f"numpy {run}"])


def compare(options: argparse.Namespace) -> None:
    labels = [f"{library} {run}" for run in RUNS for library in LIBRARIES]

    def cells(times: dict[str, list[float]]) -> list[str]:
        ratios = [f"{ratio(times, run):.2f}x" for run in RUNS]
        return [harness.milliseconds(times[label]) for label in labels] + ratios

    harness.print_line("kernel", labels + [f"{run} ratio" for run in RUNS])
    rows = harness.measure_all(options, functools.partial(measure, options), cells)
    for run in RUNS:
        ratios = {name: ratio(times, run) for name, times in rows.items()}
        harness.print_summary(f"Our time over NumPy's, {run} run", ratios, max)
    harness.finish(options, rows)


def main() -> None:
    parser = harness.parser(__doc__, "NAME", "LIBRARY")
    options = harness.parse(parser, KERNELS)
    if options.child and options.child[1] not in LIBRARIES:
        parser.error(f"no such library: {options.child[1]}; there are {', '.join(LIBRARIES)}")
    (child if options.child else compare)(options)


if __name__ == "__main__":
    main()
