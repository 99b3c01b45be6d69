"""Time whole programs whose shapes vary, in ndengine and in PyTorch eager.

Every timing is a new process. The clock starts after the imports and the making of the data, and
covers building the model, all warm-up and all steps. ndengine's disk cache holds what one run of
the same program left with another seed, and each round has a seed of its own. Results are checked
equal first. A lead is the median over rounds of PyTorch's time over ours.

A program with no block has no hybridized form. --scale multiplies the number of steps.
"""

import argparse
import functools
import importlib
from pathlib import Path

import harness
from program_inputs import PROGRAMS

MODES = ("eager", "hybridized", "torch")
WARMING_SEED = 0


def child(options: argparse.Namespace) -> None:
    name, mode, seed = options.child
    program = PROGRAMS[name]
    module = importlib.import_module("in_torch" if mode == "torch" else "in_ndengine")
    inputs = program.inputs(int(seed), options.scale)
    if mode != "torch" and program.has_block:
        inputs["hybridize"] = mode == "hybridized"
    job = functools.partial(module.run, name, inputs)
    seconds, results = harness.timed(job, options.profile)
    harness.answer(options, {"whole": seconds}, results)


def measure(options: argparse.Namespace, name: str, folder: Path) -> dict[str, list[float]]:
    program = PROGRAMS[name]
    modes = [x for x in options.modes if program.has_block or x != "hybridized"]
    peers = {mode: (mode, folder / mode) for mode in modes}
    for mode in modes:
        if mode != "torch":
            harness.spawn(__file__, (name, mode, WARMING_SEED), options.scale, folder / mode)
            if options.cold:
                peers[f"cold {mode}"] = mode, None
    times: dict[str, list[float]] = {label: [] for label in peers}
    for seed in range(WARMING_SEED + 1, WARMING_SEED + 1 + options.rounds):
        results = {}
        for label, (mode, cache) in peers.items():
            words = name, mode, seed
            seconds, results[label] = harness.spawn_on_copy(__file__, words, options.scale, cache)
            times[label].append(seconds["whole"])
        for label, result in results.items():
            reference = results.get("torch", results[modes[0]])
            harness.check(f"{label}, seed {seed}", result, reference, program.tolerance)
    return times


def lead(times: dict[str, list[float]], mode: str) -> float | None:
    both = mode in times and "torch" in times
    return harness.median_ratio(times["torch"], times[mode]) if both else None


def compare(options: argparse.Namespace) -> None:
    ours = [mode for mode in options.modes if mode != "torch"]
    labels = options.modes + [f"cold {mode}" for mode in ours if options.cold]
    leading = ours if "torch" in options.modes else []

    def cells(times: dict[str, list[float]]) -> list[str]:
        leads = [f"{lead(times, mode):.2f}x" if mode in times else "" for mode in leading]
        return [harness.milliseconds(times.get(label)) for label in labels] + leads

    harness.print_line("program", labels + [f"{mode} lead" for mode in leading])
    rows = harness.measure_all(options, functools.partial(measure, options), cells)
    for mode in leading:
        leads = {name: lead(times, mode) for name, times in rows.items() if mode in times}
        harness.print_summary(f"PyTorch's time over {mode}", leads, min)
    harness.finish(options, rows)


def main() -> None:
    parser = harness.parser(__doc__, "NAME", "MODE", "SEED")
    parser.add_argument("--modes", default=",".join(MODES), help="default: %(default)s")
    parser.add_argument("--cold", action="store_true", help="also time with an empty cache")
    options = harness.parse(parser, PROGRAMS)
    modes = options.child[1:2] if options.child else options.modes.split(",")
    if unknown := set(modes) - set(MODES):
        parser.error(f"no such mode: {', '.join(unknown)}; there are {', '.join(MODES)}")
    options.modes = [mode for mode in MODES if mode in modes]
    (child if options.child else compare)(options)


if __name__ == "__main__":
    main()
