"""Time inference on trained public models, in ndengine and in real MXNet.

    python benchmarks/public_models.py ../shared/mxnet-files --mxnet "../shared/real-mxnet 1"

The folder has a manifest.json that lists the models. Each --mxnet is a command that starts a Python
with MXNet in it. Every library runs in a process of its own, both as a hybridized SymbolBlock and
as a bound executor, and its quicker way counts. Their outputs must agree before they are timed,
and then they take turns. Every call waits for its outputs.
"""

import argparse
import importlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

WAYS = "block", "bind"
SECONDS_A_TURN = 0.05


def build(mx, way, symbol_file, params_file, name, x):
    """A function that runs the model on `x`, and returns a list of outputs."""
    symbol = mx.sym.load(symbol_file)
    saved = {key[4:]: value for key, value in mx.nd.load(params_file).items()}
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(**{name: x.shape})[0]))  # noqa: B905
    given = {key: mx.nd.zeros(shape) for key, shape in shapes.items() if key not in saved}
    given[name] = mx.nd.array(x)
    if way == "bind":
        states = {key: saved[key] for key in symbol.list_auxiliary_states()}
        args = {key: given[key] if key in given else saved[key] for key in shapes}
        bind = getattr(symbol, "bind", None) or symbol._bind
        return bind(mx.cpu(), args, grad_req="null", aux_states=states).forward
    block = mx.gluon.SymbolBlock.imports(symbol_file, list(given), params_file)
    block.hybridize(static_alloc=True, static_shape=True)
    inputs = list(given.values())

    def call():
        outputs = block(*inputs)
        return outputs if isinstance(outputs, (list, tuple)) else [outputs]

    return call


def serve(library):
    """Answer requests, one line of JSON each."""
    os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"
    warnings.filterwarnings("ignore", "Cannot decide type")
    mx = importlib.import_module(library)
    if library == "mxnet":
        mx.npx.reset_np()  # version 2 opens old files only then
    calls = {}

    def seconds(call, count):
        start = time.perf_counter()
        for _ in range(count):
            for y in call():
                y.wait_to_read()
        return (time.perf_counter() - start) / count

    for line in sys.stdin:
        request = json.loads(line)
        way = request["way"]
        if "count" in request:
            seconds(calls[way], 1 + request["count"] // 8)  # wake the threads and fill the caches
            answer = seconds(calls[way], request["count"])
        else:
            x = np.random.RandomState(0).uniform(0, 1, request["shape"]).astype("float32")
            start = time.perf_counter()
            calls[way] = call = build(mx, way, *request["model"], x * request["scale"])
            outputs = [y.asnumpy() for y in call()]
            answer = {"first": time.perf_counter() - start, "each": seconds(call, 2)}
            np.savez(request["outputs"], *outputs)
        print("answer", json.dumps(answer), flush=True)


class Worker:
    """A library in another process."""

    def __init__(self, python, library):
        self.label = library if library == "ndengine" else shlex.join(python)
        self.process = subprocess.Popen(
            [*python, __file__, "--serve", library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        sys.exit(f"{self.label} failed on {request}")


def measure(workers, folder, entry, batch, rounds, scratch):
    """For each worker: the seconds from opening the files to a first result, and for each call."""
    (data,) = entry["inputs"]
    request = {
        "model": [str(folder / entry["symbol"]), str(folder / entry["params"]), data["name"]],
        "shape": [batch, *data["shape"][1:]],
        "scale": float(abs(np.load(folder / entry["expected"])[data["key"]]).max()),
        "outputs": str(Path(scratch, "outputs.npz")),
    }
    starts, reference = {}, None
    for worker in workers:
        for way in WAYS:
            start = worker.ask(way=way, **request)
            outputs = list(np.load(request["outputs"]).values())
            reference = reference or outputs
            pairs = zip(outputs, reference, strict=True)
            error = np.max([abs(y - wanted).max() / abs(wanted).max() for y, wanted in pairs])
            if error <= 1e-4:
                starts[worker, way] = start
                continue
            message = f"{entry['id']}: {worker.label} ({way}) is off by {error:.1e}"
            if worker is workers[0] or way == WAYS[0]:
                sys.exit(message)
            print(f"{message}, and so is not timed", file=sys.stderr)
    times = {key: [] for key in starts}
    for _ in range(rounds):
        for (worker, way), start in starts.items():
            count = 1 + int(SECONDS_A_TURN / start["each"])
            times[worker, way].append(worker.ask(way=way, count=count))
            time.sleep(0.02)  # so that its threads have stopped spinning
    medians = {key: np.median(seconds) for key, seconds in times.items()}
    return [
        (starts[worker, WAYS[0]]["first"], min(medians.get((worker, w), np.inf) for w in WAYS))
        for worker in workers
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--mxnet", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--only", default="", help="time the models whose names contain this")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    if not (options.folder and options.mxnet):
        parser.error("give the folder of models, and at least one --mxnet")
    workers = [Worker([sys.executable], "ndengine")]
    workers += [Worker(shlex.split(command), "mxnet") for command in options.mxnet]
    entries = json.loads((options.folder / "manifest.json").read_text())["entries"]
    print("| Model | Batch | ndengine, ms | MXNet, ms | Speed-up | First result, ms | In MXNet |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for entry in entries:
            if entry["kind"] != "public_model" or options.only not in entry["id"]:
                continue
            for batch in options.batches:
                (first, each), *peers = measure(
                    workers, options.folder, entry, batch, options.rounds, scratch
                )
                their_first, their_each = min(peers, key=lambda pair: pair[1])
                print(
                    f"| {entry['id'].removeprefix('public/')} | {batch} | {each * 1e3:.3g}"
                    f" | {their_each * 1e3:.3g} | {their_each / each:.1f} | {first * 1e3:.0f}"
                    f" | {their_first * 1e3:.0f} |",
                    flush=True,
                )
    for worker in workers:
        worker.process.communicate()


if __name__ == "__main__":
    main()
