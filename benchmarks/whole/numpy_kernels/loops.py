"""Loops over elements and short rows, where the cost of a call is all that counts."""

import numpy

from numpy_kernels.declaring import kernel, uniform


@kernel(100, lambda rng, n: [rng.integers(4, size=n), rng.integers(4, size=n + 3)])
def edit_distance(np, a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int64)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                table[i, j] = table[i - 1, j - 1]
            else:
                table[i, j] = 1 + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
    return table


@kernel(160, uniform(1, 2))
def summed_areas(np, a):
    for i in range(len(a)):
        for j in range(1, len(a)):
            a[i, j] += a[i, j - 1]
        if i:
            a[i] += a[i - 1]
    return a


@kernel(1500, lambda rng, n: [rng.integers(1, n, size=n), rng.random(n), 4 * n])
def knapsack(np, weights, values, capacity):
    best = np.zeros(capacity + 1, dtype=values.dtype)
    for i in range(len(weights)):
        w = int(weights[i])
        best[w:] = np.maximum(best[w:], best[:-w] + values[i])
    return best


@kernel(220, uniform(1, 2))
def all_shortest_paths(np, distance):
    for k in range(len(distance)):
        np.minimum(distance, distance[:, k, None] + distance[k], out=distance)
    return distance


@kernel(1000, uniform(1, 2))
def dijkstra(np, lengths):
    n = len(lengths)
    distance, done = np.full(n, np.inf, dtype=lengths.dtype), np.zeros(n, dtype=bool)
    distance[0] = 0
    for _ in range(n):
        nearest = np.argmin(np.where(done, np.inf, distance))
        done[nearest] = True
        distance = np.minimum(distance, distance[nearest] + lengths[nearest])
    return distance


@kernel(30000, lambda rng, n: [rng.integers(256, size=n)])
def crc32(np, message):
    table = np.arange(256, dtype=np.int64)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * 0xEDB88320)
    crc = 0xFFFFFFFF
    for byte in message:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def compressed_rows(rng, n):
    starts = numpy.concatenate([[0], rng.integers(1, 60, size=n).cumsum()])
    return [starts, rng.integers(n, size=starts[-1]), rng.random(starts[-1]), rng.random(n)]


@kernel(5000, compressed_rows)
def csr_matvec(np, starts, columns, values, x):
    y = np.empty_like(x)
    for i in range(len(y)):
        row = slice(starts[i], starts[i + 1])
        y[i] = np.sum(values[row] * x[columns[row]])
    return y


@kernel(6000, lambda rng, n: [rng.standard_normal(n), numpy.array(0.01), numpy.float64(0.2)])
def driven_pendulum(np, force, dt, friction):
    """Arithmetic on scalars and 0-d arrays alone."""
    angles, angle, speed = np.empty_like(force), force[0], force[1]
    for i in range(len(force)):
        speed = speed + dt * (force[i] - np.sin(angle) - friction * speed)
        angle = angle + dt * speed
        angles[i] = angle
    return angles
