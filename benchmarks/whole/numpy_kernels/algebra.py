"""Linear algebra by slices, whose shapes change at every step."""

import numpy

from numpy_kernels.declaring import kernel, uniform


def definite(rng, n):
    a = rng.random((n, n))
    return [a + a.T + n * numpy.eye(n)]


@kernel(500, definite)
def cholesky(np, a):
    for j in range(len(a)):
        row = a[j, :j]
        a[j, j] = np.sqrt(a[j, j] - np.dot(row, row))
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ row) / a[j, j]
    return np.tril(a)


@kernel(280, definite)
def lu(np, a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


@kernel(1500, lambda rng, n: [*definite(rng, n), rng.random(n)])
def triangular_solves(np, a, b):
    n, x = len(b), np.zeros_like(b)
    for i in range(n):
        x[i] = (b[i] - a[i, :i] @ x[:i]) / a[i, i]
    for i in range(n - 1, -1, -1):
        x[i] = (x[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@kernel(70, lambda rng, n: [rng.standard_normal((3 * n, n))])
def gram_schmidt(np, q):
    n = q.shape[1]
    r = np.zeros((n, n), dtype=q.dtype)
    for j in range(n):
        for i in range(j):
            r[i, j] = np.dot(q[:, i], q[:, j])
            q[:, j] -= r[i, j] * q[:, i]
        r[j, j] = np.linalg.norm(q[:, j])
        q[:, j] /= r[j, j]
    return q, r


@kernel(200, lambda rng, n: [rng.standard_normal((n + n // 2, n))])
def householder(np, a):
    for k in range(a.shape[1]):
        v = a[k:, k].copy()
        v[0] += np.copysign(np.sqrt(v @ v), v[0])
        a[k:, k:] -= (2 / (v @ v)) * v[:, None] * (v @ a[k:, k:])
    return np.triu(a)


@kernel(90, lambda rng, n: [rng.random((n, n)), rng.random((n, n // 2)), numpy.float64(0.7)])
def rank_k_update(np, c, a, alpha):
    for k in range(a.shape[1]):
        for j in range(len(c)):
            c[j:, j] += alpha * a[j, k] * a[j:, k]
    return c


@kernel(2000, lambda rng, n: [rng.uniform(0.9, 1, n) / (1 + numpy.arange(n)) ** 2])
def levinson(np, correlations):
    """The coefficients of a linear predictor, and the variance of its error."""
    a, error = np.zeros_like(correlations), correlations[0]
    a[0] = 1
    for m in range(1, len(a)):
        reflection = -np.dot(a[:m], correlations[m:0:-1]) / error
        a[: m + 1] = a[: m + 1] + reflection * a[m::-1]
        error = error * (1 - reflection * reflection)
    return a, error


@kernel(10000, uniform(1, 1))
def conjugate_gradients(np, b):
    """Solves with the matrix of a damped chain of springs."""
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size = r @ r
    for _ in range(min(200, len(b) // 2)):
        product = 2.01 * p
        product[1:] -= p[:-1]
        product[:-1] -= p[1:]
        step = size / (p @ product)
        x += step * p
        r -= step * product
        size, before = r @ r, size
        p = r + size / before * p
    return x
