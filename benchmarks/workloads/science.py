"""Simulation, finance and clustering. A transcendental function counts as one flop."""

import math
from typing import Any

from workloads.declaring import Program, size, workload
from workloads.dense import perceptron


@workload("Heat equation, {} x {}", large=[size(1001, 999), size(2000, 2000, dtype="float64")])
def heat(lib: Any, rows: int, cols: int) -> Program:
    def step(u: Any, conductivity: Any) -> Any:
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u[1:-1, 1:-1] + 0.1 * (around - 4 * u[1:-1, 1:-1]) * conductivity

    fields = lib.normal(rows, cols), lib.uniform(0, 1, rows - 2, cols - 2)
    return Program(step, [fields], flops=8 * rows * cols)


@workload("N-body step, {} bodies", large=[size(777, dtype="float64"), size(1024)])
def n_body(lib: Any, count: int) -> Program:
    def step(position: Any, velocity: Any, mass: Any) -> Any:
        apart = position[None, :, :] - position[:, None, :]
        pull = mass * ((apart**2).sum(2) + 0.01) ** -1.5
        velocity = velocity + 0.01 * (apart * pull[:, :, None]).sum(1)
        return position + 0.01 * velocity, velocity

    bodies = lib.normal(count, 3), lib.normal(count, 3), lib.uniform(0, 1, count)
    return Program(step, [bodies], flops=19 * count**2)


@workload(
    "Black-Scholes with Greeks, {} options",
    without=("numpy:eager",),
    large=[size(600_001, dtype="float64"), size(2_000_000)],
)
def black_scholes(lib: Any, count: int) -> Program:
    def cumulative(x: Any) -> Any:
        return 0.5 * (1 + lib.erf(x / math.sqrt(2)))

    def price(spot: Any, volatility: Any, years: Any) -> Any:
        spread = volatility * lib.xp.sqrt(years)
        d = (lib.xp.log(spot / 100) + (0.03 + 0.5 * volatility**2) * years) / spread
        return spot * cumulative(d) - 100 * lib.xp.exp(-0.03 * years) * cumulative(d - spread)

    options = (lib.uniform(*bounds, count) for bounds in ((50, 150), (0.1, 0.6), (0.2, 3)))
    return Program(price, [tuple(options)], lib.gradients, flops=75 * count)


@workload(
    "k-means step, {} x {}, {} centres",
    large=[size(20_011, 13, 37, dtype="float64"), size(50_000, 64, 32)],
)
def k_means(lib: Any, count: int, width: int, clusters: int) -> Program:
    def step(points: Any, centres: Any, numbers: Any) -> Any:
        distances = (points**2).sum(1)[:, None] - 2 * (points @ centres.T) + (centres**2).sum(1)
        members = lib.floats(distances.argmin(1)[:, None] == numbers)
        return (members.T @ points) / members.sum(0)[:, None]

    # The clusters are apart, so that rounding cannot move a point from one to another.
    centres = lib.sample(clusters, width, scale=3)
    points = centres[lib.rng.integers(0, clusters, count)] + lib.sample(count, width)
    numbers = lib.rng.permutation(clusters)
    return Program(step, [tuple(map(lib.array, (points, centres, numbers)))])


@workload(
    "Pairwise Gaussian kernel, {} x {} x {}", large=[size(1003, 701, 3), size(2048, 2048, 32)]
)
def pairwise(lib: Any, rows: int, cols: int, width: int) -> Program:
    def kernel(a: Any, b: Any) -> Any:
        distances = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * (a @ b.T)
        return lib.xp.exp(-distances / width)

    return Program(kernel, [(lib.normal(rows, width), lib.normal(cols, width))])


@workload(
    "PINN {}, {} points",
    without=("mxnet",),  # it has no second-order gradient of an activation
    training=[
        size([1, 20, 20, 1], 101, dtype="float64", optimizer="Adam"),
        size([1, 64, 64, 64, 1], 2048, optimizer="Adam"),
    ],
)
def pinn(lib: Any, widths: list[int], count: int) -> Program:
    """Fit a network to the equation u'' + u = sin x. Its gradient is of the third order."""

    def losses(u: Any, x: Any) -> Any:
        curvature = lib.slope(lambda x: lib.slope(u, x), x)
        return ((curvature + u(x) - lib.xp.sin(x)) ** 2).sum(1)

    points = lib.uniform(-3, 3, count, 1)
    return Program(perceptron(lib, widths, "tanh"), [(points,)], losses, sloped=True)
