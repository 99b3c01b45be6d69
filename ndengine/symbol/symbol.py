"""`Symbol`, with the classic operators, and `NumpySymbol`, with those of `np.ndarray`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ndengine import nd
from ndengine.errors import ArgumentError, DTypeError, TraceError
from ndengine.frontend import indexing
from ndengine.frontend.array import power_call
from ndengine.graph.own_ops import constant_entry
from ndengine.imperative import invoke
from ndengine.ir.op import registry
from ndengine.name import current as current_names
from ndengine.numpy import ndarray
from ndengine.numpy.methods import NumpyMethods
from ndengine.ops.classic import METHODS, TABLE, make_function
from ndengine.storage import dtypes
from ndengine.storage.device import Device, current_device
from ndengine.symbol.backends import Request, optimize
from ndengine.symbol.base import SymbolBase
from ndengine.symbol.building import Builder, call_classic, is_number, symbolic
from ndengine.symbol.executor import Executor, allocate_and_bind

#: What arrays have and symbols cannot, because they have neither values nor types.
_OF_ARRAYS = frozenset(
    "shape dtype ndim size device ctx context stype asnumpy asscalar item tolist wait_to_read"
    " attach_grad backward grad copyto fill".split()
)


@functools.cache
def operator_function(name: str, hint: str, cls: type[Symbol]) -> Callable[..., Any]:
    """The function of symbols for the operator `name`. Default names start with `hint`."""

    def apply(op: Any, inputs: list[Any], attrs: Any, keywords: dict[str, Any]) -> Symbol:
        return cls(call_classic(op, inputs, attrs, keywords, hint))

    return make_function(TABLE[name], apply, name)


def classic_methods(
    both: str, scalar: str, reflected: str | None = None
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The methods for `a + b` and `b + a`, from MXNet's names for the operators."""

    def call(name: str, *inputs: Any, **attrs: Any) -> Any:
        return operator_function(name, name.lower(), Symbol)(*inputs, **attrs)

    def method(self: Symbol, other: Any, with_number: str = scalar, swap: bool = False) -> Any:
        if isinstance(other, Symbol):
            return call(both, *((other, self) if swap else (self, other)))
        if not is_number(other):
            raise DTypeError(f"{both}: a symbol cannot be combined with a {type(other).__name__}.")
        return call(with_number, self, scalar=other)

    return method, lambda self, other: method(self, other, reflected or scalar, True)


