"""`SymbolBase`: what can be asked of a symbol's graph. `symbol.Symbol` adds the arithmetic."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from ndengine.attribute import checked_notes
from ndengine.errors import ArgumentError, DTypeError, IndexingError
from ndengine.formats.atomic import replacing
from ndengine.graph.infer.propagation import Propagation
from ndengine.graph.infer.shapes import Partial, Shapes, partial_shape
from ndengine.graph.infer.types import StorageTypes, Types, whole_specs
from ndengine.graph.json import codec
from ndengine.graph.json.attribute_text import shown_attrs
from ndengine.graph.json.codec import BARE_NOTES, note_key
from ndengine.graph.json.spelling import in_mxnet_ops
from ndengine.graph.passes.printing import graph_text
from ndengine.graph.vertex import (
    Entry,
    Vertex,
    all_entries,
    mutated_variables,
    rewritten,
    variables,
    walk,
)
from ndengine.imperative import runtime
from ndengine.ndarray import NDArray
from ndengine.ops.classic import TABLE

#: What is known of the arguments, of the outputs and of the auxiliary states.
Findings = tuple[Any, Any, Any]


def _unpickled(cls: type[SymbolBase], text: str) -> SymbolBase:
    return cls(codec.loads(text, exact=True))


class SymbolBase:
    """Some outputs of a graph."""

    #: The class of the arrays that running it gives.
    array_class: ClassVar[type[NDArray]]
    #: Whether 0 is a size and () a shape, whatever `npx.set_np` says.
    numpy_shapes: ClassVar[bool] = False

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = tuple(entries)

    def only_entry(self, caller: str) -> Entry:
        """The one output of a symbol that is used as an operand."""
        if len(self.entries) != 1:
            raise ArgumentError(
                f"{caller}: an operand must have one output, but {self!r} has {len(self.entries)}."
                " Choose one with [k]."
            )
        return self.entries[0]

    # Names and notes

    def _vertex(self) -> Vertex | None:
        first = self.entries[0].vertex
        return first if all(x.vertex is first for x in self.entries) else None

    @property
    def name(self) -> str | None:
        """The name of the variable or op; None for a group."""
        vertex = self._vertex()
        return None if vertex is None else vertex.name

    def list_attr(self, recursive: bool = False) -> dict[str, str]:
        """The attributes and notes of this variable or op."""
        if recursive:
            raise ArgumentError("list_attr: for the whole graph, use `attr_dict`.")
        vertex = self._vertex()
        return {} if vertex is None else _attributes(vertex)

    def attr(self, key: str) -> str | None:
        """One attribute or note, or None."""
        found = self.list_attr()
        return found.get(key, found.get(f"__{key}__"))

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes and notes of everything in the graph that has some, by name."""
        return {x.name: found for x in walk(self.entries) if (found := _attributes(x))}

    def _set_attr(self, **notes: str) -> None:
        """Add notes to this variable or op, or with `name=`, rename it."""
        vertex = self._vertex()
        if vertex is None:
            raise ArgumentError("_set_attr: a group has no attributes.")
        vertex.name = checked_notes(notes).pop("name", vertex.name)
        notes.pop("name", None)
        vertex.notes |= {note_key(k, vertex.op is not None): v for k, v in notes.items()}

    def __repr__(self) -> str:
        names = ", ".join(x.vertex.name for x in self.entries)
        return f"<{type(self).__name__} {self.name or f'group [{names}]'}>"

    def debug_str(self) -> str:
        """The graph as text."""
        return graph_text(self.entries)

    # Parts

    def list_inputs(self) -> list[str]:
        """The names of all the variables."""
        return list(variables(walk(self.entries)))

    def list_arguments(self) -> list[str]:
        """The names of the variables that are only read."""
        states = mutated_variables(walk(self.entries))
        return [name for name in self.list_inputs() if name not in states]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the variables that ops update, such as running statistics."""
        states = mutated_variables(walk(self.entries))
        return [name for name in self.list_inputs() if name in states]

    def list_outputs(self) -> list[str]:
        """The names of the outputs."""
        return [x.name for x in self.entries]

    def get_internals(self) -> Self:
        """A group of every value in the graph. Pick one with `["fc1_output"]`."""
        return type(self)(list(all_entries(walk(self.entries))))

    def get_inputs(self) -> Self:
        """A group of the variables."""
        return type(self)([Entry(x) for x in variables(walk(self.entries)).values()])

    def get_children(self) -> Self | None:
        """A group of the inputs of the last ops; None for a variable."""
        vertices = dict.fromkeys(x.vertex for x in self.entries)
        children = [x for vertex in vertices for x in vertex.entries]
        return type(self)(children) if children else None

    def has_dynamic_shape_op(self) -> bool:
        """Whether the shape of some value depends on the data."""
        return any(x.op is not None and x.op.dynamic for x in walk(self.entries))

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Self]:
        return (type(self)([x]) for x in self.entries)

    def __getitem__(self, key: Any) -> Self:
        if isinstance(key, str):
            found = [x for x in self.entries if x.name == key]
            if len(found) != 1:
                raise ArgumentError(f"{len(found)} outputs of {self!r:.200} are called {key!r}.")
            return type(self)(found)
        if not isinstance(key, slice) and not hasattr(key, "__index__"):
            raise DTypeError(f"a symbol's outputs are chosen by number or name, not by {key!r}.")
        try:
            chosen = self.entries[key] if isinstance(key, slice) else [self.entries[key]]
        except IndexError:
            chosen = ()
        if not chosen:
            raise IndexingError(f"{self!r:.200} has {len(self)} outputs, so none at {key}.")
        return type(self)(chosen)

    def __call__(self, *args: SymbolBase, name: str | None = None, **kwargs: SymbolBase) -> Self:
        """A copy with symbols in place of variables, in the order of `list_inputs` or by name."""
        names = self.list_inputs()
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() - set(names):
            raise ArgumentError(
                f"compose: the inputs are {names}; got {len(args)} by position and {list(kwargs)}."
            )
        if not all(isinstance(x, SymbolBase) for x in given.values()):
            raise DTypeError("compose: only symbols can take the place of variables.")
        last = self._vertex()

        def change(vertex: Vertex, original: Vertex) -> Any:
            if vertex.op is None and vertex.name in given:
                return [given[vertex.name].only_entry("compose")]
            return replace(vertex, name=name) if name and original is last else None

        return type(self)(rewritten(self.entries, change))

    # Inference

    def _by_name(self, caller: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if args and kwargs:
            raise ArgumentError(f"{caller}: give the arguments by position or by name, not both.")
        names = self.list_arguments() if args else []
        if len(args) > len(names):
            raise ArgumentError(f"{caller}: got {len(args)} values for the arguments {names}.")
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def _zero_is_unknown(self) -> bool:
        return not (self.numpy_shapes or runtime.is_np_shape())

    def given_shapes(self, shapes: Mapping[str, Any]) -> dict[str, Partial | None]:
        """Shapes as a user writes them for this symbol, as partial shapes."""
        classic = self._zero_is_unknown()
        return {k: partial_shape(x, zero_is_unknown=classic) for k, x in shapes.items()}

    def _findings(self, facts: Propagation, show: Any, partial: bool) -> Findings:
        if not partial and facts.unknown():
            warnings.warn(str(facts.shortfall()), stacklevel=4)
            return None, None, None
        inputs = {name: show(facts[Entry(x)]) for name, x in facts.variables.items()}
        return (
            [inputs[name] for name in self.list_arguments()],
            [show(facts[x]) for x in self.entries],
            [inputs[name] for name in self.list_auxiliary_states()],
        )

    def _shapes(self, partial: bool, args: Any, kwargs: Any) -> Findings:
        given = self.given_shapes(self._by_name("infer_shape", args, kwargs))
        nothing, gap = ((), 0) if self._zero_is_unknown() else (None, -1)

        def show(shape: Partial | None) -> Any:
            return nothing if shape is None else tuple(gap if n is None else n for n in shape)

        return self._findings(Shapes(walk(self.entries), given), show, partial)

    def _types(self, partial: bool, args: Any, kwargs: Any) -> Findings:
        facts = Types(walk(self.entries), self._by_name("infer_type", args, kwargs))
        return self._findings(facts, lambda x: None if x is None else x.type, partial)

    def infer_shape(self, *args: Any, **kwargs: Any) -> Findings:
        """The shapes of the arguments, outputs and auxiliary states, from those of some arguments.

        If they do not decide every argument, it warns and returns three Nones.
        """
        return self._shapes(False, args, kwargs)

    def infer_shape_partial(self, *args: Any, **kwargs: Any) -> Findings:
        """As much of `infer_shape` as is known.

        An unknown size is 0 and an unknown shape (); under NumPy's shape rules, -1 and None.
        """
        return self._shapes(True, args, kwargs)

    def infer_type(self, *args: Any, **kwargs: Any) -> Findings:
        """Like `infer_shape`, for dtypes."""
        return self._types(False, args, kwargs)

    def infer_type_partial(self, *args: Any, **kwargs: Any) -> Findings:
        """As much of `infer_type` as is known, with None for the rest."""
        return self._types(True, args, kwargs)

    def infer_storage_type(self, *args: Any, **kwargs: Any) -> Findings:
        """Like `infer_shape`, for storage types. Arguments are dense by default."""
        given = self._by_name("infer_storage_type", args, kwargs)
        return self._findings(StorageTypes(walk(self.entries), given), str, False)

    # Saving

    def tojson(
        self,
        remove_amp_cast: bool = True,
        *,
        shapes: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        any_shape: bool = False,
    ) -> str:
        """The graph in MXNet's format, by default without the casts of mixed precision.

        Given the `shapes` of the inputs, an op that MXNet lacks is written as the simpler ops that
        it comes to, where MXNet has those. The file then suits those shapes and `dtypes` alone.
        With `any_shape`, that is done only where the simpler ops suit other sizes too.
        """
        entries: Sequence[Entry] = self.entries
        if remove_amp_cast:
            casts = TABLE.get("amp_cast"), TABLE.get("amp_multicast")
            entries = rewritten(entries, lambda x, _: x.entries if x.op and x.op in casts else None)
        specs = (
            whole_specs(walk(entries), self.given_shapes(shapes), dtypes or {}) if shapes else {}
        )
        return codec.dumps(in_mxnet_ops(entries, specs, any_shape), numpy_shapes=self.numpy_shapes)

    def save(
        self, fname: str | os.PathLike[str], remove_amp_cast: bool = True, **typed: Any
    ) -> None:
        """Write `tojson` to a file. An older file of that name stays whole if this fails."""
        text = self.tojson(remove_amp_cast, **typed)
        with replacing("save", fname) as draft:
            draft.write_text(text, "utf-8")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), codec.dumps(self.entries, exact=True))


def _attributes(vertex: Vertex) -> dict[str, str]:
    notes = vertex.notes
    bare = {key: notes[f"__{key}__"] for key in BARE_NOTES if f"__{key}__" in notes}
    return shown_attrs(vertex) | notes | bare
