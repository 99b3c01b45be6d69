"""The `check` setting, and `python -m ndengine info`."""

import inspect
import os

import numpy as onp
import pytest
import simulated_gpu
from helpers import assert_close, deferring_everything, leaf, on_workers, run_program

import ndengine as mx
from ndengine import autograd, engine, gluon, np
from ndengine.__main__ import main
from ndengine.debugging import NaNError
from ndengine.errors import ArgumentError, AutogradError


@pytest.fixture
def lines():
    with mx.settings.override(check="lines", kernels="reference"):
        yield


@pytest.fixture
def nans():
    with mx.settings.override(check="nan", kernels="reference"):
        yield


def blamed(function, *args, kind=mx.MXNetError):
    """The message of the error, which must quote the one line of this file marked as to blame."""
    with pytest.raises(kind) as caught:
        function(*args)
    message = str(caught.value)
    assert message.count("  File ") == 1, message
    assert f'File "{__file__}"' in message and message.endswith("# to blame"), message
    return message


def bad_take(x):
    return np.take(x, np.array([7]), mode="raise")  # to blame


def bad_log(x):
    return np.log(x - 5)  # to blame


def bad_slope(x):
    y = np.sqrt(x * 0)  # to blame
    return y * 0


class Around(gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.hybridize()

    def forward(self, x):
        return self.function(np.tanh(x)) + 1


def backward_of(function, **options):
    x = leaf([1, 2])
    with autograd.record():
        y = function(x)
    autograd.grad(y, x, **options)


# Lines


@pytest.mark.parametrize("manner", [mx.settings.override, on_workers, deferring_everything])
@pytest.mark.parametrize("function", [bad_take, Around(bad_take)], ids=["eager", "hybridized"])
def test_a_late_failure_names_its_line(manner, function):
    with mx.settings.override(check="lines"), manner():
        result = function(np.ones(3) * 2) * 3
        assert blamed(result.asnumpy, kind=IndexError).startswith("take: ")


def test_no_line_is_kept_after_the_block():
    with mx.settings.override(check="nan"):
        pass
    assert onp.isnan(Around(bad_log)(np.ones(2)).asnumpy()).all()
    with pytest.raises(IndexError) as caught:
        bad_take(np.ones(3)).asnumpy()
    assert "File" not in str(caught.value) and mx.settings.current.check == "off"


def test_pushed_functions_name_their_lines(lines):
    engine.push(lambda: 1 / 0, name="mine")  # to blame
    assert blamed(engine.wait_for_all).startswith("mine: ZeroDivisionError")
    engine.push_async(lambda done: done(OSError("no disk")))  # to blame
    blamed(engine.wait_for_all, kind=OSError)
    engine.push_async(lambda done: done())
    engine.wait_for_all()


class Square(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return x * x

    def backward(self, g):
        return 2 * g * self.saved_tensors[0]


@pytest.mark.parametrize("name", ["sin", "Square"])
def test_a_changed_array_names_the_line_that_saved_it(lines, name):
    x = leaf([1, 2])
    for _ in range(20):  # enough for a shortcut to do the recording
        with autograd.record():
            h = x * 2
            number = inspect.currentframe().f_lineno + 1
            y = np.sin(h) if name == "sin" else Square()(h)  # to blame
    h[:1] += 1
    message = blamed(y.backward, kind=AutogradError)
    assert message.startswith(f"backward: {name} (test_debugging.py:{number}) saved an array")


def test_a_failing_gradient_names_the_line_that_recorded_it(lines):
    def through_complex(x):
        z = x.astype("complex64")
        return np.abs(z)  # to blame

    assert blamed(backward_of, through_complex).startswith("backward: absolute (test_")


def test_a_block_run_op_by_op_gives_what_it_gives_compiled():
    class Net(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = gluon.nn.Dense(4), gluon.nn.BatchNorm()
            self.count = np.ones(1)

        def forward(self, x):
            h = mx.npx.dropout(self.norm(self.dense(x)), 0.5) * self.count
            self.count += 1
            h[0] *= 2
            return h, x

    def outcome(check):
        mx.random.seed(1)
        with mx.settings.override(check=check, kernels="reference"):
            net, x = Net(), leaf(onp.arange(12).reshape(4, 3))
            net.initialize()
            net.hybridize()
            with autograd.record():
                h, same = net(x)
                loss = (h**3).sum() + same.sum()
            loss.backward()
            same[...] = 0
            return [h, x, x.grad, net.count, net.norm.running_mean.data(), net.dense.weight.grad()]

    for got, expected in zip(outcome("nan"), outcome("off"), strict=True):
        assert_close(got.asnumpy(), expected.asnumpy(), 1e-3)


def test_a_checked_block_can_be_exported(lines):
    net = Around(np.exp)
    net(np.ones(2))
    assert net.export(None)[0].list_inputs() == ["data"]


# NaNs


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("function", [bad_log, Around(bad_log)], ids=["eager", "hybridized"])
def test_it_stops_at_the_op_that_makes_a_nan(nans, function, dtype):
    message = blamed(function, np.ones((2, 3), dtype), kind=FloatingPointError)
    assert message.startswith("log: it made NaN in 6 of 6 values of a result of shape (2, 3)")
    engine.wait_for_all()  # it is not raised a second time


def test_it_stops_in_generated_code_after_many_good_calls():
    with mx.settings.override(check="nan", kernels="generated"):
        x = np.full((40,), 6.0)
        for _ in range(20):
            bad_log(x)
        x[7] = 1
        assert "1 of 40 values of a result of shape (40,), first at (7,)" in blamed(bad_log, x)


def test_with_workers_it_is_raised_at_the_wait():
    with on_workers(check="nan", engine="threaded"):
        result = bad_log(np.ones(2)) + 1
        assert blamed(result.asnumpy, kind=NaNError).startswith("log: ")


@pytest.mark.parametrize("function", [bad_slope, Around(bad_slope)], ids=["eager", "hybridized"])
def test_a_nan_in_backward_names_the_forward_line(nans, function):
    message = blamed(backward_of, function, kind=NaNError)
    assert message.startswith("the gradient of sqrt (test_debugging.py:")


def test_a_nan_in_a_recorded_backward_names_the_forward_line(nans):
    with pytest.raises(NaNError, match=r"(?s)^sqrt_backward \(test_.*# to blame$"):
        backward_of(bad_slope, create_graph=True)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_a_nan_in_the_optimizer(nans, stype):
    net = gluon.nn.Embedding(4, 2, sparse_grad=stype != "default")
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "adam")
    with autograd.record():
        loss = net(np.array([1])) * np.inf
    loss.backward()

    def step():
        trainer.step(1)  # to blame

    message = blamed(step, kind=NaNError)
    assert message.startswith("adam_update: ") and "to inf" in message


def test_a_nan_made_in_place(nans):
    def divide(x):
        x /= 0  # to blame

    assert blamed(divide, np.zeros(2), kind=NaNError).startswith("divide: ")


def test_mixed_precision_keeps_its_overflow(nans):
    def product(x):
        y = np.matmul(x * 1000, x * 1000)
        return y - y  # to blame

    net, x = Around(product), np.ones((2, 2))
    assert net(x).tolist() == [[1, 1], [1, 1]]
    assert blamed(mx.amp.convert_hybrid_block(net), x, kind=NaNError).startswith("subtract: ")


def test_a_symbol_names_the_op_inside(nans):
    graph = mx.sym.sqrt(mx.sym.var("x") - 2) * 3
    with pytest.raises(NaNError, match=r"^nd.sqrt: "):
        graph.eval(x=mx.nd.ones(2))


def test_a_nan_that_is_given_or_asked_for_is_let_through(nans):
    x = np.array([1, np.nan])
    x.attach_grad()
    with autograd.record():
        total = Around(np.exp)(x).sum()
    total.backward()
    y = np.ones(2)
    y[0] = np.nan
    results = [
        total, x.grad, y, np.full((2,), np.nan), mx.nd.full((2,), np.nan), np.ones(2) * np.nan,
        np.pad(np.ones(2), 1, constant_values=np.nan), np.unique(x), x[x != 1], x[::-1],
        Around(lambda h: np.where(h > 0, np.nan, h))(np.ones(2)),
        mx.nd.array([[0, np.nan]]).tostype("csr") * 2,
    ]  # fmt: skip
    assert all(onp.isnan(result.asnumpy()).any() for result in results)


def test_an_old_nan_does_not_hide_a_new_one_elsewhere(nans):
    assert "1 of 3 values" in blamed(bad_log, np.array([np.nan, 1, 6]))


def test_arrays_on_a_gpu_are_checked(nans):
    with simulated_gpu.installed():
        x = np.array([1, 6], device=mx.gpu(0))
        assert Around(np.exp)(x).device == mx.gpu(0)
        assert "1 of 2 values" in blamed(bad_log, x, kind=NaNError)


def test_the_environment_turns_it_on():
    source = """
        try:
            mx.np.log(mx.np.array([-1]))
        except mx.debugging.NaNError as error:
            print(error)
    """
    done = run_program(source, env=os.environ | {"NDENGINE_CHECK": "nan"})
    assert done.stdout.startswith("log: ") and 'File "<string>", line 5' in done.stdout


def test_an_unknown_check_is_refused():
    with pytest.raises(ArgumentError, match="check must be one of"):
        with mx.settings.override(check="inf"):
            pass


# python -m ndengine info


def info(capsys):
    assert main(["info"]) == 0
    rows = (line.strip().partition("  ") for line in capsys.readouterr().out.splitlines())
    return {name: text.strip() for name, _, text in rows}


def test_info_describes_the_installation(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(mx.settings.current, "cache_dir", tmp_path)
    (tmp_path / "kernels").mkdir(mode=0o700)
    (tmp_path / "kernels" / "k0").write_bytes(bytes(300_000))
    with mx.settings.override(check="lines"):
        rows = info(capsys)
    assert rows["ndengine"].startswith(mx.__version__) and rows["numpy"] == onp.__version__
    assert rows["GPUs"] == str(mx.num_gpus()) and rows["check"] == "lines"
    assert rows["budget"].startswith(f"{engine.thread_budget()}, ")
    assert [rows[name] for name in ("entries", "size", "usable")] == ["1", "0.3 MB", "yes"]


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="it needs POSIX permissions")
def test_info_says_why_the_cache_is_not_used(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(mx.settings.current, "cache_dir", tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    assert "other users can write" in info(capsys)["usable"]
