"""MXNet's import paths work under both names."""

import pytest
from helpers import run_program

PROGRAM = """
from ROOT.ndarray import zeros, NDArray
from ROOT.ndarray.sparse import csr_matrix
from ROOT.executor import Executor
from ROOT.error import MXNetError
from ROOT.base import MXNetError as base_error
from ROOT.metric import Accuracy
from ROOT.numpy_extension import relu
from ROOT.visualization import print_summary
from ROOT.context import Context
from ROOT.contrib.amp import init
from ROOT.gluon.nn.basic_layers import Dense
import ROOT.symbol.contrib

assert zeros is mx.nd.zeros and isinstance(zeros(2), NDArray) and csr_matrix is mx.sparse.csr_matrix
assert Executor is mx.executor.Executor and MXNetError is base_error is mx.MXNetError
assert Accuracy is mx.gluon.metric.Accuracy and relu is mx.npx.relu and Dense is mx.gluon.nn.Dense
assert print_summary is mx.viz.print_summary and Context is mx.Context and init is mx.amp.init
"""


@pytest.mark.parametrize("root", ["ndengine", "mxnet"])
def test_each_path_leads_to_the_same_object(root):
    alias = "mx.alias_as_mxnet()" if root == "mxnet" else ""
    run_program(alias + PROGRAM.replace("ROOT", root))
