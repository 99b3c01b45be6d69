"""Run the op table, the engine and stream tests and the examples on a real GPU.

python tests/gpu/run.py [options for pytest]

ndengine need not be installed. Without a GPU this fails; plain `pytest` then uses a simulator.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    import ndengine as mx

    try:
        mx.gpu(0).require()
    except mx.MXNetError as error:
        sys.exit(f"tests/gpu/run.py: {error}")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = [
        "-q",
        "--all-gpu",
        "--real-gpu",
        "tests/gpu",
        "tests/engine/test_engine.py",
        *sys.argv[1:],
    ]
    command = [sys.executable, "-m", "pytest", *options]
    sys.exit(subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}))
