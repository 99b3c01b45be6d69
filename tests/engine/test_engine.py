"""The dependency engine, on plain callables."""

import contextlib
import gc
import itertools
import sys
import threading
import time
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndengine as mx
from ndengine import engine
from ndengine.engine import ExecType, lanes, new_variable, scheduler

#: How long to wait for what must happen, and to watch for what must not.
LONG, BRIEF = 20, 0.03
ENGINES = ["threaded", "sync"]


@pytest.fixture(params=ENGINES)
def either_engine(request):
    with mx.settings.override(engine=request.param):
        yield request.param


@pytest.fixture(autouse=True)
def threaded_unless_told():
    with mx.settings.override(engine="threaded"):
        yield


@contextlib.contextmanager
def blocked(reads=(), writes=(), **options):
    """Keep a task running until the block ends."""
    running, release = threading.Event(), threading.Event()
    engine.push(lambda: running.set() or release.wait(LONG), reads, writes, **options)
    try:
        assert running.wait(LONG)
        yield
    finally:
        release.set()


def pushed_event(reads=(), writes=(), **options):
    """An event that a new task sets."""
    event = threading.Event()
    engine.push(event.set, reads, writes, **options)
    return event


def fail():
    raise ValueError("bad input")


def nothing():
    pass


# Order

_subsets = st.lists(st.integers(0, 4), max_size=3)
_steps = st.tuples(
    _subsets,
    _subsets,
    st.sampled_from(ExecType),
    st.integers(-1, 1),
    st.sampled_from([None, mx.cpu(0), mx.cpu(1)]),
    st.sampled_from(["run"] * 5 + ["wait", "wait", "fail"]),
)


@pytest.mark.parametrize("kind", ENGINES)
@given(steps=st.lists(_steps, min_size=5, max_size=40), bulk=st.sampled_from([0, 0, 4]))
def test_random_programs_match_a_plain_loop(kind, steps, bulk):
    variables, cells = [new_variable() for _ in range(5)], list(range(5))
    expected, spoiled, versions = list(range(5)), set(), [0] * 5

    def step(values, number, reads, writes, fails):
        seen = tuple(values[k] for k in reads)
        time.sleep(0)  # let any task that was wrongly allowed to overlap get in between
        if fails:
            fail()
        for k in writes:
            values[k] = hash((number, k, seen, *(values[j] for j in reads if j not in writes)))

    def on_a_thread(function, on_complete):
        try:
            function()
        except ValueError as error:
            return on_complete(error)
        return on_complete()

    def check(k):
        with pytest.raises(ValueError, match="bad") if k in spoiled else contextlib.nullcontext():
            engine.wait_for_var(variables[k])
            assert cells[k] == expected[k]

    with mx.settings.override(engine=kind), engine.bulk(bulk):
        for number, (reads, writes, exec_type, priority, device, action) in enumerate(steps):

            def function(arguments=(cells, number, reads, writes, action == "fail")):
                step(*arguments)

            def start(on_complete, function=function):
                threading.Thread(target=on_a_thread, args=(function, on_complete)).start()

            engine.push(
                start if exec_type is ExecType.kAsync else function,
                [variables[k] for k in reads],
                [variables[k] for k in writes],
                exec_type=exec_type,
                priority=priority,
                device=device,
            )
            if action == "fail" or spoiled & set(reads):
                spoiled |= set(writes)
            else:
                step(expected, number, reads, writes, False)
                spoiled -= set(writes)
            versions = [version + (k in writes) for k, version in enumerate(versions)]
            if action == "wait":
                check(number % 5)
    for k in range(5):
        check(k)
    assert [var.version for var in variables] == versions


def test_reads_overlap_and_so_do_unrelated_writes():
    var = new_variable()
    with blocked(reads=[var]):
        assert pushed_event(reads=[var]).wait(LONG)
        assert pushed_event(writes=[new_variable()]).wait(LONG)


@pytest.mark.parametrize(
    "first, second", [("reads", "writes"), ("writes", "reads"), ("writes",) * 2]
)
def test_a_write_has_its_variable_alone(first, second):
    var = new_variable()
    with blocked(**{first: [var]}):
        later = pushed_event(**{second: [var]})
        assert not later.wait(BRIEF)
    assert later.wait(LONG)


