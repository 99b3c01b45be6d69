"""The generated reference has every op, and what it says of them is true."""

import subprocess
import sys

import pytest

from ndengine import reference
from ndengine.ir.op import registry
from ndengine.ops.classic import TABLE


@pytest.fixture(scope="module")
def page():
    return reference.page()


def test_every_op_is_there(page):
    for name in (*TABLE, *(name for name, op in registry.items() if op.samples)):
        name = name.removeprefix("nd.")
        assert f"`{name}(" in page or f"`{name}`" in page, name
    assert " at 0x" not in page


@pytest.mark.parametrize(
    "start, end",
    [
        ("`sin(x)`", "`np.sin`, `nd.sin` | yes | generated | yes"),
        ("`cos(x)`", "`np.cos`, `nd.cos` | yes | generated | "),
        ("`less(x, y)`", "`np.less` |  | generated | yes"),
        ("`cholesky(a", "`np.linalg.cholesky` | yes | NumPy | "),
        ("`layer_norm(", "`npx.layer_norm`, `nd.LayerNorm` | yes | generated | "),
        ("`correlate(", " |  | yes | generated | "),  # np.correlate only shares its name
        ("`np.size(a, axis=None)`", "along an axis."),
        ("`Cast(data, *, dtype)`", "`cast`, `_npi_cast`, `_npx_cast`"),
    ],
)
def test_rows(page, start, end):
    (row,) = (line for line in page.splitlines() if line.startswith(f"| {start}"))
    assert row.endswith(f"{end} |")


def test_the_command_selects_by_name():
    command = [sys.executable, "-m", "ndengine.reference"]
    done = subprocess.run([*command, "CHOLESKY"], capture_output=True, text=True)
    assert "`np.linalg.cholesky(" in done.stdout and "`np.sin(" not in done.stdout
    done = subprocess.run([*command, "no_such_op"], capture_output=True, text=True)
    assert done.returncode == 1 and "no_such_op" in done.stderr