class Symbol(SymbolBase):
    """The outputs of a graph of named variables and ops, with the conventions of `nd` arrays.

    >>> import ndengine as mx
    >>> net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
    >>> net.list_arguments()
    ['data', 'fc_weight', 'fc_bias']
    >>> net.infer_shape(data=(8, 5))
    ([(8, 5), (3, 5), (3,)], [(8, 3)], [])
    """

    array_class: ClassVar[Any] = nd.NDArray
    builder: ClassVar[Builder]
    __array_ufunc__ = None
    __hash__ = object.__hash__

    __add__, __radd__ = classic_methods("_Plus", "_PlusScalar")
    __sub__, __rsub__ = classic_methods("_Minus", "_MinusScalar", "_RMinusScalar")
    __mul__, __rmul__ = classic_methods("_Mul", "_MulScalar")
    __truediv__, __rtruediv__ = classic_methods("_Div", "_DivScalar", "_RDivScalar")
    __mod__, __rmod__ = classic_methods("_Mod", "_ModScalar", "_RModScalar")
    __pow__, __rpow__ = classic_methods("_Power", "_PowerScalar", "_RPowerScalar")
    __eq__ = classic_methods("_equal", "_equal_scalar")[0]
    __ne__ = classic_methods("_not_equal", "_not_equal_scalar")[0]
    __lt__ = classic_methods("_lesser", "_lesser_scalar")[0]
    __le__ = classic_methods("_lesser_equal", "_lesser_equal_scalar")[0]
    __gt__ = classic_methods("_greater", "_greater_scalar")[0]
    __ge__ = classic_methods("_greater_equal", "_greater_equal_scalar")[0]

    def __neg__(self) -> Symbol:
        return self * -1.0

    def __abs__(self) -> Symbol:
        return self.abs()

    def __bool__(self) -> bool:
        raise TraceError("a symbol has no truth value. Use `where`, or compare with `is`.")

    def _refuse_array_attribute(self, name: str) -> None:
        if name in _OF_ARRAYS:
            raise AttributeError(
                f"a symbol has no `{name}`. Use `infer_shape` or `eval`, or trace the code on"
                " arrays with `deferred_compute`."
            )

    def __getattr__(self, name: str) -> Any:
        """Each operator that is a method of `nd` arrays is one of symbols too."""
        self._refuse_array_attribute(name)
        found = "cast" if name == "astype" else name
        if name != "astype" and name not in METHODS:
            raise AttributeError(f"a Symbol has no attribute {name!r}.")
        return functools.partial(operator_function(found, found, Symbol), self)

    def split_v2(self, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
        """Cut an axis into so many equal parts, or at some positions."""
        return symbolic(nd.split_v2, Symbol)(self, indices_or_sections, axis, squeeze_axis)

    def as_np_ndarray(self) -> NumpySymbol:
        """The same graph, with NumPy's operators and methods."""
        return NumpySymbol(self.entries)

    def as_nd_ndarray(self) -> Symbol:
        """The same graph, with the classic operators and methods."""
        return Symbol(self.entries)

    def optimize_for(
        self,
        backend: str,
        args: dict[str, Any] | None = None,
        aux: dict[str, Any] | None = None,
        ctx: Device | None = None,
        shape_dict: Mapping[str, Any] | None = None,
        type_dict: Mapping[str, Any] | None = None,
        stype_dict: Mapping[str, Any] | None = None,
        skip_infer: bool = False,
        **options: Any,
    ) -> Self:
        """What an extension's partitioner or graph pass makes of this graph.

        It is told the shapes and dtypes that follow from the arrays and the three dicts. Arrays
        that it makes are added to `args` and `aux`, and those that it stops using are removed.
        """
        if not all(isinstance(x, dict | None) for x in (args, aux)):
            raise DTypeError("optimize_for: `args` and `aux` must be dicts of arrays, by name.")
        texts = {key: str(value) for key, value in options.items()}
        given: list[Any] = [{} if x is None else x for x in (args, aux)]
        request = Request(self, given[0], given[1], texts, ctx or current_device())
        known = self.given_shapes(shape_dict or {}), type_dict or {}, stype_dict or {}
        infers = not skip_infer and any((*given, *known))
        result = optimize(backend, request, known if infers else None)
        for key, arrays, made in zip(("args", "aux"), (args, aux), given, strict=True):
            if arrays is None and made:
                raise ArgumentError(
                    f"optimize_for: {backend!r} made the arrays {list(made)}. Pass a dict as"
                    f" `{key}`, to receive them."
                )
        return result

    # Running

    def bind(
        self,
        ctx: Device,
        args: Any,
        args_grad: Any = None,
        grad_req: Any = "write",
        aux_states: Any = None,
        group2ctx: Mapping[str, Device] | None = None,
        shared_exec: Executor | None = None,
        static_alloc: bool = False,
    ) -> Executor:
        """An executor on the given arrays. Each collection is a list, or a dict by name.

        `group2ctx` gives the device of each `ctx_group`. All executors share one memory pool and
        plan their memory, so `shared_exec` and `static_alloc` have nothing to add.
        """
        return Executor(self, ctx, args, args_grad, grad_req, aux_states, group2ctx)

    simple_bind = _simple_bind = allocate_and_bind
    _bind = bind

    def eval(self, ctx: Device | None = None, **arrays: Any) -> list[Any]:
        """The outputs, for an array for each variable."""
        states = {name: arrays.pop(name) for name in self.list_auxiliary_states() if name in arrays}
        device = ctx or next((x.device for x in arrays.values() if hasattr(x, "stype")), None)
        return self.bind(device or current_device(), arrays, aux_states=states).forward()


def _numpy(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda self, other: invoke(registry[name], (self, other)),
        lambda self, other: invoke(registry[name], (other, self)),
    )


class NumpySymbol(Symbol):
    """A symbol with the operators and methods of `np.ndarray`. It is what `sym.np` returns."""

    array_class = ndarray
    numpy_shapes = True
    __hash__ = object.__hash__

    __add__, __radd__ = _numpy("add")
    __sub__, __rsub__ = _numpy("subtract")
    __mul__, __rmul__ = _numpy("multiply")
    __truediv__, __rtruediv__ = _numpy("divide")
    __floordiv__, __rfloordiv__ = _numpy("floor_divide")
    __mod__, __rmod__ = _numpy("remainder")
    __and__, __rand__ = _numpy("bitwise_and")
    __or__, __ror__ = _numpy("bitwise_or")
    __xor__, __rxor__ = _numpy("bitwise_xor")
    __matmul__, __rmatmul__ = _numpy("matmul")
    __rpow__ = _numpy("power")[1]
    __eq__, __ne__ = _numpy("equal")[0], _numpy("not_equal")[0]
    __lt__, __le__ = _numpy("less")[0], _numpy("less_equal")[0]
    __gt__, __ge__ = _numpy("greater")[0], _numpy("greater_equal")[0]

    def __pow__(self, exponent: Any) -> NumpySymbol:
        return invoke(*power_call(self, exponent))

    def __neg__(self) -> NumpySymbol:
        return invoke(registry["negative"], (self,))

    def __abs__(self) -> NumpySymbol:
        return invoke(registry["absolute"], (self,))

    def __invert__(self) -> NumpySymbol:
        return invoke(registry["invert"], (self,))

    def __getitem__(self, key: Any) -> Any:
        """Index the array that this stands for; or, in a group or by name, choose outputs."""
        if len(self.entries) > 1 or isinstance(key, str):
            return super().__getitem__(key)
        parts = key if type(key) is tuple else (key,)
        return indexing.get_item(self, tuple(map(_index_part, parts)))

    def __getattr__(self, name: str) -> Any:
        self._refuse_array_attribute(name)
        member = None if name.startswith("_") else getattr(NumpyMethods, name, None)
        if isinstance(member, property) and member.fget is not None:
            return symbolic(member.fget, NumpySymbol)(self)
        if not callable(member):
            raise AttributeError(f"a NumpySymbol has no attribute {name!r}.")
        return functools.partial(symbolic(member, NumpySymbol), self)

    def astype(self, dtype: Any, copy: bool = True) -> NumpySymbol:
        """The values in another dtype."""
        return invoke(registry["cast"], (self,), (dtypes.as_dtype(dtype), False))

    def copy(self) -> NumpySymbol:
        """The same values."""
        return invoke(registry["copy"], (self,))

    def detach(self) -> NumpySymbol:
        """The same values, with no gradient flowing back through them."""
        return invoke(registry["stop_gradient"], (self,))


def _index_part(part: Any) -> Any:
    if not isinstance(part, list | np.ndarray):
        return part
    values = np.asarray(part)
    if values.dtype.kind not in "iu":
        raise ArgumentError(f"index: a symbol takes integer indices, not {values.dtype}.")
    return NumpySymbol([constant_entry(current_names().get(None, "constant"), values)])


Symbol.builder, NumpySymbol.builder = Builder(Symbol), Builder(NumpySymbol)


def group(symbols: Sequence[Symbol], caller: str = "Group") -> Symbol:
    """One symbol with the outputs of several."""
    symbols = list(symbols)
    if not symbols or not all(isinstance(x, Symbol) for x in symbols):
        raise DTypeError(f"{caller}: expected a list of symbols, got {symbols!r:.200}.")
    return type(symbols[0])([entry for x in symbols for entry in x.entries])
