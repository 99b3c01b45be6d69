"""Time loading a 1 GB array from each format, beside NumPy, and measure the memory that it takes.

    python benchmarks/large_file.py

Each load runs in a new process, from the page cache. The best of three is shown.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ndengine as mx

PROGRAM = """
import sys, time, numpy, ndengine as mx
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
file, before, start = sys.argv[1], peak(), time.perf_counter()
found = {}
print(time.perf_counter() - start, peak() - before)
"""
LOADS = {
    "x.params": ("mx.nd.load(file)", "numpy.fromfile(file, 'uint8')"),
    "x.npy": ("mx.npx.load(file)", "numpy.load(file)"),
    "x.npz": ("mx.npx.load(file)", "numpy.load(file)['x']"),
    "x.safetensors": ("mx.npx.load(file)", "numpy.fromfile(file, 'uint8')"),
}


def measure(load, path):
    command = [sys.executable, "-c", PROGRAM.format(load), path]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(3))


def main():
    x = mx.np.ones(250_000_000)
    savers = {
        "x.npy": lambda path: mx.npx.save(path, x),
        "x.npz": lambda path: mx.npx.savez(path, x=x),
    }
    print("| File | ndengine, s | NumPy, s | Peak memory, GB |\n|---|--:|--:|--:|")
    for name, (ours, theirs) in LOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            savers.get(name, lambda path: mx.nd.save(path, {"x": x}))(path)
            (seconds, peak), (reference, _) = measure(ours, path), measure(theirs, path)
        print(f"| {name} | {seconds:.2f} | {reference:.2f} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
