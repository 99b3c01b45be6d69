"""The `cupy` module and its array. NumPy does the work, but the two never mix unasked."""

import types

import numpy as np

from . import kernels, streams


class ndarray:
    __array_priority__ = 100

    def __init__(self, values, device=None):
        self._values, self.device = np.asarray(values), device or streams.Device()

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    @property
    def data(self):
        return streams.MemoryPointer(self._values.ctypes.data)

    def get(self, stream=None, order="C", out=None):
        (stream or streams.Stream.null).synchronize()
        if out is None:
            return self._values.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._values
        return out

    def set(self, values, stream):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        stream.enqueue(lambda: self._values.__setitem__(..., values))

    def __getattr__(self, name):
        if name.startswith("_") or name == "ctypes":
            raise AttributeError(name)
        found = getattr(self._values, name)
        if not callable(found):
            return _wrapped(found, self.device)
        return lambda *args, **options: _on_device(getattr(np.ndarray, name))(
            self, *args, **options
        )

    def __getitem__(self, key):
        return _wrapped(self._values[_unwrapped(key)], self.device)

    def __array_function__(self, function, _, args, options):
        return _on_device(function)(*args, **options)

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return _on_device(getattr(ufunc, method))(*args, **options)


def _unwrapped(x):
    if type(x) in (list, tuple):
        return type(x)(map(_unwrapped, x))
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return x._values if isinstance(x, ndarray) else x


def _wrapped(x, device=None):
    if isinstance(x, list | tuple):
        return (list if type(x) is list else tuple)(_wrapped(part, device) for part in x)
    return ndarray(x, device) if isinstance(x, np.ndarray | np.generic) else x


def _on_device(function):
    def call(*args, **options):
        devices = [x.device for x in (*args, *options.values()) if isinstance(x, ndarray)]
        assert len({device.id for device in devices}) < 2, "the operands are on different devices"
        options = {name: _unwrapped(x) for name, x in options.items()}
        return _wrapped(function(*_unwrapped(args), **options), next(iter(devices), None))

    return call


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_OTHER = "neg pos abs invert lt le gt ge eq ne setitem len bool int float index".split()
for _name in (*_OTHER, *(side + name for name in _BINARY for side in ("", "r", "i"))):
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))
ndarray.__hash__ = None


class _Namespace:
    def __init__(self, host, **own):
        self._host = host
        vars(self).update(own)

    def __getattr__(self, name):
        found = getattr(self._host, name)
        if isinstance(found, types.ModuleType | np.ufunc):
            return _Namespace(found)
        return _on_device(found) if callable(found) and not isinstance(found, type) else found

    def __call__(self, *args, **options):
        return _on_device(self._host)(*args, **options)


def _empty(shape, dtype):
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8).fill(0xFF)  # NaN, so that reading it shows
    return ndarray(values)


module = _Namespace(
    np,
    __spec__=None,
    ndarray=ndarray,
    empty=_empty,
    cuda=streams.module,
    RawKernel=kernels.RawKernel,
    get_default_memory_pool=lambda: types.SimpleNamespace(free_all_blocks=lambda: None),
)
