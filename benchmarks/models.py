"""The arithmetic of each workload, written once for every library that has NumPy's operators.

`lib` supplies the functions whose names differ. It also chooses the layout of images.
"""

from typing import Any


def array_ops(a: Any, b: Any) -> Any:
    return (a + b) * a - a / b


def scalar_ops(a: Any, b: Any) -> Any:
    return 1.5 - (a * 2.5 + 1.0) / 3.0


def one_sum(lib: Any, a: Any, b: Any) -> Any:
    return a + b


def polynomial(lib: Any, a: Any, b: Any) -> Any:
    return ((a * 2 + b) * a - b / 3) * b + 1


def gaussian_loss(lib: Any, a: Any, b: Any) -> Any:
    return (lib.exp(-((a - b) ** 2) / 2) * lib.tanh(a) ** 2).sum()


def heat_step(lib: Any, a: Any, b: Any) -> Any:
    around = a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]
    return a[1:-1, 1:-1] + 0.1 * (around - 4 * a[1:-1, 1:-1]) * b[1:-1, 1:-1]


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


def cnn(lib: Any, x: Any, *w: Any) -> Any:
    x = lib.max_pool(lib.relu(lib.conv(x, w[0], w[1])))
    x = lib.max_pool(lib.relu(lib.conv(x, w[2], w[3])))
    return mlp(lib, lib.flatten(x), *w[4:])


def resnet(lib: Any, x: Any, *w: Any) -> Any:
    y = lib.relu(lib.batch_norm(lib.conv(x, w[0], None), w[1], w[2]))
    y = lib.relu(lib.batch_norm(lib.conv(y, w[3], None), w[4], w[5]) + x)
    return lib.linear(lib.mean_pool(y), w[6], w[7])


def lstm_layer(
    lib: Any, xs: Any, w_in: Any, bias: Any, w_state: Any, w_out: Any, b_out: Any
) -> Any:
    return lib.linear(lib.lstm(xs, w_in, bias, w_state).mean(0), w_out, b_out)


def transformer(lib: Any, x: Any, *w: Any) -> Any:
    batch, length, width = x.shape
    mixed = lib.linear(lib.layer_norm(x, w[0], w[1]), w[2], w[3]).reshape(batch, length, 3, -1, 64)
    heads = lib.causal_attention(*(mixed[:, :, k].swapaxes(1, 2) for k in range(3)))
    x = x + lib.linear(heads.swapaxes(1, 2).reshape(batch, length, width), w[4], w[5])
    x = x + lib.linear(
        lib.gelu(lib.linear(lib.layer_norm(x, w[6], w[7]), w[8], w[9])), w[10], w[11]
    )
    return lib.linear(x.mean(1), w[12], w[13])


def gemm_operands(kind: str, a: Any, b: Any, convert: Any) -> tuple[Any, Any]:
    """The two matrices in a library's form, stored transposed where the workload says so."""
    left = convert(a.T.copy()).T if kind == "gemm_tn" else convert(a)
    return left, convert(b.T.copy()).T if kind == "gemm_nt" else convert(b)


NETWORKS = {f.__name__: f for f in (mlp, recurrent, lstm, cnn, resnet, lstm_layer, transformer)}
#: Their step gives losses, whose mean is compared.
TRAINED = {*NETWORKS, "embedding", "logistic"}
EXPRESSIONS = {"array_ops": array_ops, "scalar_ops": scalar_ops}
LARGE_EXPRESSIONS = {f.__name__: f for f in (one_sum, polynomial, gaussian_loss, heat_step)}
