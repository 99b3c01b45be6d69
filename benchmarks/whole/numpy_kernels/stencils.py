"""Stencils and sweeps over grids."""

import numpy

from numpy_kernels.declaring import kernel, uniform


@kernel(4000, uniform(2, 1))
def jacobi_1d(np, u, f):
    for _ in range(len(u) // 3):
        u[1:-1] = 0.5 * (u[:-2] + u[2:] - 1e-3 * f[1:-1])
    return u


@kernel(200, uniform(2, 2))
def jacobi_2d(np, u, f):
    for _ in range(len(u) // 2):
        new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - f[1:-1, 1:-1])
        change = np.abs(new - u[1:-1, 1:-1]).max()
        u[1:-1, 1:-1] = new
        if change < 1e-9:
            break
    return u, change


@kernel(48, uniform(1, 3, numpy.float64(0.1)))
def heat_3d(np, u, rate):
    inner = slice(1, -1)
    for _ in range(len(u) // 2):
        around = u[:-2, inner, inner] + u[2:, inner, inner] + u[inner, :-2, inner]
        around += u[inner, 2:, inner] + u[inner, inner, :-2] + u[inner, inner, 2:]
        u[inner, inner, inner] += rate * (around - 6 * u[inner, inner, inner])
    return u


@kernel(180, uniform(2, 2, numpy.float64(0.4)))
def wave_2d(np, now, speed, dt):
    """On a torus, with a source at the centre."""
    before, n = now.copy(), len(now)
    for step in range(n // 2):
        curvature = np.roll(now, 1, 0) + np.roll(now, -1, 0) - 4 * now
        curvature += np.roll(now, 1, 1) + np.roll(now, -1, 1)
        before, now = now, 2 * now - before + (speed * dt) ** 2 * curvature
        now[n // 2, n // 2] += np.sin(step * dt)
    return now


@kernel(50, uniform(1, 2, 1.5))
def gauss_seidel(np, u, omega):
    n = len(u)
    for _ in range(4):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                mean = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
                u[i, j] += omega * (mean - u[i, j])
    return u


@kernel(140, uniform(1, 2, numpy.float64(0.8)))
def adi_sweeps(np, u, r):
    """Implicit diffusion along each axis in turn, by the Thomas algorithm on all lines at once."""
    n = len(u)
    upper = np.zeros_like(u)
    for _ in range(2 + n // 20):
        for lines in (u, u.T):
            for i in range(1, n - 1):
                pivot = 1 + 2 * r - r * upper[i - 1]
                upper[i] = r / pivot
                lines[i] = (lines[i] + r * lines[i - 1]) / pivot
            for i in range(n - 2, 0, -1):
                lines[i] += upper[i] * lines[i + 1]
    return u


@kernel(240, lambda rng, n: [rng.integers(2, size=(n, n), dtype="int32")])
def life(np, cells):
    for _ in range(len(cells) // 2):
        rows = cells[:-2] + cells[1:-1] + cells[2:]
        block = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
        cells[1:-1, 1:-1] = (block == 3) | ((block == 4) & (cells[1:-1, 1:-1] == 1))
    return cells
