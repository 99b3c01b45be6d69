"""How each library spells an op: by the op's name and attributes, but for these exceptions."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]

_TORCH_NAMES = {
    "copy": "clone", "equal": "eq", "invert": "bitwise_not", "power": "pow", "rint": "round",
    "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift", "degrees": "rad2deg",
    "radians": "deg2rad", "max": "amax", "min": "amin", "array_equal": "equal", "fabs": "abs",
    "conjugate": "conj", "unstack": "unbind", "repeat": "repeat_interleave", "dot": "matmul",
    "take_along_axis": "take_along_dim", "fully_connected": "linear",
}  # fmt: skip


def _numpy_like(xp: Any) -> dict[str, Function]:
    def listed(function: Function) -> Function:
        return lambda *arrays, **attrs: function(arrays, **attrs)

    return {
        "x[list]": operator.getitem,
        "x[mask]": operator.getitem,
        "gather": lambda x, positions, key: x[positions],
        "array(list)": lambda values: xp.asarray(values, dtype=xp.float32),
        "cast": lambda x, dtype: x.astype(dtype),
        "concatenate": listed(xp.concatenate),
        "stack": listed(xp.stack),
        "multi_dot": listed(xp.linalg.multi_dot),
        "einsum": lambda *arrays, subscripts: xp.einsum(subscripts, *arrays),
        "full": lambda value, shape, dtype: xp.full(shape, value, dtype=dtype),
        "split": lambda x, sections, axis: xp.split(x, sections, axis),
        "insert": lambda x, values, obj, axis: xp.insert(x, obj, values, axis),
        "average": lambda x, weights, axis: xp.average(x, axis, weights),
        "choose": lambda index, *choices, mode: xp.choose(index, choices, mode=mode),
        "random_normal": lambda mean, scale, dtype: xp.random.normal(mean, scale),
        "svd": lambda a: xp.linalg.svd(a, full_matrices=False),
        "lstsq": lambda a, b: xp.linalg.lstsq(a, b, rcond=None)[0],
        "standard_normal": lambda scale, shape, dtype: xp.random.standard_normal(shape),
        "random_integers": lambda low, high, shape: xp.random.randint(low, high, shape),
        "random_permutation": lambda count: xp.random.permutation(count),
    }


def _torch(xp: Any) -> dict[str, Function]:
    nn = xp.nn.functional
    return {
        "cast": lambda x, dtype: x.to(dtype),
        "transpose": lambda x: x.T,
        "swapaxes": lambda x, axis1, axis2: xp.swapaxes(x, axis1, axis2),
        "broadcast_to": lambda x, shape: xp.broadcast_to(x, shape),
        "expand_dims": lambda x, axis: x.unsqueeze(axis[0]).unsqueeze(axis[1]),
        "split": lambda x, sections, axis: xp.tensor_split(x, sections, axis),
        "flip": lambda x: xp.flip(x, tuple(range(x.ndim))),
        "roll": lambda x, shift: xp.roll(x, shift),
        "tile": lambda x, reps: xp.tile(x, (reps,)),
        "diag": lambda x, k: xp.diag(x, k),
        "tril": lambda x, k: xp.tril(x, k),
        "triu": lambda x, k: xp.triu(x, k),
        "cumsum": lambda x: xp.cumsum(x.ravel(), 0),
        "sort": lambda x, axis: xp.sort(x, axis).values,
        "std": lambda x, axis: xp.std(x, axis, correction=0),
        "meshgrid": lambda *vectors: xp.meshgrid(*vectors, indexing="xy"),
        "leaky_relu": lambda x: nn.leaky_relu(x, 0.25),
        "pad": lambda x, pad_width: nn.pad(x, sum(reversed(pad_width), ())),
        "softmax": lambda x: xp.softmax(x, -1),
        "log_softmax": lambda x: xp.log_softmax(x, -1),
        "layer_norm": lambda x, gamma, beta: nn.layer_norm(x, gamma.shape, gamma, beta),
        "group_norm": lambda x, gamma, beta, num_groups: nn.group_norm(x, num_groups, gamma, beta),
        "instance_norm": lambda x, gamma, beta: nn.instance_norm(x, weight=gamma, bias=beta),
        "convolution": nn.conv2d,
        "deconvolution": nn.conv_transpose1d,
        "pooling": lambda x, kernel, stride: nn.max_pool2d(x, kernel, stride),
        "fully_connected": lambda x, weight, bias: nn.linear(x.flatten(1), weight, bias),
        "one_hot": lambda x, depth, dtype: nn.one_hot(x, depth).to(dtype),
        "standard_normal": lambda scale, shape, dtype: xp.randn(shape),
        "nonzero": lambda x: xp.nonzero(x, as_tuple=True),
    }


def candidates(name: str, xp: Any, *more: Any) -> Iterator[Function]:
    """The functions that may be the op `name` in the library `xp`, or in `more` modules."""
    torch = xp.__name__ == "torch"
    exceptions = _numpy_like(xp) | (_torch(xp) if torch else {})
    if name in exceptions:
        yield exceptions[name]
    elif name.startswith("random_"):
        if draw := getattr(xp.random, name.removeprefix("random_"), None):
            yield lambda *parameters, shape, dtype=None: draw(*parameters, size=shape)
    else:
        name = _TORCH_NAMES.get(name, name) if torch else name
        modules = (
            (xp.linalg, xp, xp.fft, *more) if "norm" in name else (xp, xp.linalg, xp.fft, *more)
        )
        yield from filter(callable, (getattr(module, name, None) for module in modules))
