"""Inference of dtypes and storage types. Neither needs shapes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ndengine.compiler.rewrite import storage_of_call
from ndengine.errors import ArgumentError, DTypeError, MXNetError
from ndengine.graph.infer.probing import Form, example
from ndengine.graph.infer.propagation import Propagation
from ndengine.graph.infer.shapes import Shapes, has_open_shape, is_whole
from ndengine.graph.vertex import Entry, Vertex, all_entries
from ndengine.ir.op import DispatchMode
from ndengine.ops.classic import TYPE_CODES, Bound
from ndengine.ops.families import Elementwise
from ndengine.storage import dtypes
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import Spec

#: The storage types by the number that MXNet's files use for them.
STORAGE_CODES = ("default", "row_sparse", "csr")


def _coded(variable: Vertex, key: str, values: Sequence[Any]) -> Any:
    text = variable.notes.get(key, "-1")
    by_text = {"-1": None} | {str(k): x for k, x in enumerate(values)} | {str(x): x for x in values}
    if text not in by_text:
        raise DTypeError(f"variable {variable.name!r}: {key}={text!r:.40} names no type.")
    return by_text[text]


class Types(Propagation):
    """The dtype of each entry. An input that nothing else decides takes that of its neighbours."""

    title = "InferType"

    def __init__(
        self, order: Sequence[Vertex], given: Mapping[str, Any], shapes: Shapes | None = None
    ) -> None:
        self.shapes = shapes
        super().__init__(
            order, {k: None if x is None else dtypes.as_dtype(x) for k, x in given.items()}
        )

    def declared(self, variable: Vertex) -> Any:
        name = _coded(variable, "__dtype__", (*TYPE_CODES, "complex64", "complex128"))
        return name and dtypes.as_dtype(name)

    def assume_floats(self) -> Types:
        """Give the default float to the variables that are still unknown."""
        for name in self.unknown():
            if self[Entry(self.variables[name])] is None:
                self[Entry(self.variables[name])] = dtypes.default_float()
                self.settle()
        return self

    def _results(self, vertex: Vertex, types: Sequence[DType]) -> Sequence[DType]:
        form = Form.of(vertex)
        if isinstance(form.op, Bound):
            return form.op.infer_types(list(types))
        shapes = [None if self.shapes is None else self.shapes[x] for x in vertex.entries]
        if isinstance(form.op, Elementwise):
            specs: list[Spec] | None = [Spec((), dtype) for dtype in types]
        elif all(map(is_whole, shapes)) and not (form.op.dynamic or has_open_shape(vertex)):
            specs = list(map(Spec, shapes, types))  # type: ignore[arg-type]
        else:
            specs = example(form, tuple(types))
        if specs is not None:
            return [spec.dtype for spec in form.infer(specs)]
        if form.op.dynamic:
            return []
        # No made-up shapes suit the op, so assume the usual rule.
        stated = vertex.named_attrs.get("dtype")
        if stated is None and types:
            stated = functools.reduce(dtypes.promote, types)
        return [dtypes.as_dtype(stated)] * vertex.count

    def _guess(self, vertex: Vertex, types: Sequence[DType | None]) -> DType | None:
        """The dtype for the inputs that have none."""
        assert vertex.op is not None
        stated, result = vertex.named_attrs.get("dtype"), self[Entry(vertex)]
        floats = [x for x in types if x is not None and dtypes.is_float(x)]
        if vertex.op.fill is not None and types[0] is not None:  # they are weights
            dtype = dtypes.as_dtype(next(iter(floats), None) if stated is None else stated)
            return dtypes.widened(dtype) if vertex.op.mutated else dtype
        if vertex.kind == "amp_cast":  # it stands in front of a float32 weight
            return dtypes.FLOAT32
        if floats or types[0] is not None:
            return floats[0] if floats else types[0]
        if stated is None and result is not None and result != dtypes.BOOL:
            kept = list(self._results(vertex, [result] * len(types))[:1]) == [result]
            return result if kept and (dtypes.is_float(result) or len(types) > 1) else None
        return None

    def refine(self, vertex: Vertex) -> None:
        inputs = vertex.entries
        types = [self[x] for x in inputs]
        if all(x is not None for x in types):
            for entry, dtype in zip(vertex.outputs, self._results(vertex, types), strict=False):
                self[entry] = dtype
            return
        if isinstance(vertex.op, Bound):
            vertex.op.infer_types(types)
            for entry, dtype in zip(inputs, types, strict=True):
                if dtype is not None:
                    self[entry] = dtype
        if (stated := vertex.named_attrs.get("dtype")) is not None:
            self[Entry(vertex)] = dtypes.as_dtype(stated)
        if (guess := self._guess(vertex, types)) is not None:
            for entry in inputs:
                if self[entry] is None:
                    self[entry] = guess


class StorageTypes(Propagation):
    """The storage type of each entry, and in `modes` the kind of kernel that each op gets."""

    title = "InferStorageType"

    def __init__(self, order: Sequence[Vertex], given: Mapping[str, str | None]) -> None:
        if wrong := [x for x in given.values() if x is not None and x not in STORAGE_CODES]:
            raise ArgumentError(f"{self.title}: {wrong[0]!r} is not one of {STORAGE_CODES}.")
        self.modes: dict[Vertex, DispatchMode] = {}
        self._order = order
        super().__init__(order, given)

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._order, {})

    def declared(self, variable: Vertex) -> Any:
        return _coded(variable, "__storage_type__", STORAGE_CODES) or "default"

    def refine(self, vertex: Vertex) -> None:
        form, given = Form.of(vertex), [self[x] for x in vertex.entries]
        mode, stypes = DispatchMode.kFCompute, ["default"] * vertex.count
        if set(given) - {"default"} or vertex.named_attrs.get("stype", "default") != "default":
            shapes = [s if is_whole(s := self._shapes[x]) else (2, 2) for x in vertex.entries]
            specs = [Spec(s, dtypes.FLOAT32, stype=x) for s, x in zip(shapes, given, strict=True)]
            try:
                mode, stypes = storage_of_call(form.op, form.operands(specs), vertex.attrs)
            except MXNetError:  # shapes that are not known were guessed, and the op wants others
                mode = DispatchMode.kFComputeFallback
        self.modes[vertex] = mode
        for entry, stype in zip(vertex.outputs, stypes, strict=False):
            self[entry] = stype


def whole_specs(
    order: Sequence[Vertex], shapes: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[Entry, Spec]:
    """The spec of each entry that these shapes and dtypes decide. Dtypes default to floats."""
    sizes = Shapes(order, shapes)
    kinds = Types(order, types, sizes).assume_floats()
    known = (x for x in all_entries(order) if is_whole(sizes[x]) and kinds[x] is not None)
    return {x: Spec(sizes[x], kinds[x]) for x in known}
