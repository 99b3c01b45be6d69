"""Stateful extension ops keep their states in executors and static blocks, and nowhere else."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import leaf, on_workers

import ndengine as mx
from ndengine import autograd, extension, gluon, nd, np, npx, sym

STATIC = {"static_alloc": True, "static_shape": True}
alive = weakref.WeakSet()


class Tally(mx.operator.CustomOp):
    """Adds the number of its calls. Its gradient is the input that it last saw."""

    calls = 0

    def forward(self, is_train, req, in_data, out_data, aux):
        self.calls, self.seen = self.calls + 1, in_data[0].copy()
        alive.add(self)
        self.assign(out_data[0], req[0], in_data[0] + self.calls)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], self.seen)


@mx.operator.register("tally")
class TallyProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, in_shapes, in_dtypes):
        return Tally()


class OwnTally(extension.Operator):
    def create_state(self, device, shapes, dtypes):
        return {"calls": 0, "shape": shapes[0]}

    def forward(self, ctx, inputs, outputs):
        assert ctx.state["shape"] == inputs[0].shape
        ctx.state.update(calls=ctx.state["calls"] + 1, seen=inputs[0].copy())
        outputs[0][...] = inputs[0] + ctx.state["calls"]

    def backward(self, ctx, grads, inputs, outputs, input_grads):
        input_grads[0][...] = ctx.state["seen"]


@pytest.fixture(params=["Custom", "Operator"])
def tally(request):
    def space(x):
        return sym if isinstance(x, sym.Symbol) else npx

    extension.register("tally")(OwnTally)
    if request.param == "Custom":
        yield lambda x: space(x).Custom(x, op_type="tally")
    else:
        yield lambda x: space(x).tally(x)
    extension.unregister("tally")


def block_of(function, **flags):
    block = gluon.nn.HybridLambda(function)
    block.hybridize(**flags)
    return block


def first(result):
    return [x.asnumpy().flat[0] for x in result]


def test_each_node_of_each_executor_has_a_state(tally):
    x = sym.var("x")
    graph = sym.Group([tally(x), tally(x)])
    one, other = (graph.simple_bind(mx.cpu(), x=(2,)) for _ in range(2))
    for call, is_train in enumerate([False, True, True, False] * 6, 1):
        assert first(one.forward(is_train)) == [call, call]
    assert first(other.forward()) == first(one.reshape(x=(1,)).forward()) == [1, 1]
    assert first(one.forward(True, x=nd.ones(2))) == [26, 26]
    one.backward()
    assert first(one.grad_arrays) == [2] and first(one.forward()) == [27, 27]


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True}, STATIC], ids=str)
def test_only_static_graphs_keep_states(tally, flags):
    graph, x = tally(sym.var("x")), np.zeros(2)
    imported = gluon.SymbolBlock(graph, sym.var("x"))
    imported.hybridize(**flags)
    texts = [(key, str(value)) for key, value in flags.items()]
    for function in (block_of(tally, **flags), imported, nd.CachedOp(graph, texts)):
        counts = first(function(x) for _ in range(24))
        assert counts == (list(range(1, 25)) if flags is STATIC else [1] * 24)
    assert first([tally(x), tally(x)]) == [1, 1]


@pytest.mark.parametrize("traceable", [True, False])
def test_a_state_outlasts_modes_shapes_and_traces(tally, traceable):
    net = block_of(lambda x: tally(tally(x if traceable else x[x == 0]) * 10), **STATIC)
    x = leaf([0, 0])
    assert first([net(x)]) == [11]
    for expected in (22, 33):
        with autograd.record():
            y = net(x)
        y.backward()
        assert first([y]) == [expected]
    assert first([net(np.zeros(3)), net(x)]) == [11, 44]
    with net.register_forward_hook(lambda *_: None), on_workers():
        assert first([net(x), net(x)]) == [55, 66]
    assert first([copy.deepcopy(net)(x), net(x)]) == [11, 77]


def test_each_backward_sees_the_state_of_its_forward(tally):
    net, inputs = block_of(lambda x: tally(x) + 0, **STATIC), [leaf([10]), leaf([20])]
    for step in (1, 2):
        with autograd.record():
            results = [net(x) for x in inputs]
        assert first([*results, net(np.zeros(1))]) == [10 + step, 20 + step, step]
        autograd.backward(results)
        assert first(x.grad for x in inputs) == [10, 20]


def test_an_op_on_constants_and_weights_runs_at_every_call(tally):
    weight = np.zeros(2048)
    net = block_of(lambda x: x + tally(weight * 2) * 10 + tally(np.zeros(1)), **STATIC)
    assert first(net(np.zeros(2048)) for _ in range(20)) == list(range(11, 221, 11))


def test_threads_share_a_state_and_it_dies_with_its_block():
    gc.collect()
    alive.clear()
    net = block_of(lambda x: npx.Custom(x, op_type="tally"), **STATIC)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(first(pool.map(net, [np.zeros(1)] * 30))) == list(range(1, 31))
    del net
    gc.collect()
    assert not alive


def test_states_within_a_partition_and_a_loop(tally):
    class Everything(extension.Partitioner):
        subgraph_op, supported_ops = "as_it_is", ("Custom", "tally")

    extension.register("as_it_is")(type("AsItIs", (extension.SubgraphOperator,), {}))
    extension.register_partitioner("everything", Everything())
    x, shown = np.zeros(2), block_of(tally)
    shown.optimize_for(x, **STATIC)
    looped = block_of(lambda x: npx.foreach(lambda row, _: (tally(row), []), x, [])[0], **STATIC)
    for net in (block_of(tally, backend="everything", **STATIC), shown, looped):
        assert first(net(x) for _ in range(3)) == [1, 2, 3]
    extension.unregister("as_it_is")


def test_a_write_to_an_auxiliary_state_in_backward_is_not_dropped():
    @extension.register("late_writer")
    class LateWriter(extension.Operator):
        inputs, mutates = ("x", "total"), ("total",)

        def forward(self, ctx, inputs, outputs):
            outputs[0][...] = inputs[0]

        def backward(self, ctx, grads, inputs, outputs, input_grads):
            inputs[1] += grads[0]

    x = leaf([1])
    with autograd.record():
        y = npx.late_writer(x, np.zeros(1))
    extension.unregister("late_writer")
    with pytest.raises(mx.MXNetError, match="it changed total"):
        y.backward()
        x.grad.wait_to_read()
