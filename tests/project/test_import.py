"""Importing the package stays quick, because its slow dependencies load at first use."""

from helpers import run_program


def test_slow_libraries_load_at_first_use():
    run_program(
        """
        import sys

        assert (mx.np.ones(3) * 2).sum().item() == 6
        slow = {"llvmlite", "ml_dtypes", "ndengine.gluon", "scipy", "threadpoolctl"}
        loaded = slow & set(sys.modules)
        assert not loaded, loaded
        assert (mx.np.ones(2, "bfloat16") * 3).asnumpy().astype("float32").tolist() == [3, 3]
        """
    )
