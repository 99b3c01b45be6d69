"""Print the coefficients in ndengine/codegen/llvm/vector_math.py. Needs mpmath.

Each polynomial minimises the largest relative error of the function that it is a part of. That
error is printed in units of the dtype's epsilon, before the coefficients are rounded.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpmath import mp

mp.dps = 60
GRID_POINTS = 600


class Problem(NamedTuple):
    """Minimise the largest |weight * (polynomial - target)| between `low` and `high`."""

    target: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    low: Any
    high: Any
    terms: int


def remez(problem: Problem) -> tuple[list[Any], Any]:
    """The coefficients, lowest power first, and their error: Remez's exchange on a grid."""
    target, weight, low, high, terms = problem
    angles = ((k + 0.5) / GRID_POINTS for k in range(GRID_POINTS))
    xs = [low + (high - low) * (1 - mp.cospi(angle)) / 2 for angle in angles]
    ys, weights = [target(x) for x in xs], [abs(weight(x)) for x in xs]
    nodes = [int((k + 0.4) * GRID_POINTS / (terms + 1)) for k in range(terms + 1)]
    while True:
        rows = [
            [*(xs[i] ** power for power in range(terms)), (-1) ** k / weights[i]]
            for k, i in enumerate(nodes)
        ]
        *coefficients, level = mp.lu_solve(rows, [ys[i] for i in nodes])
        errors = [
            w * (mp.polyval(coefficients[::-1], x) - y)
            for x, y, w in zip(xs, ys, weights, strict=True)
        ]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.001 * abs(level):
            return coefficients, max(sizes)
        large = [i for i, size in enumerate(sizes) if size > 0.999 * abs(level)]
        runs = itertools.groupby(large, [error > 0 for error in errors].__getitem__)
        nodes = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)


def problems(single: bool) -> dict[str, Problem]:
    """What to fit for float32 (`single`) or float64."""
    # The margins cover reductions that round to the second nearest multiple.
    ln2 = mp.ln2 * 1.0001
    angle_squared = (mp.pi / 4 * 1.01) ** 2
    ratio_squared = ((mp.sqrt(2) - 1) / (mp.sqrt(2) + 1) * 1.0001) ** 2

    def atanh_ratio(z: Any) -> Any:
        return mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    return {
        "exp": Problem(
            lambda r: mp.expm1(r) / r,
            lambda r: r / mp.exp(r),
            -ln2, ln2, 7 if single else 13,
        ),
        "expm1": Problem(
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.expm1(r),
            -ln2 / 2, ln2 / 2, 5 if single else 11,
        ),
        "log": Problem(
            lambda z: 2 * (atanh_ratio(z) - 1) / z,
            lambda z: z / 2,
            0, ratio_squared, 3 if single else 7,
        ),
        "long_log": Problem(
            lambda z: 2 * (atanh_ratio(z) - 1 - z / 3) / z**2,
            lambda z: z**2 / 2,
            0, ratio_squared, 3 if single else 7,
        ),
        "erf": Problem(
            lambda a: -mp.log(mp.erfc(a)) / a - 1,
            lambda a: a * mp.erfc(a) / mp.erf(a),
            0, 4 if single else 6, 8 if single else 24,
        ),
        "sin": Problem(
            lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.sinc(mp.sqrt(z)),
            0, angle_squared, 3 if single else 6,
        ),
        "cos": Problem(
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            0, angle_squared, 4 if single else 7,
        ),
        "atan": Problem(
            lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
            0, 1, 8 if single else 20,
        ),
    }  # fmt: skip


def split(value: Any, float_type: Any, parts: int) -> list[Any]:
    """Floats of decreasing size whose sum is close to `value`."""
    head = float_type(float(value))
    return [head, *split(value - float(head), float_type, parts - 1)] if parts else []


def show(name: str, values: list[Any], note: str = "") -> None:
    """Print one field of a table."""
    lines = [", ".join(map(str, values[k : k + 3])) for k in range(0, len(values), 3)]
    if len(lines) == 1 and not note:
        print(f"    {name}=({lines[0]}),")
    else:
        print(f"    {name}=({note}", *(f"        {line}," for line in lines), "    ),", sep="\n")


def main() -> None:
    """Print the fields of both tables."""
    for float_type in (np.float32, np.float64):
        print(float_type.__name__)
        show("ln2", split(mp.ln2, float_type, 2))
        show("log10_e", split(1 / mp.ln10, float_type, 2))
        show("two_thirds", split(mp.mpf(2) / 3, float_type, 2))
        show("half_pi", split(mp.pi / 2, float_type, 3))
        for name, problem in problems(float_type is np.float32).items():
            coefficients, error = remez(problem)
            note = f"  # error {float(error) / float(np.finfo(float_type).eps):.2g} eps"
            show(name, [float_type(float(c)) for c in coefficients], note)


if __name__ == "__main__":
    main()
