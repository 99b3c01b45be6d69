"""Every registered op works in a symbol: saved and loaded, inferred, run and differentiated."""

import numpy as np
import pytest
from helpers import assert_close
from op_cases import all_cases

import ndengine as mx
from ndengine import deferred_compute as dc
from ndengine.ops.families import Reduction

# One case for each op. Primitives are left to the composites above them, as in a file.
CASES = {
    case.op.name: case
    for case in reversed(all_cases())
    if not (case.sample.raises or case.op.native or isinstance(case.op, Reduction))
    and case.label not in ("0d", "empty", "ragged")
}


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_op(case):
    def named(operands):
        return {f"x{k}": x for k, x in enumerate(operands) if isinstance(x, mx.np.ndarray)}

    with mx.settings.override(kernels="reference"):
        operands = case.operands(case.values())
        dc.set_variable(list(named(operands).values()), list(map(mx.sym.var, named(operands))))
        with dc.context():
            symbol = mx.sym.load_json(dc.get_symbol(case.call(operands)).tojson())
        arrays, expected = named(case.operands(case.values())), case.run()[: len(symbol)]
        mx.random.seed(1)
        for got, wanted in zip(symbol.eval(**arrays), expected, strict=True):
            assert_close(got, wanted)
            assert got.dtype == wanted.dtype
        if case.op.dynamic:
            return
        shapes = {name: x.shape for name, x in arrays.items()}
        symbol = symbol.as_np_ndarray()
        assert symbol.infer_shape(**shapes)[1] == [y.shape for y in expected]
        types = symbol.infer_type(**{name: x.dtype for name, x in arrays.items()})[1]
        assert types == [y.dtype for y in expected]
        floats = [name for name in symbol.list_arguments() if arrays[name].dtype == np.float64]
        if not (floats and case.sample.differentiable) or case.op.mutated or case.op.random:
            return
        grads = {name: mx.np.zeros_like(arrays[name]) for name in floats}
        executor = symbol.bind(mx.cpu(), arrays, grads)
        executor.forward()
        executor.backward()
        slopes = mx.passes.apply(symbol, "Gradient", xs=floats).symbol.eval(**arrays)
        for got, wanted in zip(slopes, grads.values(), strict=True):
            assert_close(got, wanted, 1e-9)
