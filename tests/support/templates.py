"""Run the same calls on templates and on plans for one shape, which have to give the same bits."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
from helpers import plans_made

import ndengine as mx
from ndengine.compiler import variants
from ndengine.compiler.variants import Templates, Variants
from ndengine.ops.samples import Draw


@contextlib.contextmanager
def only_templates():
    """Plan with symbols from the first call, with no excuse for failing, and keep those plans."""
    find = Variants.find

    def eagerly(self, operands, planner, templates):
        always = templates is not Templates.NEVER
        return find(self, operands, planner, Templates.ALWAYS if always else templates)

    mx.settings.changed()
    with (
        mock.patch.object(Variants, "find", eagerly),
        mock.patch.object(variants, "excused", ()),
        mock.patch("ndengine.compiler.program._OWN_PLAN_AFTER", float("inf")),
    ):
        yield
    mx.settings.changed()


@contextlib.contextmanager
def no_templates():
    mx.settings.changed()
    with mock.patch.object(variants, "allows_templates", lambda: False):
        yield
    mx.settings.changed()


def outcome(function, *args):
    """What a call gives, in a form that is equal only for the same bits or the same error."""
    try:
        results = [x.asnumpy() for x in function(*args)]
    except mx.MXNetError as error:
        return type(error)
    return [(x.dtype, x.shape, np.where(x == x, x, np.zeros_like(x)).tobytes()) for x in results]


def compare(function, calls):
    """Check some calls of a function, and give how many programs each made on templates."""
    with no_templates():
        expected = [outcome(function, *args) for args in calls]
    counts = []
    with only_templates():
        for args, wanted in zip(calls, expected, strict=True):
            with plans_made() as made:
                found = outcome(function, *args)
            assert found == wanted, f"call {len(counts)} differs: {_difference(found, wanted)}"
            counts.append(None if isinstance(wanted, type) else len(made))
    return counts


def _difference(found, wanted):
    if isinstance(found, type) or isinstance(wanted, type):
        return [x if isinstance(x, type) else "a result" for x in (found, wanted)]
    for k, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        if ours != theirs:
            a, b = (np.frombuffer(data, dtype).astype(complex) for dtype, _, data in (ours, theirs))
            return k, ours[:2], theirs[:2], a.shape == b.shape and np.abs(a - b).max()


def resized(case, size_for):
    """A case of the op table, with other sizes in place of those that its inputs draw."""
    inputs = [
        Draw(tuple(size_for(n) if n > 1 else n for n in x.shape), x.low, x.high, x.dtype)
        if isinstance(x, Draw)
        else x
        for x in case.sample.inputs
    ]
    sample = mock.Mock(inputs=inputs, attrs=case.sample.attrs)
    return dataclasses.replace(case, sample=sample)


def with_gradients(case):
    """The outputs of a case, the inputs that it changes, and its gradients if it has some."""
    operands = case.operands(case.values())
    changed = [operands[k - case.op.random] for k in case.op.mutated]
    floats = [x for x in operands if isinstance(x, mx.np.ndarray) and x.dtype.kind == "f"]
    if changed or case.op.dynamic or (case.op.grad is None and not hasattr(case.op, "body")):
        return [*case.call(operands), *changed]
    for x in floats:
        x.attach_grad()
    with mx.autograd.record():
        outputs = case.call(operands)
    heads = [y for y in outputs if y.dtype.kind == "f" and y._ag is not None]
    with contextlib.suppress(mx.errors.AutogradError):
        seeds = [np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in heads]
        mx.autograd.backward(heads, list(map(mx.np.asarray, seeds)))
    return [*outputs, *(x.grad for x in floats)]
