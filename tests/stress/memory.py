"""Long training runs, whose memory must stay flat with the cycle collector off."""

import gc
import itertools
import mmap
import random
import sys
from pathlib import Path

import numpy as np

import ndengine as mx
from ndengine import autograd, gluon
from ndengine.storage import pool

WORDS, CLASSES = 50, 4
#: Whether the network is hybridized, and the sizes that its batches take.
KINDS = {
    "eager": (False, [16]),
    "hybridized": (True, [16]),
    "eager, varying batches": (False, range(1, 101)),
    "hybridized, varying batches": (True, range(1, 101)),
}


class Tagger(gluon.HybridBlock):
    """It has a sparse gradient, running statistics and random numbers."""

    def __init__(self):
        super().__init__()
        self.table = gluon.nn.Embedding(WORDS, 8, sparse_grad=True)
        self.layers = gluon.nn.HybridSequential()
        self.layers.add(
            gluon.nn.Dense(32, activation="relu"),
            gluon.nn.BatchNorm(),
            gluon.nn.Dropout(0.1),
            gluon.nn.Dense(CLASSES),
        )

    def forward(self, words):
        return self.layers(self.table(words))


def training(hybridize, sizes, seed=0):
    """An endless iterator, of which each step trains on one batch. Nothing waits for a result."""
    mx.random.seed(seed)
    net, loss_of = Tagger(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.initialize()
    net.hybridize(hybridize)
    schedule = mx.lr_scheduler.FactorScheduler(10, 0.9999, base_lr=1e-3)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"lr_scheduler": schedule})
    rng, total = random.Random(seed), mx.np.zeros(())
    words = np.random.default_rng(seed).integers(0, WORDS, (max(sizes), 3))
    while True:
        batch = mx.np.array(words[: rng.choice(sizes)])
        with autograd.record():
            loss = loss_of(net(batch), batch[:, 0] % CLASSES)
        loss.backward()
        trainer.step(len(batch))
        total = total + loss.mean()
        yield total


def footprint():
    """Python's live allocations, the bytes in the pool, and the resident bytes if Linux says."""
    mx.npx.waitall()
    statm, usage = Path("/proc/self/statm"), pool.usage()
    resident = int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
    return np.array([sys.getallocatedblocks(), usage["live"] + usage["idle"], resident])


def growth(steps, warm_up, count):
    """How much the footprint grows over `count` steps, once the caches have filled."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        marks = []
        for length in (warm_up, count):
            for _ in itertools.islice(steps, length):
                pass
            marks.append(footprint())
    finally:
        if was_enabled:
            gc.enable()
    return marks[1] - marks[0]


def run(seed, count):
    """Train each kind of network. A leak of one object in ten steps is a failure."""
    for name, kind in KINDS.items():
        blocks, pooled, resident = growth(training(*kind, seed), 10_000, count)
        print(
            f"{name}: {count:,} steps added {blocks:,} objects, {pooled / 2**20:.1f} MiB in the"
            f" pool and {resident / 2**20:.1f} MiB resident",
            flush=True,
        )
        assert blocks < 2000 + count // 10 and max(pooled, resident) < 8 << 20, "memory grows"
