"""The test cases of every registered op."""

from ndengine.extension.cases import cases_of
from ndengine.ir.op import registry


def all_cases():
    # MXNet's names are translations onto these ops; test_classic.py compares each with MXNet.
    ops = [op for op in registry.values() if op.samples or not op.name.startswith("nd.")]
    return [case for op in ops for case in cases_of(op)]
