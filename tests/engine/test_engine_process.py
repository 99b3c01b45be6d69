"""The engine and its process: signals, exit, fork, and the thread budget."""

import os
import sys

import pytest
from helpers import run_program

import ndengine as mx
from ndengine import engine

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@needs_linux
def test_ctrl_c_ends_each_kind_of_wait():
    done = run_program(
        """
        import os, signal, threading
        from ndengine import engine

        var, release, log = engine.new_variable(), threading.Event(), []
        engine.push(release.wait, writes=[var])
        engine.push(lambda: log.append("queued"), writes=[var])
        local = engine.ExecType.kLocal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for wait in (
            lambda: engine.wait_for_var(var),
            engine.wait_for_all,
            lambda: engine.push(lambda: log.append("no room"), nbytes=1 << 40),
            lambda: engine.push(lambda: log.append("local"), [var], exec_type=local),
        ):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        release.set()
        engine.wait_for_all()
        assert log == ["queued", "local"], log
        """
    )
    assert done.stdout.split() == ["interrupted"] * 4


@needs_linux
def test_ctrl_c_exits_without_finishing_the_queue():
    with pytest.raises(AssertionError, match=r"(?s)^status -2\n.*KeyboardInterrupt"):
        run_program(
            """
            import threading
            mx.engine.push(threading.Event().wait)
            x = mx.np.ones((700, 700))
            for _ in range(10):
                x = x @ x
            raise KeyboardInterrupt
            """
        )


# Fork and exit


def test_exit_finishes_pending_work_and_prints_lost_failures():
    done = run_program(
        """
        import time
        from ndengine import engine

        var = engine.new_variable()
        engine.push(lambda: 1 / 0, name="ratio")
        engine.push(lambda: time.sleep(0.1) or engine.push(lambda: print("nested")), writes=[var])
        engine.set_bulk_size(9)
        engine.push(lambda: print("gathered"))
        """
    )
    assert sorted(done.stdout.split()) == ["gathered", "nested"]
    assert "never waited for: ratio: ZeroDivisionError" in done.stderr


@needs_fork
def test_fork():
    run_program(
        """
        import os, signal, threading, time
        from ndengine import engine
        from ndengine.codegen.llvm import jit

        def in_child(check):
            if not (child := os.fork()):
                signal.alarm(20)
                try:
                    check()
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0, check.__name__

        def compile_something():
            time.sleep(0.01)
            with jit._lock:
                log.append(1)

        def sees_finished_work():
            assert len(log) == 5
            engine.push(compile_something, [var], [var])
            engine.wait_for_all()
            assert len(log) == 6
            x = mx.np.ones((400, 400))
            assert (x @ x).sum().item() == 400**3

        def sees_lost_work():
            try:
                engine.wait_for_var(var)
            except mx.MXNetError as error:
                assert "in the parent" in str(error)
                engine.push(lambda: None, writes=[var])
                return engine.wait_for_var(var)
            raise AssertionError

        var, log = engine.new_variable(), []
        product = mx.np.ones((400, 400)) @ mx.np.ones((400, 400))
        for _ in range(5):
            engine.push(compile_something, [var], [var])
        in_child(sees_finished_work)
        sees_finished_work()

        engine.push(lambda: in_child(sees_lost_work), writes=[var])
        engine.wait_for_all()

        engine.scheduler.FORK_PATIENCE, release = 0.05, threading.Event()
        engine.push(release.wait, writes=[var])
        in_child(sees_lost_work)
        release.set()
        engine.wait_for_all()
        """
    )


# Threads


@needs_linux
def test_the_budget_limits_kernels_and_blas_and_an_idle_process_sleeps():
    run_program(
        """
        import glob, os, threading, time, threadpoolctl

        def threads():
            return {path: open(path).read() for path in glob.glob("/proc/self/task/*/status")}

        def blas_threads():
            return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

        threadpoolctl.threadpool_limits(4)
        before, x = len(threads()), mx.np.ones((500, 500))
        assert (x @ x).sum().item() == 500**3
        assert mx.engine.thread_budget() == 3
        assert len(threads()) - before - (threading.active_count() - 1) == 2  # the team
        assert blas_threads() <= {4}
        mx.engine.limit_blas()
        assert blas_threads() <= {3}

        def activity():
            mine = f"/proc/self/task/{os.getpid()}/status"
            wanted = ("State", "voluntary", "nonvoluntary")
            texts = (text for path, text in sorted(threads().items()) if path != mine)
            return [line for text in texts for line in text.splitlines() if line.startswith(wanted)]

        for _ in range(100):
            earlier = activity()
            time.sleep(0.2)
            if earlier == activity() and not any("running" in line for line in earlier):
                break
        else:
            raise AssertionError("a thread keeps running")
        """,
        env=os.environ | {"NDENGINE_THREADS": "3"},
    )


@needs_linux
@pytest.mark.parametrize("before", ["", "threadpool_limits(3)"])
def test_the_user_keeps_control_of_blas(before):
    run_program(
        f"""
        from threadpoolctl import ThreadpoolController, threadpool_limits

        blas = ThreadpoolController().select(user_api="blas")
        {before}

        def after_use():
            mx.engine.push(mx.engine.limit_blas)
            mx.engine.wait_for_all()
            return blas.lib_controllers[0].num_threads

        assert after_use() == 1
        threadpool_limits(3)
        assert after_use() == 3
        with threadpool_limits(2):
            import scipy.linalg  # which has the libraries looked at again
            assert after_use() == 2
        assert after_use() == 3
        """,
        env=os.environ | {"NDENGINE_THREADS": "1", "OPENBLAS_NUM_THREADS": "2"},
    )


@needs_linux
@pytest.mark.parametrize(
    "setting, openmp, affinity, quota, budget",
    [
        (0, "", 8, 2.5, 3),
        (0, "", 2, 2.5, 2),
        (0, "5", 8, 9, 5),
        (0, "4,2", 8, 9, 8),
        (7, "5", 2, 1, 7),
    ],
)
def test_thread_budget(monkeypatch, setting, openmp, affinity, quota, budget):
    monkeypatch.setattr(mx.settings.current, "threads", setting)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity))
    monkeypatch.setattr("ndengine.engine.cgroups.cpu_quota", lambda: quota)
    assert engine.thread_budget.__wrapped__() == budget
