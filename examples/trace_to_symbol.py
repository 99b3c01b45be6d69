"""Trace ordinary array code into a symbol; then look at it, save it, and differentiate it."""

import ndengine as mx
from ndengine import deferred_compute as dc
from ndengine import np, npx


def model(x, weight, bias):
    hidden = np.tanh(npx.fully_connected(x, weight, bias, num_hidden=8))
    return npx.softmax(2 * hidden).max(axis=1)


def main():
    mx.random.seed(0)
    shapes = {"x": (64, 16), "weight": (8, 16), "bias": (8,)}
    arrays = {name: np.random.normal(size=shape) for name, shape in shapes.items()}
    dc.set_variable(list(arrays.values()), [mx.sym.var(name) for name in arrays])
    with dc.context():
        y = model(**arrays)
    print(f"Nothing is computed yet, but the result is known to be {y.dtype} {y.shape}.\n")

    symbol = mx.sym.load_json(dc.get_symbol(y).tojson())
    mx.viz.print_summary(symbol, {"x": shapes["x"]}, line_length=90)
    graph = mx.passes.apply(
        symbol, "InferShape", "PrintGraphIR", "Fuse", "PlanMemory", shapes={"x": shapes["x"]}
    )
    print("", graph["graphir"], "", *graph["kernels"], "", graph["memory_plan"], sep="\n")

    (again,) = symbol.eval(**arrays)
    print("\nLargest difference after saving and loading:", abs(again - y).max().item())
    (slope,) = mx.passes.apply(symbol, "Gradient", xs=["bias"]).symbol.eval(**arrays)
    print("Gradient of the bias:", slope.asnumpy().round(3))


if __name__ == "__main__":
    main()
