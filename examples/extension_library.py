"""Load a binary extension, and differentiate its operator. The library suits MXNet as it is.

pip download --no-deps mxnet==1.9.1 && unzip -j mxnet-1.9.1-*.whl '*/lib_api.*' -d api
ln -s . api/mxnet
g++ -std=c++11 -shared -fPIC -Iapi examples/extension_library.cc api/lib_api.cc -o shrink.so
python examples/extension_library.py shrink.so
"""

import os
import sys

import ndengine as mx

mx.library.load(os.path.abspath(sys.argv[1]))

x = mx.np.array([-3, -0.5, 0.25, 2])
x.attach_grad()
with mx.autograd.record():
    y = mx.npx.softshrink(x, amount=1)
y.backward()
print("values:", y.tolist())
print("slopes:", x.grad.tolist())
