"""Show that two libraries computed the same thing, from a few numbers for each array.

A witness has a sketch of each result, and of how far each weight moved in two steps. So a wrong
gradient for any one weight shows, and so does a wrong update.
"""

import numpy as np

Witness = dict[str, list[list[float]]]

_BUCKETS = 32
_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], "int8"), 9973)
#: The relative error allowed in every array of a kind, and in the one that agrees best. In float32,
#: rounding puts a few values on the other side of a ReLU's kink or a maximum. That changes the
#: gradients of a deep net's first layers by some percent, but spares those of its last.
_TOLERANCES = {
    "float32": {"results": (2e-4, 2e-4), "moves": (0.1, 2e-3)},
    "float64": {"results": (1e-7, 1e-7), "moves": (1e-5, 1e-5)},
}


def sketch(array: np.ndarray) -> np.ndarray:
    """Sums with random signs, which every element enters."""
    signed = np.ravel(array) * np.resize(_SIGNS, array.size)
    starts = np.unique(np.arange(_BUCKETS) * array.size // _BUCKETS)
    return np.add.reduceat(signed, starts, dtype="float64")


def difference(ours: Witness, theirs: Witness, dtype: str) -> str | None:
    """What differs, if anything does. A result or a move of zero witnesses nothing, and fails."""
    for kind, (worst, best) in _TOLERANCES[dtype].items():
        if [len(x) for x in ours[kind]] != [len(x) for x in theirs[kind]]:
            return f"{kind} differ in size"
        errors = [
            np.linalg.norm(np.subtract(a, b)) / (np.linalg.norm(a) or np.nan)
            for a, b in zip(ours[kind], theirs[kind], strict=True)
        ]
        if errors and not np.max(errors) < worst:
            return f"{kind}[{np.argmax(errors)}] differs by a share of {np.max(errors):.2g}"
        if errors and min(errors) > best:
            return f"all {kind} differ by a share of {min(errors):.2g} or more"
    return None
