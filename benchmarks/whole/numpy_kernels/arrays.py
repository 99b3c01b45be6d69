"""Kernels on whole arrays."""

import math

import numpy

from numpy_kernels.declaring import kernel, uniform


def plane(rng, n):
    return [numpy.linspace(-2, 0.6, n) + 1j * numpy.linspace(-1.2, 1.2, n)[:, None], 4 + n // 10]


@kernel(260, plane)
def mandelbrot(np, c, steps):
    z, counts = np.zeros_like(c), np.zeros(c.shape, dtype=np.int64)
    for _ in range(steps):
        alive = np.abs(z) <= 2
        z[alive] = z[alive] ** 2 + c[alive]
        counts += alive
    return counts


@kernel(200, lambda rng, n: [*rng.standard_normal((2, n, 3)), rng.random(n), numpy.float64(0.01)])
def n_body(np, position, velocity, mass, dt):
    for _ in range(2 + len(mass) // 25):
        apart = position[None] - position[:, None]
        pull = mass * (np.sum(apart**2, axis=2) + 0.1) ** -1.5
        velocity += dt * np.sum(pull[:, :, None] * apart, axis=1)
        position += dt * velocity
    return position, 0.5 * np.sum(mass[:, None] * velocity**2)


@kernel(400, lambda rng, n: [rng.random((8 * n, n))])
def covariance(np, samples):
    centred = samples - samples.mean(axis=0)
    result = centred.T @ centred / (len(samples) - 1)
    spread = np.sqrt(np.diag(result))
    return result, result / np.outer(spread, spread)


@kernel(500, lambda rng, n: [rng.standard_normal((8, n, n))])
def softmax(np, scores):
    powers = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


@kernel(600_000, uniform(3, 1))
def binning(np, x, y, weights):
    """The mean weight in each cell of a grid, and a histogram of radii."""
    cells = np.floor(x * 32).astype(np.int64) * 32 + np.floor(y * 32).astype(np.int64)
    totals = np.bincount(cells, weights=weights, minlength=1024)
    counts, _ = np.histogram(np.hypot(x, y), bins=50, range=(0, 1.5))
    return totals / np.maximum(np.bincount(cells, minlength=1024), 1), counts


@kernel(300, lambda rng, n: [rng.standard_normal((n, 512)) + 0j])
def fft_by_stages(np, signals):
    count, length = signals.shape
    x = signals.reshape(count, 1, length)
    while x.shape[1] < length:
        size, half = x.shape[1], x.shape[2] // 2
        twiddles = np.exp(-1j * np.pi / size * np.arange(size, dtype=np.float64))
        even, odd = x[:, :, :half], twiddles[:, None] * x[:, :, half:]
        x = np.concatenate([even + odd, even - odd], axis=1)
    return x.reshape(count, length)


@kernel(300, lambda rng, n: [rng.random((n, n + 7, 3)), rng.standard_normal((5, 5))])
def convolution_by_windows(np, image, taps):
    height, width = image.shape[0] - 4, image.shape[1] - 4
    result = np.zeros((height, width, 3), dtype=image.dtype)
    for i in range(5):
        for j in range(5):
            result += taps[i, j] * image[i : i + height, j : j + width]
    return np.clip(result, -1, 1)


@kernel(250_000, lambda rng, n: [*rng.uniform(0.5, 2, (3, n)), *numpy.array([0.03, 0.25])])
def black_scholes(np, price, strike, years, rate, volatility):
    def normal_cdf(x):
        """The approximation by tanh."""
        return 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))

    spread = volatility * np.sqrt(years)
    d = (np.log(price / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = price * normal_cdf(d) - discounted * normal_cdf(d - spread)
    return call, call - price + discounted
