"""Train one network on several MPI ranks, each with a share of every batch.

mpiexec -n 2 python examples/train_mpi.py
python examples/train_mpi.py --compare 1 2    # how the speed scales, with one thread a rank
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import ndengine as mx
from ndengine import autograd, gluon, np
from ndengine.gluon import nn

FEATURES, WIDTH, CLASSES = 256, 1024, 10
BATCHES, WARM_UP = 4, 5


def train(store, steps, batch_size):
    """Learn the labels that a random linear map gives. Rank 0 prints the results."""
    mx.random.seed(0)  # every rank makes the same data, and keeps its own share
    points = np.random.normal(size=(BATCHES, batch_size, FEATURES))
    labels = (points @ np.random.normal(size=(FEATURES, CLASSES))).argmax(axis=-1)
    xs, ys = (part[:, store.rank :: store.num_workers].copy() for part in (points, labels))

    net = nn.Sequential()
    net.add(*(nn.Dense(WIDTH, "relu") for _ in range(3)), nn.Dense(CLASSES))
    net.initialize(mx.init.Xavier())
    net.hybridize()  # layer by layer, so one layer's sum travels while the next is worked out
    loss_fn = gluon.loss.SoftmaxCrossEntropyLoss()
    options = {"learning_rate": 0.02, "momentum": 0.9}
    trainer = gluon.Trainer(net.collect_params(), "sgd", options, kvstore=store)

    for step in range(-WARM_UP, steps):
        if step == 0:
            mx.npx.waitall()
            began = time.perf_counter()
        with autograd.record():
            loss = loss_fn(net(xs[step % BATCHES]), ys[step % BATCHES])
        loss.backward()
        trainer.step(batch_size)  # the whole batch, not this rank's share
    mx.npx.waitall()
    speed = steps * batch_size / (time.perf_counter() - began)

    total = loss.sum()
    store.init("loss", total)
    store.pushpull("loss", total)
    if store.rank == 0:
        print(json.dumps({"samples_per_second": round(speed), "loss": total.item() / batch_size}))


def compare(counts, steps, batch_size, kind):
    """Run the same training on each number of ranks."""
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    program = [sys.executable, __file__, f"--steps={steps}", f"--batch-size={batch_size}"]
    program.append(f"--device={kind}")
    env, first = os.environ | {"NDENGINE_THREADS": "1"}, None
    print("ranks  samples/s  speed-up  last loss")
    for count in counts:
        result = json.loads(
            subprocess.check_output([launcher, "-n", str(count), *program], env=env)
        )
        speed = result["samples_per_second"]
        first = first or speed
        print(f"{count:5}  {speed:9,}  {speed / first:8.2f}  {result['loss']:9.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--compare", type=int, nargs="+", metavar="RANKS")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.compare:
        compare(options.compare, options.steps, options.batch_size, options.device)
    else:
        store = mx.kv.create("mpi")
        number = store.rank % max(mx.num_gpus(), 1) if options.device == "gpu" else 0
        with mx.Device(options.device, number):  # each rank needs a GPU of its own
            train(store, options.steps, options.batch_size)
