"""The passes of the registry, mixed precision and drawings."""

import runpy
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close
from places import ROOT

import ndengine as mx
from ndengine import nd, passes, sym
from ndengine.graph.vertex import walk
from ndengine.ir.op import DispatchMode, Op

a, b = sym.var("a"), sym.var("b")


def kinds(symbol):
    return [x.kind for x in walk(symbol.entries) if x.op]


def mlp():
    hidden = sym.relu(sym.FullyConnected(a, num_hidden=16, name="fc1"), name="act")
    return sym.softmax(sym.FullyConnected(hidden, num_hidden=4, name="fc2"), name="out")


def random_arrays(symbol, **shapes):
    rng = np.random.default_rng(0)
    pairs = zip(symbol.list_arguments(), symbol.infer_shape(**shapes)[0], strict=True)
    return {name: nd.array(rng.normal(size=shape)) for name, shape in pairs}


def test_the_registry(monkeypatch):
    monkeypatch.setattr(passes, "registry", dict(passes.registry))

    @passes.register("Rank")
    def rank(graph, shape, of):
        return graph.found(rank=len(shape[of]))

    assert passes.apply(a + 1, "InferShape", "Rank", shapes={"a": (2, 3)}, of="a")["rank"] == 2
    with pytest.raises(ValueError, match="there is no 'Nothing'"):
        passes.apply(a, "Nothing")
    with pytest.raises(ValueError, match=r"nothing takes \['shape'\]"):
        passes.apply(a, "InferShape", shape={"a": (1,)})


def test_load_infer_and_print():
    text = passes.apply(sym.split(a, num_outputs=2, name="cut")[1].exp(name="e"), "SaveJSON")[
        "json"
    ]
    names = "LoadJSON", "InferShape", "InferType", "PrintGraphIR"
    graph = passes.apply(None, *names, json=text, shapes={"a": (3, 4)}, dtypes={"a": "float16"})
    assert graph["graphir"].splitlines() == [
        "Graph(%a: float16 (3, 4)) {",
        "  %0.0: float16 (3, 2), %0.1: float16 (3, 2) = SliceChannel(%a, num_outputs=2)  # cut",
        "  %1: float16 (3, 2) = exp(%0.1)  # e",
        "  ret %1",
        "}",
    ]


def test_inference_failures():
    with pytest.raises(ValueError, match=r"InferShape: .*'fc1'.*unknown: a, fc1_weight"):
        passes.apply(mlp(), "InferShape")
    with pytest.raises(TypeError, match=r"InferType: .*'fc1'.*unknown: a, fc1_weight"):
        passes.apply(mlp(), "InferType")
    partial = passes.apply(mlp(), "InferShape", shapes={"a": (-1, 5)}, partial=True)
    assert partial["shape"]["out_output"] == (None, 4)


def test_dispatch_modes():
    residuals = Op(
        "keeps",
        kernel=lambda xp, x: x,
        kernel_ex=lambda xp, x: x,
        infer=lambda x: x,
        infer_storage=lambda x: [x],
        registered=False,
    )
    x = a.as_np_ndarray()
    kept = mx.Imperative().invoke(residuals, (x,))
    net = sym.np.exp(sym.np.exp(kept, name="falls"), name="dense")
    graph = passes.apply(net, "InferStorageType", "PrintStoragePlan", stypes={"a": "csr"})
    assert list(graph["stype"].values()) == ["csr", "csr", "default", "default"]
    assert list(graph["dispatch_mode"].values()) == [
        DispatchMode.kFComputeEx, DispatchMode.kFComputeFallback, DispatchMode.kFCompute
    ]  # fmt: skip
    assert "falls (exp): csr -> default: the dense kernel, on dense" in graph["storage_plan"]


def test_order_mutation_survives_regrouping():
    mean = sym.var("mean")
    norm = sym.BatchNorm(a, moving_mean=mean, momentum=0, name="bn")
    ordered = passes.apply(sym.Group([mean * 1, norm, mean + 0]), "OrderMutation").symbol
    regrouped = sym.load_json(sym.Group([ordered[2], ordered[0]]).tojson())
    executor = regrouped.simple_bind(mx.cpu(), "null", a=(2, 1))
    after, before = executor.forward(True, a=nd.array([[2], [4]]))
    assert (before.tolist(), after.tolist()) == ([0], [3])
    assert kinds(passes.apply(ordered, "EliminateDeadCode", keep=[2]).symbol) == [
        "BatchNorm",
        "_plus_scalar",
    ]


def test_place_device_copies_each_value_once():
    x = sym.exp(a, name="x", ctx_group="one")
    with mx.AttrScope(ctx_group="two"):
        net = sym.elemwise_add(sym.sin(x), sym.cos(x), name="total")
    graph = passes.apply(net, "PlaceDevice", group2ctx={"one": mx.cpu(1), "two": mx.cpu(2)})
    assert kinds(graph.symbol) == ["exp", "to_device", "sin", "cos", "elemwise_add"]
    assert (graph["device"]["a"], graph["device"]["total"]) == (mx.cpu(1), mx.cpu(2))


