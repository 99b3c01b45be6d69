"""The reference of ops, as Markdown: `python -m ndengine.reference [WORD ...]`.

It keeps no list of its own. What an op can do is found by tracing it on its samples, and its public
names are found in the front ends' code.
"""

from __future__ import annotations

import argparse
import contextlib
import dis
import functools
import inspect
import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy

from ndengine import npx
from ndengine import numpy as np
from ndengine.compiler import autodiff, backends, fusion, rewrite
from ndengine.errors import AutogradError, MXNetError
from ndengine.extension.cases import Case, cases_of
from ndengine.ir.graph import Graph, ordered
from ndengine.ir.op import (
    REQUIRED,
    Function,
    Node,
    Op,
    fallback,
    literal,
    output,
    placeholder,
    registry,
)
from ndengine.ops.array.creation import positions
from ndengine.ops.classic import TABLE, Classic, mxnet_name
from ndengine.ops.families import Elementwise
from ndengine.ops.random.distributions import Distribution
from ndengine.storage import dtypes
from ndengine.storage.device import cpu
from ndengine.storage.spec import SCALARS, Spec

_NAMESPACES = {
    "np": np, "np.linalg": np.linalg, "np.fft": np.fft, "np.random": np.random,
    "npx": npx, "npx.random": npx.random,
}  # fmt: skip

# What an op can do


def _specs(case: Case) -> list[Spec]:
    key = [numpy.zeros((), "uint64")] if case.op.random else []
    values = (*key, *case.values())
    return [SCALARS.get(type(x)) or Spec(x.shape, x.dtype, cpu()) for x in values]


def _traced(case: Case, specs: Sequence[Spec]) -> Graph:
    inputs = [placeholder(spec) for spec in specs]
    result = case.op.apply(inputs, case.attrs)
    return Graph(inputs, [result] if isinstance(result, Node) else list(result))


def _has_gradient(case: Case) -> bool:
    specs = _specs(case)
    if isinstance(case.op, Distribution):  # whose samples give most parameters as numbers
        specs = [Spec((), dtypes.FLOAT64, cpu()) if spec.weak else spec for spec in specs]
    graph = rewrite.inline(_traced(case, specs))
    floats = [y for y in graph.outputs if dtypes.rank(y.dtype) == 2]
    seeds = [placeholder(y.spec.copied()) for y in floats]
    for g in autodiff.gradients(floats, seeds, graph.inputs):
        if g is not None:
            with contextlib.suppress(AutogradError):  # which is how a missing rule shows
                rewrite.primitives(Graph([*graph.inputs, *seeds], [g]))
                return True
    return False


def _kernels(case: Case) -> set[str]:
    graph = rewrite.primitives(_traced(case, _specs(case)))
    return {
        "generated" if fusion.loops_over(x) or backends.CPU.has_kernel(x) else "NumPy"
        for x in ordered(graph.results)
        if x.op not in (None, literal, output, positions)
        and x.offset is None
        and x.size
        and not x.spec.weak
    }


def _takes_sparse(case: Case, stype: str) -> bool:
    """Whether no dense copy is made when the first matrix is sparse, or when all of them are."""
    specs = _specs(case)
    matrices = [k for k, spec in enumerate(specs) if spec.ndim == 2 and spec.size]
    for chosen in (matrices[:1], matrices) if matrices else ():
        mixed = [
            Spec(s.shape, s.dtype, s.device, stype=stype) if k in chosen else s
            for k, s in enumerate(specs)
        ]
        with contextlib.suppress(MXNetError):
            graph = rewrite.primitives(_traced(case, mixed))
            if any(x.op is not None for x in graph.results) and all(
                x.op is not fallback for x in ordered(graph.results)
            ):
                return True
    return False


def _abilities(op: Op) -> list[str]:
    """The columns Gradient, Kernels and Sparse."""
    if op.dynamic:  # it cannot be traced
        rules = op.grad.values() if isinstance(op.grad, Mapping) else [op.grad]
        return [("yes" if any(rules) else ""), "NumPy", ""]
    cases = [case for case in cases_of(op) if not case.sample.raises and not case.known]
    usual = [case for case in cases if case.dtype == "float32"] or cases
    kernels = sorted(set().union(*map(_kernels, usual)), key=str.lower)
    # Every elementwise op has a sparse kernel, which serves only if zeros stay zero.
    sparse = (op.kernel_ex is not None and not isinstance(op, Elementwise)) or any(
        _takes_sparse(case, stype) for case in cases for stype in ("csr", "row_sparse")
    )
    return [
        ("yes" if any(map(_has_gradient, cases)) else ""),
        ", ".join(kernels),
        ("yes" if sparse else ""),
    ]


# What it is called


