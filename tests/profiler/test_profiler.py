"""`mx.profiler`. Where a test needs durations, they come from a clock that the test moves."""

import gc
import json
import os
import sys
import threading
import weakref

import pytest
from helpers import deferring_everything, leaf, on_workers, run_program

import ndengine as mx
from ndengine import autograd, engine, gluon, np, profiler
from ndengine._utils import hooks
from ndengine.codegen.llvm import jit
from ndengine.codegen.target import host
from ndengine.compiler.program import Program
from ndengine.errors import ArgumentError, UnsupportedError
from ndengine.ir.graph import Graph
from ndengine.ir.op import placeholder
from ndengine.ops import elementwise
from ndengine.profiler import annotations, log, probes

needs_generated_code = pytest.mark.skipif(not host().usable, reason="no code for this processor")


@pytest.fixture(autouse=True)
def fresh_profiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with profiler.profile():
        pass
    yield
    profiler.set_state("stop")
    profiler.set_config()


@pytest.fixture
def advance(monkeypatch):
    """A function that moves the profiler's clock on by some milliseconds."""
    steps = []
    for module in (probes, annotations):
        monkeypatch.setattr(module, "now", lambda: sum(steps) * 10**6)
    return steps.append


def table(part="Time", **options):
    return json.loads(profiler.dumps(format="json", **options))[part]


def counts(category="operator"):
    return {name: row["Count"] for name, row in table().get(category, {}).items()}


def trace(path="profile.json", **wanted):
    with open(path) as file:
        return [x for x in json.load(file)["traceEvents"] if wanted.items() <= x.items()]


def training_step():
    mx.random.seed(0)
    net, x = gluon.nn.Dense(3, activation="relu"), np.arange(8).reshape(2, 4)
    net.initialize()
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd")

    def step():
        with autograd.record():
            loss = np.exp(net(x)).sum()
        loss.backward()
        trainer.step(2)
        return loss.item()

    return step


def test_rows_are_named_as_the_user_knows_them():
    step = training_step()
    step()
    with profiler.profile():
        for _ in range(20):  # some of these take shortcuts
            step()
    ops = ["Dense", "exp", "sum"]
    assert counts() == dict.fromkeys(
        [*ops, *(f"the gradient of {x}" for x in ops), "sgd_update"], 20
    )


def test_it_changes_no_result_and_plans_nothing_again():
    plain, watched = training_step(), training_step()
    mx.random.seed(0)
    expected = [plain() for _ in range(4)]
    mx.random.seed(0)
    losses, before = [watched()], dict(jit.counts)
    with profiler.profile():
        losses += [watched(), watched()]
    assert [*losses, watched()] == expected
    assert "planning" not in table() and dict(jit.counts) == before


def test_nothing_of_it_runs_when_it_is_off():
    def files_run():
        seen = []
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_filename))
        try:
            step()
        finally:
            sys.setprofile(None)
        return seen

    step = training_step()
    for _ in range(20):
        step()
    before = files_run()
    with profiler.profile():
        assert probes.__file__ in files_run()
    assert files_run() == before and hooks.__file__ not in before


def test_ops_with_no_plan_and_ops_that_fail_are_counted():
    x = np.array([1, 0])
    with profiler.profile():
        np.nonzero(x)
        with pytest.raises(IndexError):
            np.take(x, np.array([9]), mode="raise").asnumpy()
    assert counts()["nonzero"] == counts()["take"] == 1


@needs_generated_code
def test_the_trace_shows_what_was_fused():
    step, x = training_step(), leaf(range(2000))
    with deferring_everything(), profiler.profile("profile.json"):
        step()
        np.tanh(x * 3).sum().wait_to_read()
    ((kernel,),) = [x["args"]["kernels"] for x in trace(cat="operator", name="multiply, tanh, sum")]
    assert {"multiply", "tanh", "fold_sum"} <= set(kernel.split(" + "))
    (block,) = trace(cat="operator", name="Dense")
    assert any(kernel.endswith("add + relu") for kernel in block["args"]["kernels"])
    assert {"Dense", "the gradient of Dense", "tracing a block"} <= set(counts("planning"))


@needs_generated_code
def test_a_program_that_moves_to_generated_code_stays_watched():
    x = np.ones(300_000)
    with mx.settings.override(kernels="auto"):
        np.negative(x)
        with profiler.profile("profile.json"):
            for _ in range(20):
                np.negative(x)
        np.negative(x)
    kernels = [x["args"]["kernels"] for x in trace(cat="operator")]
    assert len(kernels) == 20 and counts() == {"negative": 20}
    assert kernels[0] == {"negative (reference)": 1} and kernels[-1] == {"negative": 1}


