"""Compile C++ libraries against lib_api.h from MXNet's wheels. Results are cached by content.

`$MXNET_HEADERS/<version>/` holds each wheel's lib_api.*, as .ci/run arranges. Otherwise the files
come from an installed MXNet 2.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from places import CACHE, MXNET

#: The definitions that version 11 added. The wheel of version 10 has no lib_api.cc of its own.
_ADDED_IN_11 = re.compile(
    r"^(?:mxnet::ext::CustomStatefulOp(?:Wrapper)?::~?CustomStatefulOp|MX_VOID_RET _opCallDestroy)"
    r"(?:[^\n]*[;}]\n|.*?^}\n)",
    re.DOTALL | re.MULTILINE,
)


def _shipped(version, name):
    if folder := os.environ.get("MXNET_HEADERS"):
        return Path(folder, version, name).read_text()
    found = MXNET.glob(f"lib/*/site-packages/mxnet/**/{name}") if version == "1.9.1" else ()
    for path in found:
        return path.read_text()
    pytest.skip(f"{name} of MXNet {version} is not at hand; see MXNET_HEADERS in .ci/run")


def _built(name, files, *arguments):
    """The file `name`, which g++ makes in a folder that holds `files`."""
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    key = hashlib.sha256(repr((files, arguments)).encode()).hexdigest()[:24]
    path = CACHE / "ndengine" / "test-libraries" / f"{key}-{name}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "mxnet").symlink_to(".")
            for file, text in files.items():
                Path(folder, file).write_text(text)
            command = ["g++", "-std=c++11", "-fPIC", "-I.", *arguments, "-o", name]
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, name).replace(path)
    return str(path)


def bare_library(source):
    """A library that does not use the header."""
    return _built("bare.so", {"source.cc": source}, "-shared", "source.cc")


def library(path, version=11):
    """The library for a source file, built against this version of the header."""
    header = {"lib_api.h": _shipped("1.9.1" if version == 11 else "1.8.0.post0", "lib_api.h")}
    glue = _shipped("1.9.1", "lib_api.cc")
    glue = glue if version == 11 else _ADDED_IN_11.sub("", glue)
    shared = _built("lib_api.o", header | {"lib_api.cc": glue}, "-c", "lib_api.cc")
    files = header | {"source.cc": Path(path).read_text()}
    return _built("library.so", files, "-shared", "source.cc", shared)
