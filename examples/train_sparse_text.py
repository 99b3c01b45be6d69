"""Classify texts with a linear model on a million hashed words and word pairs, stored sparsely.

    python examples/train_sparse_text.py [FOLDER]

FOLDER has one subfolder of text files for each class. Without it, the task is to tell which of
SciPy's subpackages a paragraph of its documentation comes from, so nothing is downloaded.
"""

import argparse
import importlib
import inspect
import time

import numpy
from sklearn.datasets import load_files
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.model_selection import GroupShuffleSplit
from tqdm import trange

import ndengine as mx
from ndengine import autograd, gluon, nd

FEATURES = 1 << 20
PACKAGES = (
    "integrate",
    "interpolate",
    "linalg",
    "ndimage",
    "optimize",
    "signal",
    "special",
    "stats",
)


def scipy_paragraphs():
    """Texts, their classes, and the document that each is from."""
    found = {}
    for label, package in enumerate(PACKAGES):
        module = importlib.import_module(f"scipy.{package}")
        for name in module.__all__:
            for text in (inspect.getdoc(getattr(module, name)) or "").split("\n\n"):
                if len(text.split()) >= 25 and ">>>" not in text:
                    found.setdefault(text, (label, f"{package}.{name}"))
    labels, documents = zip(*found.values(), strict=True)
    return list(found), numpy.array(labels), documents


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    if options.folder:
        files = load_files(options.folder, encoding="utf-8", decode_error="replace")
        texts, labels, documents = files.data, files.target, files.filenames
    else:
        texts, labels, documents = scipy_paragraphs()

    counts = HashingVectorizer(n_features=FEATURES, ngram_range=(1, 2), dtype="float32").transform(
        texts
    )
    # Paragraphs of one document stay together, or the test would be too easy.
    train, test = next(
        GroupShuffleSplit(1, test_size=0.2, random_state=0).split(texts, groups=documents)
    )
    x, y = nd.sparse.array(counts), nd.array(labels)

    mx.random.seed(0)
    weight = gluon.Parameter(shape=(FEATURES, labels.max() + 1), grad_stype="row_sparse")
    weight.initialize(mx.init.Zero())
    trainer = gluon.Trainer([weight], "adagrad", {"learning_rate": 0.5, "lazy_update": True})
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
    batches = gluon.data.DataLoader(gluon.data.ArrayDataset(train), batch_size=32, shuffle=True)

    start = time.perf_counter()
    for _ in trange(options.epochs, unit="epoch"):
        for rows in batches:
            with autograd.record():
                losses = loss_of(nd.dot(x[rows], weight.data()), y[rows])
            losses.backward()  # the gradient has rows only for the words of this batch
            trainer.step(len(rows))
    guesses = nd.dot(x[test], weight.data()).argmax(axis=1).asnumpy()
    commonest = (labels[test] == numpy.bincount(labels[train]).argmax()).mean()
    print(f"Trained on {len(train)} texts in {time.perf_counter() - start:.1f} s.")
    print(
        f"Held-out accuracy: {(guesses == labels[test]).mean():.1%} (always the commonest class:"
        f" {commonest:.1%})"
    )


if __name__ == "__main__":
    main()
