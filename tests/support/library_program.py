"""Drive extension_library.cc through MXNet's API. As a script, it prints what MXNet 2 answers.

python tests/support/library_program.py LIBRARY > tests/data/library.json
"""

import json
import sys
import tempfile

import numpy as np

PROGRAMS = {}
X = np.arange(6, dtype="float32").reshape(2, 3) / 4
W = np.array([2, -1, 0.5], "float32")


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def plain(value):
    """Results as JSON values, with floats rounded to five digits."""
    if hasattr(value, "asnumpy"):
        return [value.stype, np.dtype(value.dtype).name, plain(value.asnumpy().tolist())]
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(x) for x in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def leaves(mx, *values):
    arrays = [mx.nd.array(x) for x in values]
    for x in arrays:
        x.attach_grad()
    return arrays


@program
def stateless(mx):
    x, w = leaves(mx, X, W)
    with mx.autograd.record():
        y, sums = mx.nd.weigh(x, w, factor=1.5)
        loss = (y * y).sum() + sums[1]
    loss.backward()
    return y, sums, x.grad, w.grad


@program
def stateful(mx):
    x, z = leaves(mx, X, W)
    with mx.autograd.record():
        heads = [mx.nd.cube(x), mx.nd.cube(mx.nd.cube(z))]
    mx.autograd.backward(heads)
    return heads, x.grad, z.grad


@program
def destination(mx):
    out = mx.nd.ones((2, 3))
    mx.nd.twice(mx.nd.array(X), out=out)
    return out


@program
def mutating(mx):
    total = mx.nd.ones((2, 3))
    results = [mx.nd.tally(mx.nd.array(X), total) for _ in range(2)]
    symbol = mx.sym.tally(mx.sym.var("x"), mx.sym.var("total"))
    return results, total, symbol.list_arguments(), symbol.list_auxiliary_states()


@program
def random_states(mx):
    found = []
    for seed in (3, 4, 3):
        mx.random.seed(seed)
        found += [mx.nd.noise(mx.nd.zeros((4,))) for _ in range(2)]
        mx.nd.waitall()
    return found


@program
def sparse(mx):
    dense = mx.nd.array([[0, 0, 0], [1, 0, 2], [0, 0, 0], [0, 3, 0]])
    results = [mx.nd.twice(dense.tostype(stype)) for stype in ("csr", "row_sparse")]
    return results, [x.indices for x in results], results[0].indptr


@program
def sparse_symbol(mx):
    x = mx.nd.array([[0, 1], [2, 0]]).tostype("csr")
    return (
        mx.sym.twice_csr(mx.sym.var("x"))._bind(mx.cpu(), {"x": x}).forward()[0].asnumpy().tolist()
    )


@program
def hybridized(mx):
    x, w = mx.sym.var("x"), mx.sym.var("w")
    net = mx.gluon.SymbolBlock(mx.sym.cube(mx.sym.weigh(x, w)[0]), [x, w])
    net.hybridize(static_alloc=True, static_shape=True)
    x, w = leaves(mx, X, W)
    for _ in range(2):
        with mx.autograd.record():
            y = net(x, w)
        y.backward()
    return y, x.grad, w.grad


@program
def attributes(mx):
    ones = mx.nd.ones((1,), dtype="int64")
    values = True, None, (1, 2), [3], 0.25, "a b"
    found = [mx.nd.spell(ones, ones, count=2, what=x) for x in values]
    return [x.asnumpy().tobytes().decode() for x in found]


@program
def symbols(mx):
    symbol = mx.sym.weigh(mx.sym.cube(mx.sym.var("x")), mx.sym.var("w"), factor=2, name="top")
    symbol = mx.sym.fromjson(symbol.tojson())
    args = {"x": mx.nd.array(X), "w": mx.nd.array(W)}
    grads = {name: mx.nd.zeros_like(x) for name, x in args.items()}
    executor = symbol._bind(mx.cpu(), args, grads)
    outputs = executor.forward(is_train=True)
    executor.backward([mx.nd.ones_like(y) for y in outputs])
    types = [[np.dtype(x).name for x in row] for row in symbol.infer_type(x="float32")]
    return symbol.list_outputs(), symbol.infer_shape(x=(5, 7)), types, outputs, grads


