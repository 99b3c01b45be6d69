"""The random operations of the stress test.

Every array holds small whole numbers in float32, so each result is exact in any order of summation
and with any fusion. An action takes a `Hand`, and gives an array to keep, a value to log, or None.
"""

import zlib

import numpy as np

import ndengine as mx
from ndengine import autograd, gluon, nd

#: Sides of arrays that use NumPy's kernels, that use generated ones, and that are queued and lazy.
SIDES = 6, 96, 728
SLOTS, MODULUS = 4, 7
VIEWS = [*[lambda x: x] * 4, lambda x: x.T, lambda x: x[::-1], lambda x: x.detach()]
PARTS = [
    (np.s_[...], np.s_[...]),
    (np.s_[1:], np.s_[:-1]),
    (np.s_[:, 2], np.s_[1]),
    (np.s_[::2, 1::2], np.s_[1::2, ::2]),
]


def digest(x):
    """A checksum of the values. Adding zero makes the two zeros alike."""
    return zlib.crc32(np.ascontiguousarray(x.asnumpy() + np.float32(0)))


class Mixer(gluon.HybridBlock):
    """A dense layer between elementwise ops."""

    def __init__(self, weight):
        super().__init__()
        self.dense = gluon.nn.Dense(len(weight), use_bias=False, in_units=len(weight))
        self.initialize(mx.init.Zero())
        self.dense.weight.set_data(weight)
        self.dense.weight.grad_req = "null"
        self.hybridize()

    def forward(self, x, y):
        return self.dense(x - 3) * 2 + x * y


class Shared:
    """What all threads use, for arrays of one side."""

    def __init__(self, side):
        values = np.random.default_rng(side).integers(0, MODULUS, (side, side))
        self.constant = mx.np.array(values, dtype="float32")
        self.block = Mixer(self.constant - 3)
        #: About four ones in a row, which thin out the sparse arrays.
        self.sieve = nd.array(np.random.default_rng(0).random((side, side)) < 4 / side, dtype="f4")
        self.counter = mx.np.zeros((side, side))


class Hand:
    """One thread's arrays of one side, and the random choices of one operation."""

    def __init__(self, slots, shared, choices):
        self.slots, self.shared, self.choices = slots, shared, choices
        self.side = len(shared.constant)

    def pick(self, options):
        return options[self.choices.randrange(len(options))]

    def own(self):
        return self.pick(VIEWS)(self.pick(self.slots))

    def any(self):
        return self.own() if self.choices.random() < 0.85 else self.shared.constant

    def positions(self):
        return mx.np.array(self.choices.choices(range(self.side), k=self.side), dtype="int64")

    def sparse(self, stype):
        x = self.own().as_nd_ndarray()
        return (x * (x > 3) * self.shared.sieve).tostype(stype)


# These change no array, so they can be interrupted and tried again.


def arithmetic(h):
    return (h.any() * 2 + h.any()) % MODULUS


def chain(h):
    """An intermediate is kept, though a later result is asked for first."""
    kept = mx.np.maximum(h.any(), h.any())
    mx.np.where(kept > 3, h.any(), 1).detach()
    return kept


def view(h):
    return h.own()


def classic(h):
    return (nd.broadcast_add(h.any().as_nd_ndarray(), h.any()[:1]) % MODULUS).as_np_ndarray()


def reduce(h):
    x = h.any()
    return (x + (x - h.any()).sum(axis=h.pick((0, 1)), keepdims=True)) % MODULUS


def product(h):
    return (h.any() @ h.any() + 1) % MODULUS


def gather(h):
    return h.any()[h.positions()]


def travel(h):
    return (MODULUS - 1 - h.any().to_device(mx.cpu(1))).to_device(mx.cpu(0))


def hybridized(h):
    return h.shared.block(h.pick(h.slots), h.shared.constant) % MODULUS


def sparse_sum(h):
    stype = h.pick(("csr", "row_sparse"))
    total = h.sparse(stype) + h.sparse(stype) * 2
    return total.tostype("default").as_np_ndarray() % MODULUS


def sparse_product(h):
    result = nd.dot(h.sparse("csr"), h.any().as_nd_ndarray(), transpose_a=h.pick((False, True)))
    return result.tostype("default").as_np_ndarray() % MODULUS


def _eager_loss(h, x, y):
    z = x * y + x
    z += x
    z[0] = x[1] * 2
    return z * x


def gradient(h):
    loss_of = h.pick(
        [
            _eager_loss,
            lambda h, x, y: mx.npx.relu(x * y - 5) * x + y,
            lambda h, x, y: (x @ y) - x.T,
            lambda h, x, y: x[h.positions()] * y,
            lambda h, x, y: h.shared.block(x, y),
        ]
    )
    x, y = h.pick(h.slots).copy(), h.pick(h.slots)
    x.attach_grad(h.pick(("write", "add")))
    with autograd.record():
        loss = loss_of(h, x, y)
    loss.backward()
    loss.wait_to_read()  # backward waits only for what it needs, and that depends on fusion
    return x.grad % MODULUS


def read(h):
    return digest(h.own())


def read_sum(h):
    return (h.any() - h.any()).sum().item() + 0.0


# These write in place.


def update(h):
    into, source = h.pick(PARTS)
    target = h.own()[into]
    target += h.any()[source] * h.pick((1, 2, 3))
    target %= MODULUS


def update_handle(h):
    target = h.pick(h.slots)
    target -= h.any()
    target %= MODULUS


def assign(h):
    into, source = h.pick(PARTS)
    h.own()[into] = h.any()[source]


def out(h):
    mx.np.minimum(h.any(), h.any() + 1, out=h.own())


def mask(h):
    h.own()[h.any() > 4] = h.pick((1, 5))


def sparse_update(h):
    weight = h.pick(h.slots).copy().as_nd_ndarray()
    nd.sgd_update(weight, h.sparse("row_sparse"), lr=1, out=weight)
    mx.np.remainder(weight.as_np_ndarray(), MODULUS, out=h.own())


def refill(h):
    """This also heals an array that a failure has spoiled."""
    h.own()[...] = h.shared.constant[h.positions()]


def count(h):
    """Add one to the array that every thread adds to, in one of the ways to write that."""
    counter, way = h.shared.counter, h.pick(range(4))
    if way == 0:
        counter += 1
    elif way == 1:
        counter[::-1] += 1
    elif way == 2:
        counter += h.shared.constant * 0 + 1
    else:
        mx.np.add(counter, 1, out=counter)


def fail(h, tag):
    """A kernel fails on a position that is out of range, and its error names `tag`."""
    positions = np.arange(h.side)
    positions[-1] = tag
    bad = mx.np.take(h.shared.constant, mx.np.array(positions), axis=0, mode="raise")
    return h.pick((bad, None))


REPEATABLE = [
    arithmetic, arithmetic, chain, view, classic, reduce, product, gather, travel, hybridized,
    sparse_sum, sparse_product, gradient, read, read, read, read_sum,
]  # fmt: skip
WRITING = [update, update_handle, assign, out, mask, sparse_update, refill, refill, count, count]
