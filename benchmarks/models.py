"""The arithmetic of each workload, written once for every library that has NumPy's operators.

`lib` supplies the few functions whose names differ: linear, tanh, sigmoid and relu.
"""

from typing import Any


def array_ops(a: Any, b: Any) -> Any:
    return (a + b) * a - a / b


def scalar_ops(a: Any, b: Any) -> Any:
    return 1.5 - (a * 2.5 + 1.0) / 3.0


def tape(a: Any, b: Any) -> Any:
    y = a
    for _ in range(5):
        y = (y * b + a) * 0.5 - b
    return y.sum()


def recurrent(lib: Any, xs: Any, w_in: Any, bias: Any, w_state: Any, w_out: Any, b_out: Any) -> Any:
    h = lib.tanh(lib.linear(xs[0], w_in, bias))
    for t in range(1, xs.shape[0]):
        h = lib.tanh(lib.linear(xs[t], w_in, bias) + lib.linear(h, w_state))
    return lib.linear(h, w_out, b_out)


def lstm(lib: Any, xs: Any, w_in: Any, bias: Any, w_state: Any, w_out: Any, b_out: Any) -> Any:
    n = w_state.shape[1]
    h = c = None
    for t in range(xs.shape[0]):
        z = lib.linear(xs[t], w_in, bias)
        if h is not None:
            z = z + lib.linear(h, w_state)
        new = lib.sigmoid(z[:, :n]) * lib.tanh(z[:, 2 * n : 3 * n])
        c = new if c is None else lib.sigmoid(z[:, n : 2 * n]) * c + new
        h = lib.sigmoid(z[:, 3 * n :]) * lib.tanh(c)
    return lib.linear(h, w_out, b_out)


def mlp(lib: Any, x: Any, *weights: Any) -> Any:
    for k in range(0, len(weights) - 2, 2):
        x = lib.relu(lib.linear(x, weights[k], weights[k + 1]))
    return lib.linear(x, *weights[-2:])


def gemm_operands(kind: str, a: Any, b: Any, convert: Any) -> tuple[Any, Any]:
    """The two matrices in a library's form, stored transposed where the workload says so."""
    left = convert(a.T.copy()).T if kind == "gemm_tn" else convert(a)
    return left, convert(b.T.copy()).T if kind == "gemm_nt" else convert(b)


NETWORKS = {"mlp": mlp, "recurrent": recurrent, "lstm": lstm}
EXPRESSIONS = {"array_ops": array_ops, "scalar_ops": scalar_ops}