@program
def messages(mx):
    def error_has(text, call):
        try:
            call().wait_to_read()
        except mx.MXNetError as error:
            return text in str(error)

    x = mx.nd.ones((2,))
    return [
        error_has("x must be a matrix", lambda: mx.nd.weigh(x, x)[0]),
        error_has("only float32 will do", lambda: mx.nd.cube(x.astype("int32"))),
        error_has("failed with style", lambda: mx.nd.fail(x, how="style")),
        error_has("stoi", lambda: mx.nd.spell(x, count="many")),
    ]


def outline(graph):
    """The structure of a graph's JSON, and the attributes that the extension ABI defines."""
    names = [node["name"] for node in graph["nodes"]]
    wanted = "__ext_", "isArg", "argName", "isAux", "first_values"
    nodes = {
        node["name"]: [
            node["op"],
            [f"{names[k]}:{n}" for k, n, _ in node["inputs"]],
            {k: x for k, x in node.get("attrs", {}).items() if k.startswith(wanted)},
            [outline(body) for body in node.get("subgraphs", ())],
        ]
        for node in graph["nodes"]
    }
    variables = [node["name"] for node in graph["nodes"] if node["op"] == "null"]
    return nodes, variables, [f"{names[k]}:{n}" for k, n, _ in graph["heads"]]


def network(mx):
    """`wall` is not supported, and lies on a path from `first` to `join`."""
    a, b, sym = mx.sym.var("a"), mx.sym.var("b"), mx.sym
    first = sym.exp(sym.elemwise_add(a, b, name="sum"), name="first")
    root = sym.sqrt(sym.elemwise_add(first, a, name="again"), name="root")
    join = sym.elemwise_add(sym.sin(first, name="wall"), root, name="join")
    return sym.Group([sym.exp(join, name="last"), root])


def optimized(mx, *steps, infer=True):
    symbol = network(mx)
    args, aux = {"a": mx.nd.array(X), "b": mx.nd.array(X[::-1].copy())}, {}
    for backend, options in steps:
        given = (args, aux) if infer else ()
        symbol = symbol.optimize_for(backend, *given, **options)
    text = symbol.tojson()
    outputs = mx.sym.fromjson(text)._bind(mx.cpu(), args, aux_states=aux).forward()
    return outline(json.loads(text)), outputs, sorted(args), sorted(aux)


STEPS = {
    "labels": [("by_label", {})],
    "labels_apart": [("by_label", {"apart": True})],
    "labels_typed": [("by_label", {"float_only": True})],
    "dedup": [("by_label", {"dedup_subgraph": True})],
    "rejected": [("by_label", {"reject": 0})],
    "selector": [("by_selector", {})],
    "filtered": [("by_selector", {"drop": "last"})],
    "new_argument": [("by_label", {}), ("offset", {"by": 0.5})],
    "new_state": [("count", {})],
    "out_of_order": [("careless", {})],
}
for name, steps in STEPS.items():
    PROGRAMS[name] = lambda mx, steps=steps: optimized(mx, *steps)
PROGRAMS["no_inference"] = lambda mx: optimized(mx, ("by_label", {"reject": 0}), infer=False)


@program
def block(mx):
    class Net(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.shift = mx.gluon.Parameter("shift", shape=(2, 3), init=mx.init.Constant(0.5))

        def forward(self, x):
            return mx.np.sin(mx.np.exp(x + self.shift.data()))

    net, x = Net(), mx.np.array(X)
    net.initialize()
    net.optimize_for(x, backend="by_label")
    net.optimize_for(x, backend="offset", by=2)
    result = net(x)
    with tempfile.TemporaryDirectory() as folder:
        symbol_file, params_file = net.export(folder + "/net")
        ops = [node["op"] for node in json.loads(mx.sym.load(symbol_file).tojson())["nodes"]]
        again = mx.gluon.SymbolBlock.imports(symbol_file, ["data"], params_file)(x)
    return result, ops, again


if __name__ == "__main__":
    import mxnet

    mxnet.library.load(sys.argv[1], verbose=False)
    lines = [f"{json.dumps(k)}: {json.dumps(plain(run(mxnet)))}" for k, run in PROGRAMS.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
