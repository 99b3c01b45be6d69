"""Symbols that are built alike in ndengine and in MXNet. As a script, it runs in real MXNet.

`python symbol_cases.py FOLDER` describes each of `classic_symbols` in FOLDER/mxnet.json, and for
each NAME.symbol there, runs it on NAME.inputs.npz and writes NAME.outputs.npz.
"""

import json
import sys
from pathlib import Path

import numpy as np

SHAPE = (2, 4, 6, 6)


def classic_symbols(mx):
    sym = mx.sym
    with mx.name.NameManager(), mx.AttrScope(ctx_group="all"):
        x = sym.var("data", lr_mult=2)
        image = sym.BatchNorm(sym.Convolution(x, kernel=(3, 3), num_filter=2, pad=(1, 1)))
        image = sym.Pooling(sym.LeakyReLU(image, act_type="prelu"), kernel=(2, 2), stride=(2, 2))
        left, right = sym.split(x, num_outputs=2)
        with mx.name.Prefix("inner_"):
            scores = sym.FullyConnected(sym.Dropout(image.flatten()), num_hidden=3)
        state = sym.FullyConnected(sym.ones((2, 5)), num_hidden=3, no_bias=True, name="state")
        return [
            sym.softmax(scores + state),
            sym.Group([1 - left / 2, sym.maximum(left, right) ** 2, (-right > left).sum(axis=1)]),
            sym.LayerNorm(sym.concat(right, left, dim=2).reshape((0, -1))),
            sym.Deconvolution(sym.add_n(left, right, left), kernel=(2, 2), num_filter=1),
        ]


def describe(symbol):
    document = json.loads(symbol.tojson())
    return {
        "nodes": [[x["op"], x["name"], [e[:2] for e in x["inputs"]]] for x in document["nodes"]],
        "arguments": symbol.list_arguments(),
        "states": symbol.list_auxiliary_states(),
        "internals": symbol.get_internals().list_outputs(),
        "groups": {name: attrs["__ctx_group__"] for name, attrs in symbol.attr_dict().items()},
        "shapes": json.loads(json.dumps(symbol.infer_shape(data=SHAPE))),
    }


if __name__ == "__main__":
    import mxnet as mx

    folder = Path(sys.argv[1])
    (folder / "mxnet.json").write_text(json.dumps([describe(x) for x in classic_symbols(mx)]))
    for path in sorted(folder.glob("*.symbol")):
        print(path.name, flush=True)
        symbol, saved = mx.sym.load(str(path)), np.load(path.with_suffix(".inputs.npz"))
        arrays = [mx.np.array(saved[x], dtype=saved[x].dtype) for x in symbol.list_inputs()]
        results = mx.ndarray.CachedOp(symbol)(*arrays, default_device=mx.cpu())
        results = results if isinstance(results, list) else [results]
        np.savez(path.with_suffix(".outputs.npz"), *(x.asnumpy() for x in results))
