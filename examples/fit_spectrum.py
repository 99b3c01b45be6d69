"""Fit two overlapping peaks to a spectrum of counts, with error bars.

The model is written once, as a NumPy expression. SciPy's trust-region optimiser gets its exact
gradient and Hessian from autograd, and the inverse Hessian at the optimum gives the uncertainties.

    python examples/fit_spectrum.py [--quick] [--plot spectrum.png]
"""

import argparse

from matplotlib.figure import Figure
from scipy import optimize

import ndengine as mx
from ndengine import autograd, np

NAMES = [
    "background",
    "decay",
    "height 1",
    "centre 1",
    "width 1",
    "height 2",
    "centre 2",
    "width 2",
]
TRUTH = [90, 6, 160, 4.2, 0.45, 70, 5.8, 0.55]
GUESS = [50, 10, 100, 4, 0.5, 100, 6, 0.5]


def expected_counts(logs, energy):
    """Two Gaussian peaks on a falling background. Fitting logarithms keeps each value positive."""
    values = np.exp(logs)
    height, centre, width = values[2:].reshape(2, 3).T
    peaks = np.exp(-0.5 * ((energy[:, None] - centre) / width) ** 2) @ height
    return values[0] * np.exp(-energy / values[1]) + peaks


def fit(energy, counts):
    """The logarithms of the parameters that make the counts most likely, and their covariance."""

    def surprise(logs):
        rate = expected_counts(logs, energy)
        return np.sum(rate - counts * np.log(rate))

    def value_and_slope(point):
        value, slope = autograd.value_and_grad(surprise)(np.array(point))
        return value.item(), slope.asnumpy()

    curvature = autograd.hessian(surprise)
    result = optimize.minimize(
        value_and_slope,
        np.log(np.array(GUESS)).asnumpy(),
        jac=True,
        hess=lambda point: curvature(np.array(point)).asnumpy(),
        method="trust-exact",
    )
    print(f"{result.message} ({result.nit} steps)")
    best = np.array(result.x)
    return best, np.linalg.inv(curvature(best))


def plot(path, energy, counts, logs, covariance):
    rate = expected_counts(logs, energy)
    slopes = autograd.jacobian(expected_counts)(logs, energy)
    error = np.sqrt(np.einsum("ni,ij,nj->n", slopes, covariance, slopes))
    figure = Figure(figsize=(7, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    top.plot(energy, counts, ".", color="0.4", label="counts")
    top.plot(energy, rate, label="fit")
    top.fill_between(
        energy, rate - 2 * error, rate + 2 * error, alpha=0.3, label="2 standard errors"
    )
    top.set(ylabel="counts in a bin")
    top.legend()
    bottom.plot(energy, (counts - rate) / np.sqrt(rate), ".", color="0.4")
    bottom.axhline(0)
    bottom.set(xlabel="energy (keV)", ylabel="residual / noise")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="use fewer bins")
    parser.add_argument("--plot", default="spectrum.png", help="where to save the plot")
    args = parser.parse_args()

    mx.npx.set_np(dtype=True)  # float64, as an optimiser's stopping test needs
    np.random.seed(0)
    energy = np.linspace(0, 10, 80 if args.quick else 300)
    counts = np.random.poisson(expected_counts(np.log(np.array(TRUTH)), energy))
    logs, covariance = fit(energy, counts)

    values = np.exp(logs)
    errors = values * np.sqrt(np.linalg.diagonal(covariance))
    for name, value, error, truth in zip(NAMES, values, errors, TRUTH, strict=True):
        print(f"{name:>10}: {value:8.3f} +- {error:6.3f}   (true {truth})")
    plot(args.plot, energy, counts, logs, covariance)


if __name__ == "__main__":
    main()