def test_waiting_for_a_variable_ignores_its_readers_unless_asked():
    var, log = new_variable(), []
    with blocked(reads=[var]):
        engine.wait_for_var(var)
        waiter = threading.Thread(target=lambda: log.append(engine.wait_for_var(var, readers=True)))
        waiter.start()
        waiter.join(BRIEF)
        assert not log
    waiter.join(LONG)
    assert log


def test_higher_priority_starts_first():
    order, copy = [], {"exec_type": ExecType.kCrossDeviceCopy}  # the one lane that is one task wide
    with blocked(**copy):
        for number, priority in enumerate([0, 5, -1, 5, 2]):
            engine.push(lambda number=number: order.append(number), priority=priority, **copy)
    engine.wait_for_all()
    assert order == [1, 3, 4, 0, 2]


def test_threads_that_push_at_once_lose_no_update(either_engine):
    var, total = new_variable(), [0]

    def increment():
        before = total[0]
        time.sleep(0)
        total[0] = before + 1

    def pusher(device):
        for _ in range(100):
            engine.push(increment, [var], [var], device=device)

    threads = [threading.Thread(target=pusher, args=(mx.cpu(k % 2),)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(LONG)
    engine.wait_for_var(var)
    assert total == [400] == [var.version]


def test_deletion_follows_pending_use():
    var, deleted = new_variable(), threading.Event()
    with blocked(reads=[var]):
        engine.delete_variable(var, deleted.set)
        assert not deleted.wait(BRIEF)
        with pytest.raises(mx.MXNetError, match="deleted"):
            engine.push(nothing, [var])
    assert deleted.wait(LONG)


@pytest.mark.parametrize(
    "arguments",
    [
        {"function": 3},
        {"reads": ["x"]},
        {"exec_type": "kSync"},
        {"device": []},
        {"priority": "high"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_bad_push_changes_nothing(arguments):
    var = new_variable()
    with pytest.raises(TypeError):
        engine.push(**{"function": nothing, "writes": [var]} | arguments)
    assert var.readable and var.version == 0
    engine.wait_for_all()


# Exec types and lanes


def test_where_each_exec_type_runs(either_engine):
    def thread_of(**options):
        names = []
        engine.push(lambda: names.append(threading.current_thread().name), **options)
        assert names or either_engine == "threaded"
        engine.wait_for_all()
        return names[0]

    me = threading.current_thread().name
    found = [
        thread_of(device=mx.cpu(0)),
        thread_of(device=mx.cpu(1)),
        thread_of(device=mx.cpu(1), exec_type=ExecType.kCrossDeviceCopy),
        thread_of(exec_type=ExecType.kLocal),
    ]
    threaded = ["ndengine-cpu(0)", "ndengine-cpu(1)", "ndengine-copy", me]
    assert found == (threaded if either_engine == "threaded" else [me] * 4)


def test_a_local_task_waits_for_its_dependencies():
    var, log = new_variable(), []
    engine.push(lambda: time.sleep(BRIEF) or log.append("earlier"), writes=[var])
    engine.push(lambda: log.append("local"), [var], exec_type=ExecType.kLocal)
    assert log == ["earlier", "local"]


def test_async_tasks_hold_their_variables_but_no_worker():
    count = engine.thread_budget() + 3
    variables, callbacks = [new_variable() for _ in range(count)], []
    started = threading.Semaphore(0)
    for var in variables:
        engine.push_async(lambda done: callbacks.append(done) or started.release(), writes=[var])
    assert all(started.acquire(timeout=LONG) for _ in variables)
    later = pushed_event(reads=variables)
    assert not later.wait(BRIEF)
    for callback in callbacks:
        callback()
    assert later.wait(LONG)
    with pytest.raises(mx.MXNetError, match="too late"):
        callbacks[0]()


@pytest.mark.parametrize(
    "function, kind",
    [
        (lambda done: done(IndexError()), IndexError),
        (lambda done: fail(), ValueError),
        (lambda done: done(7), TypeError),
    ],
)
def test_ways_for_an_async_task_to_fail(either_engine, function, kind):
    var = new_variable()
    engine.push_async(function, writes=[var], name="fetch")
    with pytest.raises(kind, match=r"^fetch: "):
        engine.wait_for_var(var)


def test_a_full_lane_holds_up_no_other():
    with contextlib.ExitStack() as stack:
        for _ in range(max(2, engine.thread_budget())):
            stack.enter_context(blocked(device=mx.cpu(0)))
        same = pushed_event(device=mx.cpu(0))
        assert pushed_event(device=mx.cpu(1)).wait(LONG)
        assert pushed_event(device=mx.cpu(0), exec_type=ExecType.kCrossDeviceCopy).wait(LONG)
        assert not same.wait(BRIEF)
    assert same.wait(LONG)


@pytest.mark.parametrize("budget", [1, 3])
def test_all_devices_share_the_thread_budget(budget, monkeypatch):
    monkeypatch.setattr(lanes, "thread_budget", lambda: budget)
    with blocked(device=("first", budget), threads=budget):
        computing = pushed_event(device=("second", budget), threads=1)
        assert pushed_event(exec_type=ExecType.kCrossDeviceCopy, threads=1).wait(LONG)
        assert pushed_event(device=("third", budget)).wait(LONG)
        assert not computing.wait(BRIEF)
    assert computing.wait(LONG)


def test_a_task_that_blocks_does_not_hold_up_one_that_needs_every_core():
    with blocked():
        assert pushed_event(threads=engine.thread_budget()).wait(LONG)


def test_bulk_gathers_tasks_until_it_is_full_or_ends_or_waits():
    var = new_variable()
    with engine.bulk(3):
        first, _ = pushed_event(writes=[var]), pushed_event(writes=[var])
        assert not first.wait(BRIEF)
        assert pushed_event(writes=[var]).wait(LONG)
        waited = pushed_event(writes=[var])
        engine.wait_for_var(var)
        assert waited.is_set()
        last = pushed_event()
        assert engine.set_bulk_size(3) == 3
    assert last.wait(LONG)
    assert engine.set_bulk_size(0) == 0
    with pytest.raises(ValueError, match="negative"):
        engine.set_bulk_size(-1)


def test_the_queue_is_bounded_by_bytes():
    var, third = new_variable(), scheduler.QUEUE_BYTES // 3
    with blocked(writes=[var], nbytes=third):
        engine.push(nothing, [var], nbytes=third)
        engine.push(nothing, [var])
        pusher = threading.Thread(target=lambda: engine.push(nothing, [var], nbytes=third))
        pusher.start()
        pusher.join(BRIEF)
        assert pusher.is_alive()
    pusher.join(LONG)
    assert pushed_event(nbytes=100 * third).wait(LONG)


# Tasks that use the engine


@pytest.mark.parametrize("exec_type", [ExecType.kSync, ExecType.kLocal, ExecType.kCrossDeviceCopy])
def test_tasks_may_push_and_wait(either_engine, exec_type):
    def descend(depth):
        result, var = [], new_variable()
        options = {"threads": engine.thread_budget(), "nbytes": scheduler.QUEUE_BYTES}
        options["exec_type"] = exec_type if depth % 2 else ExecType.kSync
        engine.push(lambda: result.append(depth and 1 + descend(depth - 1)), (), [var], **options)
        engine.wait_for_var(var)
        return result[0]

    assert descend(7) == 7
    assert not any(lane.running for lane in engine.default._lanes._lanes.values())


def test_waiting_for_all_includes_what_tasks_push(either_engine):
    var, log = new_variable(), []

    def again():
        if len(log) < 5:
            engine.push(again, writes=[var])
        time.sleep(0.001)
        log.append(len(log))

    engine.push(again, writes=[var])
    assert either_engine == "threaded" or len(log) == 6
    engine.wait_for_all()
    assert log == list(range(6))


def test_a_task_need_not_wait_for_its_own_variables():
    source, result, go = new_variable(), new_variable(), threading.Event()

    def task():
        go.wait(LONG)
        engine.wait_for_var(source)
        engine.wait_for_var(result, readers=True)

    engine.push(task, [source], [result])
    engine.push(nothing, writes=[source, result])
    go.set()
    engine.wait_for_all()


@pytest.mark.parametrize("how", ["all", "follower", "rewritten", "local"])
def test_a_wait_that_could_never_end_is_an_error(either_engine, how):
    var, other = new_variable(), new_variable()

    def stuck():
        if how == "local":
            engine.push(nothing, [var], exec_type=ExecType.kLocal)
        elif how == "all":
            engine.wait_for_all()
        else:
            target = var if how == "rewritten" else other
            engine.push(nothing, [var], [target])
            engine.wait_for_var(target)

    engine.push(stuck, writes=[var])
    with pytest.raises(mx.MXNetError, match=r"^stuck: a task cannot wait for itself"):
        engine.wait_for_all()


# Failures


def test_a_failure_follows_data_dependencies_only(either_engine):
    source, bad, derived, sibling = (new_variable() for _ in range(4))
    engine.push(fail, [source], [bad], name="decode")
    skipped = pushed_event([bad], [derived])
    unrelated = pushed_event([source], [sibling, source])
    for var in (derived, bad, derived):
        with pytest.raises(ValueError, match=r"^decode: bad input$") as caught:
            engine.wait_for_var(var)
    assert isinstance(caught.value, mx.MXNetError)
    assert type(caught.value.__cause__) is ValueError
    engine.wait_for_var(sibling)
    assert unrelated.is_set() and not skipped.is_set()
    engine.push(nothing, writes=[bad])
    engine.wait_for_var(bad)
    engine.wait_for_all()  # it has been reported already


def test_waiting_for_all_reports_dropped_failures_once(either_engine):
    order, variables = new_variable(), [new_variable() for _ in range(150)]
    for k, var in enumerate(variables):
        engine.push(fail, writes=[order, var], name=f"op{k}")
    for var in variables[:120]:
        with pytest.raises(ValueError):
            engine.wait_for_var(var)
    with pytest.raises(ValueError, match=r"^op120: ") as caught:
        engine.wait_for_all()
    assert "op121" in caught.value.__notes__[0] and "20 more" in caught.value.__notes__[-1]
    engine.wait_for_all()


def test_exit_inside_a_task_does_not_end_its_worker():
    var = new_variable()
    engine.push(sys.exit, writes=[var])
    with pytest.raises(mx.MXNetError, match="SystemExit"):
        engine.wait_for_var(var)
    assert pushed_event().wait(LONG)


@pytest.mark.parametrize("exec_type", [ExecType.kSync, ExecType.kLocal])
@pytest.mark.parametrize("action", [nothing, fail])
def test_a_finished_task_keeps_nothing_alive(exec_type, action):
    def push(payload):
        engine.push(lambda: payload and action(), writes=[var], exec_type=exec_type)
        return weakref.ref(payload)

    var = new_variable()
    gc.disable()
    try:
        payload = push({1})
        pushed_event(writes=[var]).wait(LONG)
        assert payload() is None
    finally:
        gc.enable()


def test_a_failure_says_where_it_was_raised():
    engine.push(fail)
    with pytest.raises(ValueError) as caught:
        engine.wait_for_all()
    assert 'raise ValueError("bad input")' in caught.value.__cause__.__notes__[0]


# Ctrl-C


@contextlib.contextmanager
def interrupt_at(count):
    """Raise KeyboardInterrupt at one of the places where Python looks for signals."""
    places, landed = itertools.count(), []

    def hook(frame, event, argument):
        # Python looks on entering a function and after a built-in returns, but not within `with`.
        inside = frame.f_globals["__name__"] in watched and frame.f_code.co_name != "conflicts"
        inside &= getattr(argument, "__name__", "") not in ("__enter__", "__exit__")
        if inside and event in ("call", "c_return") and next(places) == count:
            landed.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    watched = {name for name in sys.modules if name.startswith("ndengine.engine")} | {"threading"}
    sys.setprofile(hook)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield landed
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("exec_type", [ExecType.kSync, ExecType.kLocal, ExecType.kAsync])
def test_ctrl_c_at_every_place_leaves_the_engine_sound(either_engine, exec_type):
    with mx.settings.override(engine="threaded"), blocked(), blocked():
        pass  # so that no thread has to start: `threading` cannot be interrupted everywhere
    for count in itertools.count():
        first, second, log = new_variable(), new_variable(), []

        def task(done=nothing, log=log):
            log.append(1)
            done()

        with interrupt_at(count) as landed:
            engine.push(task, [first], [second], exec_type=exec_type)
            engine.push(task, [second], [first], exec_type=exec_type)
            engine.wait_for_var(first)
            engine.wait_for_all()
        with mx.settings.override(engine="threaded"):
            assert pushed_event(writes=[first, second]).wait(LONG), (count, landed)
        engine.wait_for_all()
        cut_short = first.version + second.version - 2 - len(log)
        assert 0 <= cut_short <= (either_engine == "sync" or exec_type is ExecType.kLocal)
        assert not engine.default._bytes
        assert not engine.default.in_task()
        if not landed:
            break
    assert count > 30