@functools.cache
def _mentions(function: Function) -> list[Any]:
    """The values in the closure of a function, and the globals that its code reads."""
    found = [cell.cell_contents for cell in function.__closure__ or ()]
    for step in dis.get_instructions(function):
        if step.opname == "LOAD_GLOBAL":
            found.append(function.__globals__.get(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and found:
            if isinstance(found[-1], ModuleType):
                found.append(vars(found[-1]).get(step.argval))
    return found


def _uses(function: Function, op: Op, depth: int = 3) -> bool:
    """Whether a function mentions `op`, itself or through a few helpers and classic operators."""
    return depth > 0 and any(
        x is op
        or (inspect.isfunction(x) and _uses(x, op, depth - 1))
        or (isinstance(x, Classic) and _uses(x.body, op, depth - 1))
        for x in _mentions(function)
    )


def _public_functions() -> Iterator[tuple[str, Function]]:
    for prefix, module in _NAMESPACES.items():
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                yield f"{prefix}.{name}", function


def _classic_name(name: str) -> str | None:
    """Where `nd` offers an entry of the table, unless it is one of MXNet's internal names."""
    for group in ("contrib", "linalg"):
        if name.startswith(f"_{group}_"):
            return f"nd.{group}.{name.removeprefix(f'_{group}_')}"
    return None if name.startswith("_") else f"nd.{name}"


def _plain(name: str) -> str:
    """A name without what only its spelling adds: `nd.FullyConnected` is `fully_connected`."""
    name = re.sub(r"^(np|npx|nd)\.(linalg\.|fft\.|contrib\.|broadcast_|elemwise_)?", "", name)
    return re.sub(r"[._]", "", name).lower()


def _public_names() -> dict[Op, list[str]]:
    """For each op, the functions that use it and are named after it, with their aliases."""
    aliases = defaultdict(list)
    for name, function in _public_functions():
        aliases[function].append(name)
    for key, entry in TABLE.items():
        aliases[entry.body].extend(filter(None, [_classic_name(key)]))
    by_name = {_plain(name): op for name, op in registry.items() if not isinstance(op, Classic)}
    found: dict[Op, list[str]] = defaultdict(list)
    for function, names in aliases.items():
        spellings = {*map(_plain, names), _plain(function.__name__)}
        for op in (by_name[x] for x in spellings & by_name.keys()):
            if _uses(function, op):
                found[op] += names
    return found


# The page


def _signature(op: Op, name: str) -> str:
    inputs = list(op.inputs)
    if op.variadic:
        inputs[-1] = "*" + inputs[-1]
    else:
        inputs[op.required :] = [f"{x}=None" for x in inputs[op.required :]]
    attrs = [
        key if value is REQUIRED else f"{key}={value!r}"
        for key, value in op.attrs.items()
        if key != "train"
    ]
    star = ["*"] if attrs and not op.variadic else []
    return f"`{name}({', '.join([*inputs[op.random :], *star, *attrs])})`"


def _call(name: str, function: Function) -> str:
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"`{name}{inspect.Signature(bare)}`"


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _prose(doc: str) -> str:
    """A docstring on one line, with what Markdown would take for markup escaped."""
    parts = " ".join(doc.split()).split("`")
    parts[::2] = [part.replace("*", r"\*").replace("<", r"\<") for part in parts[::2]]
    return "`".join(parts)


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    cells = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
    return f"## {title}\n\n" + "".join(f"| {line} |\n" for line in cells) if rows else ""


def page(words: Sequence[str] = ()) -> str:
    """The reference: all of it, or the entries that have one of the words in a name."""

    def wanted(names: Sequence[str]) -> bool:
        return not words or any(word.lower() in name.lower() for word in words for name in names)

    public, spellings = _public_names(), defaultdict(list)
    for name, op in TABLE.items():
        spellings[op].append(name)
    core, classic = [], []
    for entry in sorted(registry.values(), key=lambda op: op.name.lower()):
        if isinstance(entry, Classic):
            main = mxnet_name(entry)
            if wanted(spellings[entry]):
                others = _code(x for x in spellings[entry] if x != main)
                classic.append([_signature(entry, main), _prose(entry.doc), others])
        elif entry.samples and wanted([entry.name, *public[entry]]):
            row = [_signature(entry, entry.name), _prose(entry.doc), _code(public[entry])]
            core.append([*row, *_abilities(entry)])
    functions = [
        [_call(name, function), _prose(inspect.getdoc(function) or "")]
        for name, function in sorted(_public_functions())
        if wanted([name])
    ]
    tables = (
        _table("Ops", ["Op", "Result", "Public names", "Gradient", "Kernels", "Sparse"], core),
        _table("Functions of np and npx", ["Function", "Result"], functions),
        _table("Operators of nd and sym", ["Operator", "Result", "Other names"], classic),
    )
    return "\n".join(filter(None, tables))


def main() -> None:
    """Print the reference."""
    parser = argparse.ArgumentParser("python -m ndengine.reference", description=page.__doc__)
    parser.add_argument("words", metavar="WORD", nargs="*")
    words = parser.parse_args().words
    if not (text := page(words)):
        sys.exit(f"nothing has {' or '.join(map(repr, words))} in its name")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(text)


if __name__ == "__main__":
    main()