def test_queued_ops_run_in_their_lane_with_their_scope():
    x = np.ones(3, device=mx.cpu(1))
    with on_workers(engine="threaded"), profiler.profile("profile.json"):
        with profiler.scope("outer"), profiler.scope("inner:"):
            np.exp(x)
            with profiler.scope("alone", append_mode=False):
                np.sin(x)
        np.cos(x)
        engine.push_async(lambda done: threading.Thread(target=done).start(), name="mine")
    ops = {x["name"]: x for x in trace(cat="operator")}
    scopes = [ops[name]["args"].get("scope") for name in ("exp", "sin", "cos")]
    assert scopes == ["outer:inner", "alone", None]
    (lane,) = trace(name="thread_name", tid=ops["exp"]["tid"])
    assert lane["args"] == {"name": "ndengine-cpu(1)"}
    assert counts("engine task") == {"exp": 1, "sin": 1, "cos": 1, "mine": 1}
    assert [x["ph"] for x in trace(name="mine")] == ["b", "e"]


def test_memory_is_followed():
    mx.cpu().empty_cache()  # or a larger block might serve
    with profiler.profile("profile.json"):
        np.ones(1)
        kept = np.ones(1 << 18)
    first, *_, last = (x["args"]["in use"] for x in trace(ph="C"))
    assert last - first == kept.nbytes
    assert table("Memory")["Device Storage"]["Memory: in use"]["Max"] == last / 1000


def test_rows_leave_out_nested_work_but_spans_do_not(advance):
    with profiler.profile("profile.json"), profiler.scope("all"):
        with hooks.timed("planning", "outer"):
            advance(1)
            with hooks.timed("compiling", "inner"):
                advance(10)
            advance(2)
    totals = {name: row["Total"] for rows in table().values() for name, row in rows.items()}
    assert totals == {"outer": 3, "inner": 10, "all": 13}
    assert [(x["ts"], x["dur"]) for x in trace(ph="X")] == [(1e3, 1e4), (0, 13e3), (0, 13e3)]


@pytest.mark.parametrize(
    "sort_by, order",
    [("total", "bca"), ("count", "bac"), ("min", "cba"), ("max", "cab"), ("avg", "cab")],
)
def test_sorting(advance, sort_by, order):
    with profiler.profile():
        for name, durations in {"a": [1, 7], "b": [3, 3, 3, 3], "c": [9]}.items():
            for duration in durations:
                with profiler.Event(name):
                    advance(duration)
    assert "".join(table(sort_by=sort_by)["event"]) == order
    lines = profiler.dumps(sort_by=sort_by, ascending=True, reset=True).splitlines()[-3:]
    assert "".join(line.split()[0] for line in lines) == order[::-1]
    assert "a 2 8.0000 1.0000 7.0000 4.0000".split() in map(str.split, lines)
    assert table() == {}


def test_tasks_frames_counters_and_markers(advance):
    domain = profiler.Domain("mine")
    counter = domain.new_counter("items", 3)
    task, frame = domain.new_task("load"), domain.new_frame("step")
    with profiler.profile("profile.json"):
        task.start()
        advance(1)
        frame.start()
        task.stop()
        counter += 4
        counter -= 1
        advance(2)
        frame.stop()
        domain.new_marker("here").mark("global")
    assert [(x["ph"], x["ts"]) for x in trace(name="step")] == [("b", 1000), ("e", 3000)]
    assert table()["mine"]["load"]["Total"] == 1 and counts("mine,frame") == {"step": 1}
    assert [x["args"] for x in trace(ph="C")] == [{"items": 7}, {"items": 6}]
    assert table("Counters") == {"mine": {"items": {"Count": 2, "Min": 6, "Max": 7, "Avg": 6.5}}}
    assert [x["s"] for x in trace(name="here")] == ["g"]
    with pytest.raises(mx.MXNetError, match="has not been started"):
        task.stop()


def test_names_are_only_data():
    name = '"}], \\ {x}\n\x1b[2J\ud800'
    with profiler.profile("profile.json"), profiler.scope(name), profiler.Task(name, name):
        np.ones(1)
    assert len(trace(name=name)) == 3 and name in table()[name]
    assert profiler.dumps().replace("\n", "").isprintable()


