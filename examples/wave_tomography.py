"""See inside a plate by differentiating a simulation of sound passing through it.

Transducers on a ring take turns to send a pulse, and all of them listen. The wave equation is
stepped by finite differences, and autograd runs back through every step to say how the speed of
sound at each point should change for the simulated echoes to match the measured ones.

    python examples/wave_tomography.py [--quick] [--plot tomography.png]
"""

import argparse

from matplotlib.figure import Figure
from scipy import optimize

from ndengine import autograd, np

COURANT = 0.55  # cells that sound crosses in a step; the scheme is stable below 0.707
PERIOD = 16  # steps in one oscillation of the pulse


class Plate:
    """A square grid with a ring of transducers, and a border that absorbs sound."""

    def __init__(self, size, transducers, senders):
        self.size, self.steps = size, 2 * size + 2 * PERIOD
        self.y, self.x = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij")
        radius = np.hypot(self.x, self.y)
        self.inside = radius < 0.62
        self.damping = 0.4 * np.clip((radius - 0.75) / 0.25, 0, 1) ** 2
        angles = np.arange(transducers) * (2 * np.pi / transducers)
        self.rows, self.columns = (
            np.rint((0.7 * turn(angles) + 1) * (size - 1) / 2).astype("int64")
            for turn in (np.sin, np.cos)
        )
        self.sources = np.zeros((senders, size, size))
        every = transducers // senders
        self.sources[
            np.arange(senders, dtype="int64"), self.rows[::every], self.columns[::every]
        ] = 1
        phase = (np.pi * (np.arange(self.steps) / PERIOD - 1)) ** 2
        self.pulse = ((1 - 2 * phase) * np.exp(-phase)).tolist()

    def echoes(self, speed):
        """What each transducer hears from each sender, with shape (steps, senders, transducers)."""
        stiffness = (COURANT * speed) ** 2
        pressure = rate = np.zeros_like(self.sources)
        heard = []
        for push in self.pulse:
            around = sum(np.roll(pressure, shift, axis) for shift in (1, -1) for axis in (1, 2))
            rate = (
                (1 - self.damping) * rate
                + stiffness * (around - 4 * pressure)
                + push * self.sources
            )
            pressure = pressure + rate
            heard.append(pressure[:, self.rows, self.columns])
        return np.stack(heard)

    def flawed_speed(self):
        """The answer: a fast bar and a slow spot in an otherwise even plate."""
        bar = np.exp(-(((self.x + 0.22) / 0.12) ** 4) - (self.y / 0.36) ** 4)
        spot = np.exp(-((np.hypot(self.x - 0.24, self.y - 0.14) / 0.17) ** 4))
        return 1 + 0.1 * bar - 0.1 * spot


def reconstruct(plate, measured, iterations):
    """The speed that best explains the echoes, and the misfit after each iteration."""

    def speed(change):
        return 1 + np.where(plate.inside, change.reshape(plate.size, plate.size), 0)

    def misfit(change):
        return np.sum((plate.echoes(speed(change)) - measured) ** 2)

    def value_and_slope(point):
        value, slope = autograd.value_and_grad(misfit)(np.array(point, "float32"))
        return value.item(), slope.astype("float64").asnumpy()

    start = np.zeros(plate.size**2)
    history = [misfit(start).item()]
    result = optimize.minimize(
        value_and_slope,
        start.astype("float64").asnumpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(-0.2, 0.2),
        callback=lambda intermediate_result: history.append(intermediate_result.fun),
        options={"maxiter": iterations},
    )
    return speed(np.array(result.x, "float32")), history


def plot(path, plate, truth, found, history):
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, speed, title in zip(maps, (truth, found), ("truth", "reconstruction"), strict=True):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=0.88, vmax=1.12, origin="lower")
        axes.plot(plate.columns, plate.rows, "k.")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=maps, label="relative speed of sound")
    curve.semilogy(history)
    curve.set(xlabel="iteration", ylabel="misfit")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="use a coarse grid and few iterations")
    parser.add_argument("--plot", default="tomography.png", help="where to save the plot")
    args = parser.parse_args()

    np.random.seed(0)
    plate = Plate(24, 16, 4) if args.quick else Plate(56, 32, 8)
    truth = plate.flawed_speed()
    measured = plate.echoes(truth)
    measured += np.random.normal(0, 5e-4, measured.shape)
    found, history = reconstruct(plate, measured, 8 if args.quick else 15)
    error = np.linalg.norm(found - truth) / np.linalg.norm(truth - 1)
    print(f"misfit: {history[0]:.4g} at first, {history[-1]:.4g} at the end")
    print(f"relative error of the flaws: {error:.2f}")
    plot(args.plot, plate, truth, found, history)


if __name__ == "__main__":
    main()
