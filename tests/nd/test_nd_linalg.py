"""`nd.linalg`, against formulas in NumPy, with gradients against differences."""

import numpy as onp
import pytest
from helpers import assert_close, check_gradient
from linalg_calls import POSITIVE, SQUARE, TALL, WIDE

import ndengine as mx
from ndengine import nd

inv = onp.linalg.inv
LOWER, UPPER = onp.tril(SQUARE), onp.triu(SQUARE)
FORMULAS = [
    ("gemm", [WIDE, SQUARE, TALL], {"transpose_a": True, "beta": 3}, TALL @ SQUARE + 3 * TALL),
    ("gemm2", [SQUARE, SQUARE.T], {"axis": 0}, onp.einsum("ibk,kbj->ibj", SQUARE, SQUARE.T)),
    ("syrk", [WIDE], {"transpose": True, "alpha": 2}, 2 * TALL @ WIDE),
    ("trmm", [SQUARE, TALL], {"rightside": True, "transpose": True}, TALL @ LOWER.mT),
    ("trsm", [SQUARE, WIDE], {"lower": False, "alpha": 2}, 2 * inv(UPPER) @ WIDE),
    ("trsm", [SQUARE, TALL], {"rightside": True}, TALL @ inv(LOWER)),
    ("potri", [SQUARE], {}, inv(LOWER @ LOWER.mT)),
    ("sumlogdiag", [POSITIVE[0]], {}, [onp.log(POSITIVE[0].diagonal()).sum()]),
    ("det", [SQUARE[0]], {}, [onp.linalg.det(SQUARE[0])]),
    ("makediag", [WIDE[0, 0]], {"offset": -1}, onp.diag(WIDE[0, 0], -1)),
    ("extracttrian", [SQUARE], {}, SQUARE[:, *onp.tril_indices(3)]),
    ("extracttrian", [SQUARE], {"offset": 1}, SQUARE.mT[:, *onp.tril_indices(3, -1)]),
    ("maketrian", [UPPER.mT[:, *onp.tril_indices(3)]], {"lower": False}, UPPER),
]


@pytest.mark.parametrize(("name", "values", "keywords", "expected"), FORMULAS)
def test_formula(name, values, keywords, expected):
    def function(arrays):
        return [getattr(nd.linalg, name)(*arrays, **keywords)]

    assert_close(function([nd.array(x, dtype="float64") for x in values])[0], expected)
    check_gradient(function, values, range(len(values)), order=2)


def test_factors_multiply_back():
    q, low = (x.asnumpy() for x in nd.linalg.gelqf(nd.array(WIDE)))
    assert_close(onp.tril(low) @ q, WIDE)
    rows, values = (x.asnumpy() for x in nd.linalg.syevd(nd.array(POSITIVE)))
    assert_close(rows.mT * values[:, None] @ rows, POSITIVE)
    assert (rows.max(-1) > -rows.min(-1)).all()
    assert_close(nd.linalg.syrk(nd.linalg.potrf(nd.array(POSITIVE))), POSITIVE)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("maketrian", [(4,)]),
        ("extractdiag", [(2, 3)]),
        ("trsm", [(3, 3), (2, 3)]),
        ("syrk", [(3,)]),
    ],
)
def test_bad_shape(name, shapes):
    with pytest.raises(mx.MXNetError, match=name):
        getattr(nd.linalg, name)(*map(nd.ones, shapes))


A, la = POSITIVE[0] + UPPER[0], onp.linalg


@pytest.mark.parametrize(
    ("name", "count", "attributes", "expected"),
    [
        ("einsum", 2, {"num_args": "2", "optimize": "0", "subscripts": "ij,jk->ik"}, A @ A),
        ("tensordot", 2, {"a_axes_summed": "[-1]", "b_axes_summed": "[-1]"}, onp.inner(A, A)),
        ("tensordot_int_axes", 2, {"axes": "2"}, onp.vdot(A, A)),
        ("kron", 2, {}, onp.kron(A, A)),
        ("cross", 2, {"axisb": "0"}, onp.cross(A, A, axisb=0)),
        ("norm", 1, {"axis": "None", "flag": "2", "ord": "2"}, la.norm(A, "nuc")),
        ("norm", 1, {"axis": "None", "flag": "1", "ord": "2"}, la.norm(A)),
        ("norm", 1, {"axis": "[1]", "flag": "-1", "ord": "inf"}, abs(A).max(1)),
        ("cholesky", 1, {"lower": "0"}, la.cholesky(A, upper=True)),
        ("eigvalsh", 1, {"UPLO": "U"}, la.eigvalsh(A, "U")),
        ("solve", 2, {}, onp.eye(3)),
        ("qr", 1, {}, la.qr(A).Q),
        ("svd", 1, {}, la.svd(A).U),
    ],
)
def test_operator_as_a_model_file_spells_it(name, count, attributes, expected):
    result = getattr(nd.op, f"_npi_{name}")(*[nd.array(A, dtype="float64")] * count, **attributes)
    assert_close(result[0] if isinstance(result, list) else result, expected)
