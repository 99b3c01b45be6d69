"""Importing the package stays quick, and its modules depend on one another in one direction."""

import graphlib

import grimp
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


def test_no_module_is_in_an_import_circle():
    graph = grimp.build_graph("ndengine", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_only_codegen_builds_machine_code():
    """The kernel cache's fingerprint covers that folder alone."""
    graph = grimp.build_graph("ndengine", cache_dir=None)
    users = graph.find_modules_that_directly_import("ndengine.codegen.llvm.builder")
    assert len(users) > 5
    assert all(name.startswith("ndengine.codegen.") for name in users)
