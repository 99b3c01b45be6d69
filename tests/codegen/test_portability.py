"""What can be checked of other systems from this one: their processors, and what they lack."""

import os
import sys

from helpers import run_program


def test_every_kind_of_kernel_compiles_for_aarch64():
    source = """
        import cross_compile
        from ndengine.codegen.target import Target, llvm

        arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
        objects, missed = cross_compile.compile_for(arm)
        assert not missed, f"cross_compile.plan_everything does not reach {sorted(missed)}"
        for description, code in objects.items():
            assert code[:4] == b"\\x7fELF" and code[18] == 183
            # A process need not have the helpers of a C compiler's runtime, such as __truncsfbf2.
            file = llvm().ObjectFileRef.from_data(code)
            (names,) = [part.data() for part in file.sections() if part.name() == b".strtab"]
            assert b"\\0__" not in names, (description, names)
    """
    run_program(source, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


def test_it_trains_and_saves_without_what_only_unix_has(tmp_path):
    source = """
        import importlib, multiprocessing, os, pkgutil, sys, warnings
        import llvmlite.binding, scipy.special, threadpoolctl  # these have guards of their own
        from concurrent.futures import process, thread

        for name in [name for name in sys.modules if name.startswith("ndengine")]:
            del sys.modules[name]
        for name in (
            "RTLD_LAZY", "RTLD_LOCAL", "chown", "fchmod", "fork", "geteuid", "getuid", "mkfifo",
            "register_at_fork", "sched_getaffinity", "sysconf", "uname",
        ):
            vars(os).pop(name, None)
        sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
        sys.platform = "other"
        multiprocessing.context._concrete_contexts.pop("fork", None)
        multiprocessing.get_all_start_methods = lambda: ["spawn"]
        not_of_linux = r"ndengine\\.(?!codegen.target)"  # that one reads /sys
        warnings.filterwarnings("error", category=EncodingWarning, module=not_of_linux)

        import ndengine as mx

        for module in pkgutil.walk_packages(mx.__path__, "ndengine."):
            if module.name != "ndengine.compat.aliasing.mxnet":
                try:
                    importlib.import_module(module.name)
                except ModuleNotFoundError as error:
                    assert error.name in ("cupy", "cupyx", "mpi4py"), error
        net = mx.gluon.nn.Dense(64)
        net.initialize()
        net.hybridize()
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
        rows = list(np.ones((128, 64), "float32"))
        for x in mx.gluon.data.DataLoader(rows, 64, num_workers=2):
            with mx.autograd.record():
                loss = net(x) ** 2
            loss.backward()
            trainer.step(64)
        graph, weights = net.export(os.path.join(os.environ["OUT"], "net"))
        mx.sym.load(graph).save(graph)
        assert mx.np.allclose(mx.gluon.SymbolBlock.imports(graph, "data", weights)(x), net(x))
    """
    run_program(source, env=os.environ | {"PYTHONWARNDEFAULTENCODING": "1", "OUT": str(tmp_path)})
