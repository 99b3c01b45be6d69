"""Peak memory and time of a deep net's gradient graph, with and without mirroring.

Run as `python benchmarks/mirroring.py [layers]`.
"""

import sys
import time

import ndengine as mx
from ndengine.storage import pool


def measure(mirror, layers=100, batch=2048, width=128):
    """The peak bytes and the seconds of one run, and the gradient of the first weight."""
    net = mx.sym.var("data")
    for k in range(layers):
        net = mx.sym.tanh(mx.sym.FullyConnected(net, num_hidden=width, no_bias=True, name=f"fc{k}"))
    weights = net.list_arguments()[1:]
    gradients = mx.passes.apply(net, "Gradient", xs=weights, mirror=mirror).symbol
    mx.random.seed(0)
    arrays = {name: mx.np.random.normal(0, width**-0.5, (width, width)) for name in weights}
    executor = gradients.bind(mx.cpu(), arrays | {"data": mx.np.random.normal(size=(batch, width))})
    executor.forward()  # to compile it
    mx.npx.waitall()
    pool.release()  # or idle blocks of other sizes might serve
    pool.reset_peak()
    before, start = pool.usage()["live"], time.perf_counter()
    first = executor.forward()[0].asnumpy()
    return pool.usage()["peak"] - before, time.perf_counter() - start, first


if __name__ == "__main__":
    for mirror in (False, True):
        peak, seconds, _ = measure(mirror, *map(int, sys.argv[1:]))
        print(f"mirror={mirror!s:<6} peak {peak / 2**20:6.1f} MiB   {seconds * 1e3:6.1f} ms")
