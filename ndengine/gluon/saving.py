"""The methods with which a block writes its parameters and its graph, and reads them back."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from ndengine import modes
from ndengine import numpy as np
from ndengine.errors import TraceError, blame
from ndengine.formats import arrays, checkpoints
from ndengine.formats.arrays import File
from ndengine.formats.atomic import FileName
from ndengine.gluon import loading
from ndengine.gluon.legacy import LegacyBlock
from ndengine.gluon.parameter import Devices, Parameter
from ndengine.graph.cached_op import unflatten
from ndengine.ndarray import wrap


class SavedBlock(LegacyBlock):
    """The part of `Block` that deals with files."""

    _parameters_by_path: Callable[[], dict[str, Parameter]]

    def save_parameters(self, filename: File, deduplicate: bool = False) -> None:
        """Write the parameters by path, as npz; or as safetensors, if the name ends that way.

        With `deduplicate`, a shared parameter is written under only one of its paths.
        """
        named = self._parameters_by_path()
        if deduplicate:
            named = {path: p for p, path in {p: path for path, p in named.items()}.items()}
        arrays.save("save_parameters", filename, {k: p._first() for k, p in named.items()}, "npz")

    def save_params(self, filename: File) -> None:
        """Write the parameters under the prefixed names of MXNet 1, less this block's prefix."""
        named = loading.by_full_name(self._parameters_by_path(), self._prefix)
        arrays.save("save_params", filename, {k: p._first() for k, p in named.items()}, "list")

    def _namings(self) -> list[loading.Naming]:
        paths = self._parameters_by_path()
        return [paths, loading.by_full_name(paths), loading.by_full_name(paths, self._prefix)]

    def load_parameters(
        self,
        filename: File,
        device: Devices = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
        *,
        ctx: Devices = None,
    ) -> None:
        """`load_dict`, with the arrays in a file of any format."""
        saved = arrays.load_named("load_parameters", filename, np.ndarray)
        options = allow_missing, ignore_extra, cast_dtype, dtype_source
        source = arrays.label("load_parameters", filename)
        loading.assign(source, self._namings(), saved, device or ctx, *options)

    load_params = load_parameters

    def load_dict(
        self,
        param_dict: Mapping[str, Any],
        device: Devices = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
        *,
        ctx: Devices = None,
    ) -> None:
        """Set the parameters from arrays that are named by path, or as in MXNet 1.

        If any are missing, extra, or of the wrong shape or dtype, one error lists them all and
        nothing changes. With `cast_dtype`, the dtype that wins is the "current" or the "saved" one.
        """
        options = allow_missing, ignore_extra, cast_dtype, dtype_source
        loading.assign("load_dict", self._namings(), param_dict, device or ctx, *options)


def traced_symbol(block: Any) -> tuple[Any, dict[str, Any]]:
    """The graph of a hybridized block, for the last inputs that it traced; and their stand-ins."""
    example = getattr(block._cached_op, "example", None)
    if example is None:
        raise TraceError("call `hybridize()`, and then run the block once, to show it its inputs.")
    layout, inputs = example
    names = ["data"] if len(inputs) == 1 else [f"data{k}" for k in range(len(inputs))]
    stand_ins = [wrap(cls, None, spec.dense()) for cls, spec in inputs]

    def forward(*values: Any) -> Any:
        args, kwargs = unflatten(layout, iter(values))
        return block.forward(*args, **kwargs)

    parameters = {name: p for name, p in block.collect_params().items() if p._arrays}
    device = stand_ins[0].device if stand_ins else None
    held = {name: p._arrays.get(device, p._first()) for name, p in parameters.items()}
    tracing = importlib.import_module("ndengine.symbol.tracing")
    with modes.changed(recording=False, training=False), device or modes.changed():
        symbol = tracing.symbol_of(forward, stand_ins, held, names)[0]
    return symbol, dict(zip(names, stand_ins, strict=True))


def export(block: Any, path: FileName | None, epoch: int, remove_amp_cast: bool) -> tuple[Any, Any]:
    """What `HybridBlock.export` does."""
    try:
        symbol, inputs = block._exported()
        text = symbol.tojson(
            remove_amp_cast,
            shapes={name: x.shape for name, x in inputs.items()},
            dtypes={name: x.dtype for name, x in inputs.items()},
        )
    except TraceError as error:
        raise blame("export", error) from None
    parameters = {**block._parameters_by_path(), **block.collect_params()}
    named = checkpoints.tagged(
        *(
            {name: parameters[name]._first() for name in names if name in parameters}
            for names in (symbol.list_arguments(), symbol.list_auxiliary_states())
        )
    )
    if path is None:
        return symbol, named
    checkpoints.save("export", path, epoch, text, named, "npz")
    return checkpoints.symbol_file(path), checkpoints.params_file(path, epoch)