def test_gradient_options():
    x, y, calls = nd.array([1, 2]), nd.array([3, 4]), []

    def aggregate(parts):
        calls.append(len(parts))
        return sym.add_n(*parts)

    net = sym.Group([a * a * a + sym.BlockGrad(b), sym.exp(b)])
    graph = passes.apply(
        net,
        "Gradient",
        head_grads=[sym.var("g"), sym.zeros((2,))],
        aggregate=aggregate,
        zero=lambda x: sym.zeros_like(x, name="nothing"),
    )
    assert calls == [3]
    assert graph.symbol[1].name == "nothing"
    assert [g.tolist() for g in graph.symbol.eval(a=x, b=y, g=y)] == [[9, 48], [0, 0]]
    second = passes.apply(net[0], "Gradient", "Gradient", xs=[a]).symbol
    assert sym.load_json(second.tojson()).eval(a=x, b=y)[0].tolist() == [6, 12]


@pytest.mark.parametrize("mirror", [False, lambda node: True])
def test_gradients_use_the_forward_draws_and_move_statistics_once(mirror):
    net = sym.Group([sym.square(sym.Dropout(a * 1)), sym.BatchNorm(a, name="bn", momentum=0.5)])
    slope = passes.apply(net, "Gradient", xs=["a"], mirror=mirror).symbol
    executor = sym.Group([net[0], slope]).simple_bind(mx.cpu(), "null", a=(99, 1))
    y, g = executor.forward(True, a=nd.ones((99, 1)))
    assert set(y.asnumpy().flat) == {0, 4}
    assert_close(g, 2 * y.asnumpy(), 1e-3)
    assert executor.aux_dict["bn_moving_mean"].tolist() == [0.5]


def test_mirroring_lowers_peak_memory():
    measure = runpy.run_path(ROOT / "benchmarks/mirroring.py")["measure"]
    (plain, _, expected), (mirrored, _, got) = (measure(m, 36, 512, 32) for m in (False, True))
    assert mirrored < 0.6 * plain
    assert_close(got, expected, 1e-4)


def test_common_expressions_merge_but_draws_do_not():
    x = a.as_np_ndarray()
    net = sym.Group([sym.exp(a) + sym.exp(sym.var("a")), sym.Dropout(a) + sym.Dropout(a)])
    merged = passes.apply(sym.Group([net, x * 0.0, x * -0.0]), "EliminateCommonExpr").symbol
    assert [kinds(merged).count(name) for name in ("exp", "Dropout", "multiply")] == [1, 2, 2]


def test_constants_fold():
    net = a * (sym.exp(sym.zeros((2,))) + b) + sym.random.uniform(0, 1, shape=(2,)) * 0
    folded = passes.apply(net, "FoldConstants", constants={"b": nd.array([1, 2])}).symbol
    assert kinds(folded)[:3] == ["constant", "elemwise_mul", "_random_uniform"]
    assert sym.load_json(folded.tojson()).eval(a=nd.array([5, 5]))[0].tolist() == [10, 15]


def test_fusion():
    kernels = passes.apply(mlp(), "Fuse", shapes={"a": (32, 8)})["kernels"]
    assert [(k.ops[0], k.values[-1]) for k in kernels] == [
        ("gemm", "act_output"), ("gemm", "fc2_output"), ("fold_max", "out_output")
    ]  # fmt: skip
    x = a.as_np_ndarray()
    views = passes.apply((x.T[1:] * x[0] + 1).sum(), "Fuse", shapes={"a": (8, 8)})
    assert len(views["kernels"]) == 1


def test_memory_is_reused():
    net = a
    for k in range(6):
        net = sym.tanh(sym.FullyConnected(net, num_hidden=16, name=f"fc{k}"), name=f"act{k}")
    plan = passes.apply(net, "PlanMemory", shapes={"a": (4, 16)})["memory_plan"]
    assert plan.arena_bytes == 2 * 4 * 16 * 4 < plan.unshared_bytes
    assert plan.values["act0_output"].offset == plan.values["act2_output"].offset
    assert [plan.values[name].kind for name in ("a", "fc0_output", "act5_output")] == [
        "input", "fused", "output"
    ]  # fmt: skip
    assert "512 bytes" in str(plan)


def test_memory_is_overwritten_in_place():
    first = sym.dot(a, a, name="first")
    second = sym.broadcast_add(
        first, sym.dot(first[0].sum(axis=0, keepdims=True), a), name="second"
    )
    plan = passes.apply(sym.dot(second, a), "PlanMemory", shapes={"a": (8, 8)})["memory_plan"]
    assert plan.values["second_output"].over == "first_output"


