"""Time every graph pass on a chain of nodes, and on one a tenth as long.

Run as `python benchmarks/long_chain.py [nodes]`. Linear time shows as a ratio of about ten.
"""

import sys
import time

import ndengine as mx


def chain(length):
    """A chain of ops whose second half is in another device group."""
    net = x = mx.sym.var("x")
    for k in range(length // 2):
        with mx.AttrScope(ctx_group="first" if 4 * k < length else "second"):
            net = mx.sym.negative(net) + x if k else mx.sym.negative(net) * 1
    return net


def run_passes(net):
    """Apply each pass to `net`, and yield its name, its seconds and its result."""
    shapes = {"shapes": {"x": (2, 3)}}
    options = {
        "LoadJSON": {"json": net.tojson()},
        "InferType": {"dtypes": {"x": "float32"}},
        "PlaceDevice": {"group2ctx": {"second": mx.cpu(1)}},
        "Gradient": {"mirror": True},
        "FoldConstants": {"constants": {"x": mx.nd.ones((2, 3))}},
        **dict.fromkeys(["InferShape", "Fuse", "PlanMemory"], shapes),
    }
    for name in mx.passes.registry:
        start = time.process_time()
        graph = mx.passes.apply(net, name, **options.get(name, {}))
        yield name, time.process_time() - start, graph


if __name__ == "__main__":
    length = int(sys.argv[1]) if sys.argv[1:] else 100_000
    short = {name: seconds for name, seconds, _ in run_passes(chain(length // 10))}
    print(f"{'pass':<22}{length // 10:>9}{length:>9}{'ratio':>7}")
    for name, seconds, _ in run_passes(chain(length)):
        print(f"{name:<22}{short[name]:>8.2f}s{seconds:>8.2f}s{seconds / short[name]:>7.1f}")
