"""Install the last commit as a wheel, as an sdist and from git, and train on digits with each.

python tests/project/check_package.py

It needs `build`, git and a package index, and takes a few minutes.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
WITHOUT_EXTRAS = """
import importlib.metadata, pathlib, sys
import ndengine as mx

assert pathlib.Path(mx.__file__).resolve().is_relative_to(pathlib.Path(sys.prefix).resolve())
assert importlib.metadata.version("ndengine") == mx.__version__
x = mx.np.ones((64, 64), "bfloat16")
mx.nd.save("x.safetensors", {"x": mx.npx.gammaln(x @ x / 64)})
assert not mx.nd.load("x.safetensors")["x"].asnumpy().any()
"""


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def check_contents(wheel, sdist, tracked):
    """The wheel has the package and no more; the sdist has all but the hidden files."""
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    wrong = found ^ {name for name in tracked if name.startswith("ndengine/")}
    assert not wrong, f"the wheel lacks, or should lack, {sorted(wrong)}"
    with tarfile.open(sdist) as archive:
        found = {entry.name.partition("/")[2] for entry in archive if entry.isfile()}
    found = {name for name in found if ".egg-info/" not in name} - {"PKG-INFO"}
    wrong = found ^ {name for name in tracked if not name.startswith(".")}
    assert not wrong, f"the sdist lacks, or should lack, {sorted(wrong)}"


def check_install(url, example):
    """In a new environment it works without extras, and the example runs with them."""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python = Path(folder, "env", "Scripts" if os.name == "nt" else "bin", "python")
        install = python, "-m", "pip", "install", "--no-compile"
        run(folder, *install, url)
        run(folder, python, "-c", WITHOUT_EXTRAS)
        run(folder, *install, "ndengine[examples]")  # it is there, so this adds only the extras
        return run(folder, python, example).strip()


def main():
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch, "clone")
        run(scratch, "git", "clone", ROOT, clone)
        tracked = run(clone, "git", "ls-files").splitlines()
        run(scratch, sys.executable, "-m", "build", "--outdir", scratch, clone)
        (wheel,), (sdist,) = (Path(scratch).glob(name) for name in ("*.whl", "*.tar.gz"))
        check_contents(wheel, sdist, tracked)
        sources = {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}
        for kind, url in sources.items():
            print(f"{kind}: {check_install(url, clone / 'examples/train_digits.py')}", flush=True)


if __name__ == "__main__":
    main()