def test_no_pass_recurses():
    script = runpy.run_path(ROOT / "benchmarks/long_chain.py")
    graphs = {name: graph for name, _, graph in script["run_passes"](script["chain"](2400))}
    assert graphs.keys() == passes.registry.keys()
    assert len(graphs["InferShape"]["shape"]) == 2401
    assert graphs["FoldConstants"].symbol.eval()[0].tolist() == [[2] * 3] * 2


def test_the_example_runs(capsys):
    runpy.run_path(ROOT / "examples/trace_to_symbol.py", run_name="__main__")
    assert "Total params: 136" in capsys.readouterr().out


def dtypes_of(symbol):
    found = passes.apply(symbol, "InferType", dtypes=dict.fromkeys(symbol.list_inputs(), "float32"))
    return [found["dtype"][f"{name}_output"].name for name in ("fc1", "act", "fc2", "out")]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_symbols(dtype):
    net, wide = mlp(), "float32"
    mixed, arrays = mx.amp.convert_symbol(net, dtype), random_arrays(net, a=(5, 3))
    assert dtypes_of(mixed) == [dtype, dtype, dtype, wide]
    got, expected = mixed.eval(**arrays)[0], net.eval(**arrays)[0]
    assert_close(got, expected, 0.05)
    assert got.tolist() != expected.tolist()
    assert dtypes_of(sym.load_json(mixed.tojson(remove_amp_cast=False))) == dtypes_of(mixed)
    assert kinds(sym.load_json(mixed.tojson())) == kinds(net)


def test_mixed_precision_overrides():
    def narrowed(**options):
        return [x == "float16" for x in dtypes_of(mx.amp.convert_symbol(mlp(), **options))]

    assert narrowed(excluded_sym_names=["fc2"]) == [True, True, False, False]
    assert narrowed(fp32_ops=["relu"]) == [True, False, True, False]
    assert narrowed(target_dtype_ops=["softmax"]) == [False, False, False, True]
    condition = ("FullyConnected", "num_hidden", ["16"])
    assert narrowed(conditional_fp32_ops=[condition]) == [False, False, True, False]
    with mx.amp.disabled():
        marked = sym.load_json(mlp().tojson())
    assert marked.attr("__opt_constraint__") == "1"
    assert "amp_cast" not in kinds(mx.amp.convert_symbol(marked))
    declared = mx.amp.convert_symbol(mlp(), data_names=["a"], cast_optional_params=True)
    assert declared.infer_type(a="float32")[0] == [np.float32] + [np.float16] * 4


def test_mixed_precision_blocks():
    class Two(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = mx.gluon.nn.Dense(3, activation="relu", in_units=3)

        def forward(self, x):
            with mx.amp.disabled():
                kept = self.layer(x)
            return self.layer(x), kept

    net, x = Two(), mx.np.array(np.random.default_rng(0).normal(size=(4, 3)))
    net.initialize()
    with mx.autograd.record():
        narrow, kept = mx.amp.convert_hybrid_block(net, "bfloat16")(x)
    narrow.backward()
    assert (narrow.dtype.name, kept.dtype.name) == ("bfloat16", "float32")
    assert_close(narrow, kept)
    assert_close(kept, net(x)[0], 1e-6)
    assert_close(net.layer.bias.grad(), (narrow.asnumpy() > 0).sum(0))
    assert mx.amp.convert_hybrid_block(net, fp32_ops=["FullyConnected"])(x)[0].dtype == np.float32


def test_summary(capsys):
    mx.viz.print_summary(sym.BatchNorm(mlp(), name="bn"), {"a": (2, 5)})
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["fc1(FullyConnected)", "16", "96", "a"] in rows
    assert ["Total", "params:", str(96 + 68 + 8)] in rows


def hostile_drawing():
    name = '"]; x -> y [label="\\N <script>&\n'
    net = sym.FullyConnected(sym.var(name), num_hidden=2, name="fc")
    return mx.visualization.plot_network(net, title=name, shape={name: (1, 3, 4)})


def test_drawings_escape_their_text():
    drawing = hostile_drawing()
    assert r'n0 [label="\"]; x -> y [label=\"\\N <script>&amp;' in drawing.source
    assert 'n0 -> n1 [label="3x4"]' in drawing.source
    assert "fc_weight" not in drawing.source
    tags = {x.tag.partition("}")[2] for x in ElementTree.fromstring(drawing._repr_svg_())}
    assert tags == {"rect", "text", "path"}


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_reads_the_drawing(tmp_path):
    path = hostile_drawing().save(tmp_path / "net.gv")
    layout = subprocess.run(["dot", "-Tplain", path], capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in layout.stdout.splitlines()].count("node") == 2
    assert Path(hostile_drawing().render(path)).read_bytes().startswith(b"%PDF")
