"""Gluon in random configurations against MXNet 2, if its environment is already installed."""

import json
import subprocess

import numpy as np
import pytest
import random_gluon
from helpers import assert_close
from places import MXNET
from random_gluon import BLOCKS, OPTIMIZERS, SEEDS

import ndengine as mx

pytestmark = pytest.mark.skipif(not (MXNET / "ready").exists(), reason="MXNet 2 is not installed")


@pytest.fixture(scope="module")
def oracle():
    command = [MXNET / "bin/python", random_gluon.__file__]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [*BLOCKS, *OPTIMIZERS])
def test_values_and_gradients(oracle, name, seed):
    for hybridize in (False, True)[: 1 + (name in BLOCKS)]:
        results = random_gluon.result(mx, name, seed, hybridize)
        for k, (ours, theirs) in enumerate(zip(results, oracle[name][seed], strict=True)):
            assert_close(np.array(ours), np.array(theirs), 1e-4, f"array {k}, {hybridize=}")
