"""What both runners share: options, timed child processes, caches, checks and tables."""

import argparse
import cProfile
import json
import os
import pickle
import pstats
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy

ROOT = Path(__file__).resolve().parents[2]
PROFILE_ENTRIES = 45


class Failure(Exception):
    """A child failed, or gave other results than its peer."""


def parser(description: str, *child: str) -> argparse.ArgumentParser:
    """The options of both runners. `child` names the words that follow --child."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", action="append", default=[], help="just those with this in their name")
    add("--rounds", type=_positive(int), default=3)
    add("--scale", type=_positive(float), default=1.0, help="below 1, a smaller job")
    add("--json", type=Path, metavar="FILE", help="save every round's times")
    add("--list", action="store_true", help="show the names, and stop")
    add("--child", nargs=len(child), metavar=child, help="time one, in this process")
    add("--profile", action="store_true", help="with --child, show where the time goes")
    add("--output", type=Path, help=argparse.SUPPRESS)
    return parser


def _positive(kind: type) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive


def parse(parser: argparse.ArgumentParser, names: Iterable[str]) -> argparse.Namespace:
    """The options, with the chosen `names`. Answers --list."""
    options = parser.parse_args()
    only = [text.lower() for text in options.only] or [""]
    options.names = [name for name in names if any(text in name for text in only)]
    if not options.names or (options.child and options.child[0] not in options.names):
        parser.error("nothing has that name; --list shows the names")
    if options.profile and not options.child:
        parser.error("--profile needs --child")
    if options.list:
        print(*options.names, sep="\n")
        parser.exit()
    return options


def timed(job: Callable[[], Any], profile: bool) -> tuple[float, Any]:
    """The seconds that a job takes, and its result."""
    profiler = cProfile.Profile()
    start = time.perf_counter()
    result = profiler.runcall(job) if profile else job()
    seconds = time.perf_counter() - start
    if profile:
        for order in ("tottime", "cumtime"):
            pstats.Stats(profiler).sort_stats(order).print_stats(PROFILE_ENTRIES)
    return seconds, result


def answer(options: argparse.Namespace, seconds: dict[str, float], results: list[Any]) -> None:
    """End a child's work: show its times, and leave them with its results for the runner."""
    print(json.dumps(seconds))
    if options.output:
        options.output.write_bytes(pickle.dumps((seconds, [numpy.asarray(x) for x in results])))


def spawn(
    script: str, child: Sequence[Any], scale: float, cache: Path
) -> tuple[dict[str, float], list[numpy.ndarray]]:
    """The times and results of a new process, which keeps its compiled code in `cache`."""
    # The first kind holds a current OpenBLAS back; the second would slow every late import.
    dropped = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")
    env = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
    env |= {"NDENGINE_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)}
    words = [*map(str, child), "--scale", str(scale)]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "answer")
        command = [sys.executable, script, "--output", output, "--child", *words]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            ending = done.stderr[-2000:]
            raise Failure(f"--child {' '.join(words)} ended with {done.returncode}\n{ending}")
        return pickle.loads(output.read_bytes())


def spawn_on_copy(
    script: str, child: Sequence[Any], scale: float, cache: Path | None
) -> tuple[dict[str, float], list[numpy.ndarray]]:
    """Spawn with a copy of a cache, or an empty one, so that no timing helps a later one."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "cache")
        if cache and cache.exists():
            shutil.copytree(cache, copy)
        return spawn(script, child, scale, copy)


def check(label: str, ours: Sequence[Any], theirs: Sequence[Any], tolerance: float) -> None:
    """Integers must be equal. A float may be off by a share of its array's largest."""
    if len(ours) != len(theirs):
        raise Failure(f"{label} gives {len(ours)} results, not {len(theirs)}")
    for index, pair in enumerate(zip(ours, theirs, strict=True)):
        a, b = map(numpy.asarray, pair)
        if a.shape != b.shape:
            raise Failure(f"{label}: result {index} has the shape {a.shape}, not {b.shape}")
        if b.dtype.kind in "fc":
            error, allowed = numpy.abs(a - b).max(), tolerance * numpy.abs(b).max()
            if not error <= allowed < numpy.inf:
                raise Failure(f"{label}: result {index} is off by {error:.3g}, over {allowed:.3g}")
        elif not numpy.array_equal(a, b):
            raise Failure(f"{label}: result {index} differs in {numpy.sum(a != b)} places")


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def milliseconds(seconds: Sequence[float] | None) -> str:
    return f"{statistics.median(seconds) * 1e3:.1f} ms" if seconds else ""


def print_line(name: str, cells: Iterable[str]) -> None:
    print(f"{name:24}", *(f"{cell:>16}" for cell in cells), flush=True)


def print_summary(label: str, ratios: dict[str, float], worst: Callable[..., str]) -> None:
    if ratios:
        mean, name = statistics.geometric_mean(ratios.values()), worst(ratios, key=ratios.get)
        figures = f"geometric mean {mean:.2f}x of {len(ratios)}, worst {ratios[name]:.2f}x"
        print(f"{label}: {figures} ({name})")


def measure_all(
    options: argparse.Namespace,
    measure: Callable[[str, Path], dict[str, list[float]]],
    cells: Callable[[dict[str, list[float]]], list[str]],
) -> dict[str, dict[str, list[float]]]:
    """Measure each name with a cache folder of its own, and print its line. Leaves out failures."""
    rows = {}
    for name in options.names:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                rows[name] = measure(name, Path(scratch))
        except Failure as failure:
            print(f"{name} was not timed: {failure}", file=sys.stderr)
        else:
            print_line(name, cells(rows[name]))
    if options.json:
        options.json.write_text(json.dumps({"scale": options.scale, "seconds": rows}, indent=1))
    print()
    return rows


def finish(options: argparse.Namespace, rows: dict[str, Any]) -> None:
    failed = [name for name in options.names if name not in rows]
    sys.exit(f"Failed, or gave other results: {', '.join(failed)}" if failed else None)
