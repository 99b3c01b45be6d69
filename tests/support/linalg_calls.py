"""Calls that are made on both ndengine and MXNet. As a script, it prints MXNet's answers."""

import inspect
import json

import numpy as onp

rng = onp.random.RandomState(0)
SQUARE = rng.normal(size=(2, 3, 3)) + 3 * onp.eye(3)
POSITIVE = SQUARE @ SQUARE.transpose(0, 2, 1)
WIDE = rng.normal(size=(2, 3, 4))
TALL = WIDE.transpose(0, 2, 1)
BOTH = (False, True)

#: (function, arrays, keywords). The gradients of these are compared too.
SMOOTH = [
    ("np.tensordot", [WIDE, TALL], {"axes": ([1, 2], [2, 1])}),
    ("np.inner", [WIDE, WIDE[0]], {}),
    ("np.outer", [WIDE[0], SQUARE[0, 0]], {}),
    ("np.vdot", [WIDE, TALL], {}),
    ("np.kron", [WIDE[0], SQUARE[0]], {}),
    ("np.cross", [TALL, WIDE], {"axisb": 1, "axisc": 0}),
    ("np.linalg.cholesky", [POSITIVE], {}),
    *((f"np.linalg.{name}", [SQUARE], {}) for name in ("inv", "det", "qr")),
    ("np.linalg.solve", [SQUARE, WIDE], {}),
    ("np.linalg.tensorinv", [SQUARE[0]], {"ind": 1}),
    ("np.linalg.norm", [WIDE], {"ord": 3, "axis": 1, "keepdims": True}),
    *((f"nd.linalg.{name}", [SQUARE], {}) for name in ("inverse", "det", "sumlogdiag")),
    ("nd.linalg.gelqf", [WIDE], {}),
    ("nd.linalg.potrf", [POSITIVE], {}),
    ("nd.linalg.gemm", [WIDE, SQUARE, TALL], {"transpose_a": True, "alpha": 2.0, "beta": 3.0}),
    ("nd.linalg.gemm2", [WIDE, WIDE[::-1]], {"transpose_b": True, "axis": 0}),
    *(("nd.linalg.syrk", [WIDE], {"transpose": t, "alpha": 2.0}) for t in BOTH),
    *(
        (f"nd.linalg.{name}", [SQUARE, TALL if right else WIDE], keywords)
        for name in ("trmm", "trsm")
        for right in BOTH
        for keywords in (
            {"rightside": right, "transpose": t, "lower": low, "alpha": 2.0}
            for t in BOTH
            for low in BOTH
        )
    ),
    *(
        (f"nd.linalg.{name}", [array], {"offset": offset})
        for offset in (-1, 0, 2)
        for name, array in (("extractdiag", SQUARE), ("makediag", WIDE))
    ),
    *(
        (f"nd.linalg.{name}", [array], {"offset": offset, "lower": lower})
        for offset, lower in ((0, True), (0, False), (1, True), (-1, False))
        for name, array in (("extracttrian", SQUARE), ("maketrian", TALL.reshape(4, 6)))
    ),
]
#: MXNet has no gradient for these, or another convention for it.
FORWARD = [
    ("np.einsum", ["...ij,...jk->k...", SQUARE, WIDE], {"optimize": True}),
    ("np.linalg.cholesky", [SQUARE + POSITIVE], {"upper": True}),
    *(("np.linalg.eigvalsh", [SQUARE], k) for k in ({"upper": True}, {"UPLO": "U"}, {})),
    ("np.linalg.eigvals", [onp.triu(SQUARE)], {}),
    ("np.linalg.slogdet", [-SQUARE], {}),
    ("np.linalg.svdvals", [WIDE], {}),
    *(("np.linalg.pinv", [WIDE], {name: 0.5}) for name in ("rtol", "rcond")),
    ("np.linalg.lstsq", [TALL[0], TALL[1]], {"rcond": None}),
    ("np.linalg.matrix_rank", [POSITIVE], {"hermitian": False}),
    ("np.linalg.solve", [SQUARE, WIDE[..., 0]], {}),
    ("np.linalg.tensorsolve", [SQUARE[0], WIDE[0, :, 0]], {"axes": (0,)}),
    *(("np.linalg.norm", [WIDE[0]], {"ord": p}) for p in (None, "fro", "nuc", 1, -2)),
    ("np.linalg.norm", [WIDE], {"ord": "-inf", "axis": 1}),
    ("np.linalg.vector_norm", [WIDE], {"ord": 1, "axis": 2}),
    ("np.linalg.matrix_norm", [WIDE], {"ord": 1, "axis": (1, 2), "keepdims": True}),
    ("np.linalg.cross", [WIDE, WIDE[::-1]], {"axis": 1}),
    *((f"np.linalg.{name}", [WIDE[0]], {"offset": 1}) for name in ("trace", "diagonal")),
    ("np.linalg.outer", [WIDE[0], WIDE[1]], {}),
    ("nd.linalg.slogdet", [-SQUARE], {}),
    ("nd.linalg.syevd", [POSITIVE], {}),
    *(("nd.linalg.potri", [SQUARE], {"lower": lower}) for lower in BOTH),
    ("nd.linalg.potrf", [POSITIVE], {"lower": False}),
]
CALLS = SMOOTH + FORWARD


def find(mx, path):
    for name in path.split("."):
        mx = getattr(mx, name)
    return mx


def answer(mx, number):
    """The results of a call, and then the gradients of their weighted sum, as nested lists."""
    path, args, keywords = CALLS[number]
    array = getattr(mx, path[:2]).array
    args = [x if isinstance(x, str) else array(x, dtype="float64") for x in args]
    varied = args if number < len(SMOOTH) else []
    for x in varied:
        x.attach_grad()
    with mx.autograd.record():
        results = find(mx, path)(*args, **keywords)
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    if varied:
        weights = [onp.cos(onp.arange(y.size)).reshape(y.shape) for y in results]
        mx.autograd.backward(results, [array(w, dtype="float64") for w in weights])
    return [y.asnumpy().tolist() for y in results + [x.grad for x in varied]]


def signatures(mx):
    """The named parameters of each public function."""
    return {
        f"{module}.{name}": [
            p.name
            for p in inspect.signature(function).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        for module in ("np.random", "np.linalg", "nd.linalg")
        for name, function in vars(find(mx, module)).items()
        if inspect.isfunction(function) and not name.startswith(("_", "wrap_"))
    }


if __name__ == "__main__":
    import mxnet

    answers = [answer(mxnet, number) for number in range(len(CALLS))]
    print(json.dumps({"answers": answers, "signatures": signatures(mxnet)}))
