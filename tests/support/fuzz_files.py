"""Damage files of every format at random, under a cap on memory, and see only clear errors.

python tests/support/fuzz_files.py [seed] [count]
"""

import collections
import io
import random
import re
import resource
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import ndengine as mx
from ndengine import nd, sym

NUMBERS = 0, 1, 2, 3, 12, 65, -1, -2, 255, 2**16, 2**24, 2**31 - 1, -(2**31), 2**40, 2**63 - 1
TOKENS = (
    "null", "true", "-1", "0", "7", "1e999", "99999999999999999999", "[]", "{}", '""', '"(3, 3)"',
    '"None"', '"-1"', '"1000000000"', '"RNN"', '"SliceChannel"', '"_ndengine_add"', "[" * 99,
)  # fmt: skip
_TOKEN = re.compile(rb'"[^"]*"|-?\d+|\[[^\[\]]*\]')


def samples(folder):
    x = nd.array([[0, 1, 2], [0, 0, 0]])
    dense = {"a": x, "b": x.astype("int8"), "c": mx.np.array(True)}
    mixed = dense | {"d": x.tostype("csr"), "e": x.tostype("row_sparse")}
    nd.save(folder / "list", mixed)
    nd.save(folder / "a.safetensors", dense)
    mx.npx.save(folder / "npy", x)
    mx.npx.savez(folder / "npz", **mixed)
    np.savez_compressed(folder / "deflated.npz", a=np.arange(99))
    y = sym.BatchNorm(
        sym.Convolution(sym.var("x", shape=(1, 2, 5, 5)), kernel=(3, 3), num_filter=2)
    )
    y = sym.Pooling(sym.concat(*sym.split(y, num_outputs=2)), kernel=(2, 2), pool_type="avg")
    sym.SoftmaxOutput(sym.np.cumprod(y.as_np_ndarray()).as_nd_ndarray()).save(folder / "json")
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, how = rng.randrange(len(data) + 1), rng.randrange(6)
        tokens = list(_TOKEN.finditer(bytes(data)))
        if how == 0:
            del data[at : at + rng.choice([1, 4, 8, len(data)])]
        elif how == 1:
            data[at : at + rng.randrange(2)] = rng.randbytes(1)
        elif how < 4 or not tokens:
            size = rng.choice([4, 8])
            data[at & -4 : (at & -4) + size] = struct.pack("<q", rng.choice(NUMBERS))[:size]
        else:
            start, stop = rng.choice(tokens).span()
            data[start:stop] = rng.choice([rng.choice(TOKENS).encode(), rng.choice(tokens)[0]])
    return bytes(data)


def damaged_member(content, rng):
    """Damage that the archive's checksums do not give away."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if name == chosen else old.read(name))
    return file.getvalue()


def fuzz(seed, count):
    rng, outcomes = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        originals, path = samples(Path(folder)), Path(folder, "damaged")
        mx.np.ones(1, "bfloat16")
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
        for k in range(count):
            kind = rng.choice(list(originals))
            inside = kind == "npz" and rng.random() < 0.5
            path.unlink(missing_ok=True)  # overwriting makes some file systems wait for the disk
            path.write_bytes((damaged_member if inside else damaged)(originals[kind], rng))
            try:
                found = (sym.load if kind == "json" else nd.load)(path)
            except mx.MXNetError as error:
                unclear = isinstance(error, MemoryError | OSError) or str(path) not in str(error)
                assert not unclear, f"seed {seed}, case {k}, {kind}: {error!r}"
                outcomes["refused"] += 1
            else:
                found.tojson() if kind == "json" else nd.save(io.BytesIO(), _savable(found))
                outcomes["read"] += 1
    assert outcomes["read"] and outcomes["refused"]
    return outcomes


def _savable(found):
    return [x for x in (found.values() if type(found) is dict else found) if x.dtype.kind != "c"]


if __name__ == "__main__":
    print(fuzz(*map(int, sys.argv[1:] + ["0", "100000"][len(sys.argv) - 1 :])))