def test_states_and_dumps_as_in_mxnet():
    x = np.ones(2)
    profiler.set_config(filename="a.json", profile_all=True, aggregate_stats=True)
    profiler.set_state("run")
    np.exp(x)
    profiler.pause()
    np.sin(x)
    profiler.resume()
    profiler.dump(finished=False)
    np.cos(x)
    assert [x["name"] for x in trace("a.json", cat="operator")] == ["exp"]
    profiler.set_state("stop")
    assert [x["name"] for x in trace("a.json", cat="operator")] == ["exp", "cos"]
    profiler.resume()
    np.sin(x)
    profiler.dump()
    profiler.dump()
    assert len(trace("a.json", cat="operator")) == 2

    profiler.set_state("run")
    np.tan(x)
    profiler.dump()
    np.sin(x)
    assert [x["name"] for x in trace("a.json", cat="operator")] == ["tan"]
    assert counts() == {"exp": 1, "cos": 1, "tan": 1}


@pytest.mark.parametrize(
    "options, timed, sampled",
    [
        ({"profile_memory": False}, True, False),
        ({"profile_imperative": False, "profile_symbolic": False}, False, True),
        ({"profile_memory": False, "profile_all": True}, True, True),
    ],
)
def test_options_choose_what_is_gathered(options, timed, sampled):
    profiler.set_config(continuous_dump=False, **options)
    profiler.set_state("run")
    np.ones(2)
    profiler.set_state("stop")
    assert (bool(table()), bool(table("Memory"))) == (timed, sampled) and not os.listdir()


def test_the_old_spellings():
    with pytest.deprecated_call():
        profiler.profiler_set_config(mode="all", filename="old.json")
        profiler.profiler_set_state("run")
        np.ones(2)
        profiler.dump_profile()
    assert trace("old.json", cat="operator", name="full")


def test_a_long_run_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(log, "MAX_EVENTS", 10)
    monkeypatch.setattr(log, "MAX_ROWS", 20)
    with profiler.profile("profile.json"):
        for k in range(50):
            with profiler.scope(f"step {k}"):
                pass
    assert [x["name"] for x in trace(ph="X")] == [f"step {k}" for k in range(40, 50)]
    with open("profile.json") as file:
        assert json.load(file)["otherData"] == {"dropped_events": 40}
    assert len(counts("scope")) == 20 and counts("too many names") == {"all others": 30}


def test_a_watched_program_is_freed_without_the_cycle_collector():
    x = placeholder(np.ones(2)._spec)
    gc.disable()
    try:
        with mx.settings.override(kernels="reference", check="nan"), profiler.profile():
            program = weakref.ref(Program(Graph([x], [elementwise.add(x, x)]), name="mine"))
            assert program() is None
    finally:
        gc.enable()


def test_it_and_the_checks_may_end_in_either_order():
    with mx.settings.override(check="nan"):
        profiler.set_state("run")
    np.nonzero(np.log(np.array([-1])))
    with mx.settings.override(check="nan"):
        profiler.set_state("stop")
        np.nonzero(np.ones(1))
        with pytest.raises(mx.debugging.NaNError):
            np.log(np.array([-1]))
    assert counts()["log"] == counts()["nonzero"] == 1


def test_an_error_in_the_block_stops_it():
    with pytest.raises(mx.MXNetError, match="running already"), profiler.profile("profile.json"):
        np.ones(2)
        with profiler.profile():
            pass
    np.ones(2)
    assert len(trace(cat="operator")) == counts()["full"] == 1


@pytest.mark.parametrize(
    "call, kind",
    [
        (lambda: profiler.set_config(profile_everything=True), ArgumentError),
        (lambda: profiler.set_config(filename=None), ArgumentError),
        (lambda: profiler.set_config(profile_process="server"), UnsupportedError),
        (lambda: profiler.set_state("go"), ArgumentError),
        (lambda: profiler.dumps(sort_by="name"), ArgumentError),
        (lambda: profiler.dumps(format="csv"), ArgumentError),
        (lambda: profiler.Counter("mine", "items", float("nan")), ArgumentError),
        (lambda: profiler.Marker("mine", "here").mark("planet"), ArgumentError),
        (lambda: (profiler.set_config(filename="no/folder"), profiler.dump()), FileNotFoundError),
    ],
)
def test_bad_arguments(call, kind):
    with pytest.raises(kind):
        call()


@needs_generated_code
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_whole_process_with_a_cold_cache(tmp_path):
    source = f"""
        import os, sys

        os.chdir({str(tmp_path)!r})
        mx.profiler.set_state("run")
        mx.np.exp(mx.np.ones(2000)).wait_to_read()
        if not os.fork():
            sys.exit()
        os.wait()
        assert not os.path.exists("profile.json")
    """
    home = os.path.dirname(os.path.dirname(mx.__file__))
    run_program(source, cwd=home, env=os.environ | {"NDENGINE_CACHE_DIR": str(tmp_path)})
    planning = trace(cat="planning", name="exp")[-1]
    llvm = trace(cat="compiling", name="LLVM")[0]
    assert planning["ts"] <= llvm["ts"] <= planning["ts"] + planning["dur"]
