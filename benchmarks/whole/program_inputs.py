"""The data and first weights of each program, which both libraries get as NumPy arrays.

Each function gives the arguments of its namesakes in `in_ndengine` and `in_torch`. Weights have
PyTorch's names. Labels follow from the data, so that a loss falls only if the updates are right.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

WIDTH, HEADS, VOCABULARY, CLASSES = 64, 4, 500, 10


@dataclasses.dataclass(frozen=True)
class Program:
    make: Callable[[np.random.Generator, int], dict[str, Any]]
    steps: int
    has_block: bool
    #: The error allowed in a result, as a share of its largest element.
    tolerance: float

    def inputs(self, seed: int, scale: float) -> dict[str, Any]:
        return self.make(np.random.default_rng(seed), max(2, round(self.steps * scale)))


PROGRAMS: dict[str, Program] = {}
#: Rounding errors grow in training, as values fall on the other side of a ReLU's kink.
TRAINING = 5e-3


def program(steps, has_block=False, tolerance=1e-4):
    def register(make):
        PROGRAMS[make.__name__] = Program(make, steps, has_block, tolerance)
        return make

    return register


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype="float32")


def sizes(rng, steps, *ranges):
    """For each step, a Python integer from each range."""
    return [[int(rng.integers(*bounds)) for bounds in ranges] for _ in range(steps)]


def layer(rng, name, outputs, *inputs):
    weight = normal(rng, outputs, *inputs) * float(np.prod(inputs)) ** -0.5
    return {f"{name}.weight": weight, f"{name}.bias": normal(rng, outputs) * 0.1}


def transformer_weights(rng, outputs, depth):
    weights = {"embed.weight": normal(rng, VOCABULARY, WIDTH)} | layer(rng, "head", outputs, WIDTH)
    for index in range(depth):
        name = f"layers.{index}"
        weights |= layer(rng, f"{name}.qkv", 3 * WIDTH, WIDTH)
        weights |= layer(rng, f"{name}.out", WIDTH, WIDTH)
        weights |= layer(rng, f"{name}.up", 2 * WIDTH, WIDTH)
        weights |= layer(rng, f"{name}.down", WIDTH, 2 * WIDTH)
        for norm in ("norm1", "norm2"):
            weights[f"{name}.{norm}.weight"] = np.ones(WIDTH, "float32")
            weights[f"{name}.{norm}.bias"] = np.zeros(WIDTH, "float32")
    return weights


def tagged_sentences(rng, steps):
    shapes = sizes(rng, steps, (2, 13), (5, 49))
    return [(x, x % CLASSES) for x in (rng.integers(VOCABULARY, size=shape) for shape in shapes)]


def labelled_rows(rng, steps, features, most):
    teacher = normal(rng, features, CLASSES)
    rows = [normal(rng, n, features) for (n,) in sizes(rng, steps, (8, most))]
    return [(x, (x @ teacher).argmax(1)) for x in rows]


@program(200, has_block=True, tolerance=TRAINING)
def transformer(rng, steps):
    """A causal transformer block, trained by Adam on batches of any size and length."""
    weights = transformer_weights(rng, CLASSES, 1)
    return {"weights": weights, "batches": tagged_sentences(rng, steps)}


@program(400, has_block=True)
def decoding(rng, steps):
    """Two layers sample tokens, with key-value caches that grow from prefixes of any length."""
    requests = []
    for batch, prefix in sizes(rng, 1 + steps // 150, (1, 5), (4, 60)):
        caches = [normal(rng, batch, HEADS, prefix, WIDTH // HEADS) for _ in range(4)]
        noise = rng.gumbel(size=(steps // (1 + steps // 150), batch, VOCABULARY)).astype("float32")
        requests.append((rng.integers(VOCABULARY, size=(batch, 1)), caches, noise))
    return {"weights": transformer_weights(rng, VOCABULARY, 2), "requests": requests}


@program(300, has_block=True)
def encoder(rng, steps):
    """Inference by two attention layers on padded sentences, with a mask."""
    batches = []
    for batch, length in sizes(rng, steps, (1, 7), (8, 97)):
        mask = np.arange(length) < rng.integers(length // 2, length + 1, size=(batch, 1))
        batches.append((rng.integers(VOCABULARY, size=(batch, length)), mask))
    return {"weights": transformer_weights(rng, CLASSES, 2), "batches": batches}


@program(200, has_block=True, tolerance=TRAINING)
def graph_network(rng, steps):
    """Two rounds of messages along edges, trained to label the nodes of any graph."""
    graphs = []
    for nodes, extra in sizes(rng, steps, (20, 400), (0, 400)):
        x = normal(rng, nodes, 16)
        source, target = rng.integers(nodes, size=(2, 3 * nodes + extra))
        graphs.append((x, source, target, x[:, :CLASSES].argmax(1)))
    weights = layer(rng, "embed", 32, 16) | layer(rng, "head", CLASSES, 32)
    for index in range(2):
        weights |= layer(rng, f"layers.{index}.message", 32, 32)
        weights |= layer(rng, f"layers.{index}.update", 32, 64)
    return {"weights": weights, "graphs": graphs}


@program(150, has_block=True, tolerance=TRAINING)
def cnn(rng, steps):
    """Three convolutions and global pooling, trained with momentum on pictures of any size."""
    colours, batches = normal(rng, CLASSES, 3, 1, 1), []
    for batch, height, width in sizes(rng, steps, (2, 7), (16, 49), (16, 49)):
        labels = rng.integers(CLASSES, size=batch)
        batches.append((normal(rng, batch, 3, height, width) + colours[labels], labels))
    weights = layer(rng, "conv1", 16, 3, 3, 3) | layer(rng, "conv2", 32, 16, 3, 3)
    weights |= layer(rng, "conv3", 32, 32, 3, 3) | layer(rng, "head", CLASSES, 32)
    return {"weights": weights, "batches": batches}


@program(150, has_block=True, tolerance=TRAINING)
def lstm_tagger(rng, steps):
    """An LSTM, trained by Adam to tag sentences of any length."""
    weights = {"embed.weight": normal(rng, VOCABULARY, 32)} | layer(rng, "head", CLASSES, WIDTH)
    weights["lstm.weight_ih_l0"] = normal(rng, 4 * WIDTH, 32) * 0.1
    weights["lstm.weight_hh_l0"] = normal(rng, 4 * WIDTH, WIDTH) * 0.1
    weights["lstm.bias_ih_l0"], weights["lstm.bias_hh_l0"] = normal(rng, 2, 4 * WIDTH) * 0.1
    return {"weights": weights, "batches": tagged_sentences(rng, steps)}


@program(400, has_block=True, tolerance=TRAINING)
def mlp(rng, steps):
    """Three dense layers, trained with momentum on batches of any size."""
    weights = layer(rng, "first", 128, 64) | layer(rng, "second", 128, 128)
    weights |= layer(rng, "head", CLASSES, 128)
    return {"weights": weights, "batches": labelled_rows(rng, steps, 64, 300)}


@program(300, has_block=True, tolerance=TRAINING)
def recommender(rng, steps):
    """Ratings from an item and the mean of a bag of others. Bags and batches have any size."""
    quality, batches = normal(rng, 2000), []
    for (users,) in sizes(rng, steps, (16, 200)):
        counts, items = rng.integers(1, 20, size=users), rng.integers(2000, size=users)
        batches.append((rng.integers(2000, size=counts.sum()), counts, items, quality[items]))
    weights = {f"{name}.weight": normal(rng, 2000, 32) * 0.1 for name in ("history", "item")}
    weights |= layer(rng, "hidden", 64, 64) | layer(rng, "head", 1, 64)
    return {"weights": weights, "batches": batches}


@program(500, tolerance=1e-3)
def regression_nd(rng, steps):
    """Softmax regression with no layers and updates written out, in the classic interface."""
    return {
        "first": normal(rng, 100, CLASSES) * 0.1,
        "batches": labelled_rows(rng, steps, 100, 400),
    }


@program(600, tolerance=2e-3)
def kmeans_nd(rng, steps):
    """k-means on a stream of batches of any size, in the classic interface."""
    true = normal(rng, 12, 16) * 2
    counts = sizes(rng, steps, (100, 2000))
    batches = [true[rng.integers(12, size=n)] + normal(rng, n, 16) for (n,) in counts]
    return {"first": true + normal(rng, 12, 16), "batches": batches}


@program(500, tolerance=1e-3)
def rejection_sampling(rng, steps):
    """Points of a square are kept if in a disc, then by a density; gives their moments."""
    shapes = sizes(rng, steps, (500, 8000))
    draws = [(rng.random((n, 2), "float32"), rng.random(n, "float32")) for (n,) in shapes]
    return {"draws": draws}


@program(600, tolerance=1e-8)
def particle_filter(rng, steps):
    """Tracks a point in the plane, resampling to another number of particles at each step."""
    counts = [n for (n,) in sizes(rng, steps + 1, (300, 3000))]
    path = np.cumsum(rng.normal(0, 0.2, (steps, 2)), axis=0)
    moves = [
        (seen, rng.standard_normal((n, 2)), float(rng.random()), after)
        for seen, n, after in zip(path, counts, counts[1:], strict=False)
    ]
    return {"first": rng.standard_normal((counts[0], 2)), "moves": moves}


@program(1600, tolerance=1e-8)
def elimination(rng, steps):
    """Gaussian elimination with pivoting, on ever smaller slices; a step is one column."""
    systems = []
    while steps > 1:
        n = min(steps, int(rng.integers(80, 200)))
        systems.append(rng.standard_normal((n, n + 1)))
        steps -= n
    return {"systems": systems}


@program(60)
def suppression(rng, steps):
    """Greedy non-maximum suppression; a step is one picture. Whole pixels keep the test exact."""
    pictures = []
    for (n,) in sizes(rng, steps, (50, 600)):
        objects = rng.integers(0, 400, size=(n // 15, 2))
        corner = objects[rng.integers(len(objects), size=n)] + rng.integers(0, 16, size=(n, 2))
        boxes = np.hstack([corner, corner + rng.integers(50, 70, size=(n, 2))])
        pictures.append((boxes.astype("float32"), rng.permutation(n).astype("float32") / n))
    return {"pictures": pictures}
