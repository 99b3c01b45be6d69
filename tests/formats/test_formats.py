"""Files of arrays: round trips, bytes made by hand, wrong files, and saves that fail."""

import io
import os
import pickle
import signal
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from helpers import run_program
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from places import SUPPORT

import ndengine as mx
from ndengine import nd, npx
from ndengine.errors import FormatError
from ndengine.storage import dtypes

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
SAVERS = {
    "list": nd.save,
    "npz": lambda file, named: npx.savez(file, **named),
    "safetensors": nd.save,
}
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX files and signals")


def assert_same(x, values):
    assert (x.shape, x.dtype) == (values.shape, values.dtype)
    assert x.asnumpy().tobytes() == values.tobytes()


def listed(*records, names=()):
    text = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    start = struct.pack("<QQQ", 0x112, 0, len(records))
    return start + b"".join(records) + struct.pack("<Q", len(names)) + text


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def npy(values, **options):
    np.save(file := io.BytesIO(), values, **options)
    return file.getvalue()


def npy_header(text):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


@pytest.mark.parametrize("kind", SAVERS)
@given(
    named=st.dictionaries(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\\"), max_size=5),
        arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0)),
        min_size=1,
        max_size=3,
    )
)
def test_round_trip(tmp_path, kind, named):
    path = tmp_path / f"arrays.{kind}"
    SAVERS[kind](path, {name: mx.np.array(x, x.dtype) for name, x in named.items()})
    for found in nd.load(path), npx.load(path), nd.load_frombuffer(path.read_bytes()):
        assert found.keys() == named.keys()
        for name, values in named.items():
            assert_same(found[name], values)


@pytest.mark.parametrize("kind", SAVERS)
def test_bfloat16_views_and_any_file_name(tmp_path, kind):
    x = mx.np.arange(12).reshape(3, 4).astype("bfloat16")
    SAVERS[kind](tmp_path / f"a.{kind}", {"turned": x.T, "spaced": x[:, ::-2]})
    found = npx.load((tmp_path / f"a.{kind}").rename(tmp_path / "b.json"))
    assert_same(found["turned"], x.asnumpy().T)
    assert_same(found["spaced"], x.asnumpy()[:, ::-2])
    found["turned"] += 1
    assert found["turned"].dtype == dtypes.bfloat16() and found["turned"][0, 0] == 1


@pytest.mark.parametrize("kind", ["list", "npz"])
@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_sparse_round_trip(kind, stype):
    values = np.array([[0, 2, 0], [0, 0, 0], [3, 0, 4]], "float16")
    named = {"a/b": values, "zero": 0 * values}
    named = {name: nd.array(x, dtype=x.dtype).tostype(stype) for name, x in named.items()}
    SAVERS[kind](file := io.BytesIO(), named | {"a/c": nd.ones(1)})
    found = nd.load_frombuffer(file.getvalue())
    assert [x.stype for x in found.values()] == [stype, stype, "default"]
    assert_same(found["a/b"], values)
    assert_same(found["zero"], 0 * values)


def test_containers_and_classes(tmp_path):
    path, x = tmp_path / "x", mx.np.ones(2)
    for data, count in (x, 1), ([x, x], 2), ([], 0):
        nd.save(path, data)
        assert [type(y) for y in nd.load(path)] == [nd.NDArray] * count
    npx.save(path, x)
    assert type(npx.load(path)) is mx.np.ndarray and len(nd.load(path)) == 1
    npx.savez(path, x, file=x)
    assert list(npx.load(path)) == list(np.load(path)) == ["arr_0", "file"]
    with pytest.raises(ValueError, match="arr_0"):
        npx.savez(path, x, arr_0=x)


SHAPE, VALUES = struct.pack("<iqq", 2, 1, 2), struct.pack("<2f", 1.5, -2)
ON_GPU = struct.pack("<iii", 2, 3, 0)
RECORDS = {
    0: struct.pack("<III", 2, 1, 2) + ON_GPU + VALUES,
    1: b"\xc8\xfa\x93\xf9" + SHAPE + ON_GPU + VALUES,
    2: b"\xc9\xfa\x93\xf9\0\0\0\0" + SHAPE + ON_GPU + VALUES,
    3: b"\xca\xfa\x93\xf9\0\0\0\0" + SHAPE + ON_GPU + VALUES,
}


@pytest.mark.parametrize("numpy_shapes", [False, True])
def test_every_version_opens_on_the_cpu(numpy_shapes):
    unset = b"\xc9\xfa\x93\xf9" + bytes(8), b"\xca\xfa\x93\xf9" + struct.pack("<ii", 0, -1)
    with mx.np_shape(numpy_shapes):
        found = nd.load_frombuffer(listed(*RECORDS.values(), *unset))
        nd.save(file := io.BytesIO(), {"é": found[0]})
    assert [x.tolist() for x in found] == [[[1.5, -2]]] * 4 + [[]] * 2
    assert {x.device for x in found} == {mx.cpu()}
    record = RECORDS[2 + numpy_shapes].replace(ON_GPU, struct.pack("<iii", 1, 0, 0))
    assert file.getvalue() == listed(record, names=["é".encode()])


def test_files_of_other_libraries(tmp_path):
    values = np.arange(6).reshape(2, 3)
    kinds = {"f": np.asfortranarray(values), "big": values.astype(">f8"), "c": values * 1j}
    np.savez_compressed(tmp_path / "a.npz", **kinds)
    for name, x in npx.load(tmp_path / "a.npz").items():
        np.testing.assert_array_equal((x + 1).asnumpy(), kinds[name] + 1)
    nd.save(tmp_path / "a.safetensors", {"x": values})
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "a.safetensors")["x"], values
    )
    (flags,) = nd.load_frombuffer(npy(np.array([0, 1, 2], "uint8").view(bool)))
    assert flags.asnumpy().view("uint8").tolist() == [0, 1, 1]


def test_the_malformed_header_of_a_sparse_folder():
    header = npy_header(b"{'descr': '|s3{'descr': '<i8', 'fortran_order': False, 'shape': (), }\n")
    parts = {"data": [5.0], "indices": [1], "indptr": [0, 1], "shape": [1, 2]}
    members = {f"x/{name}.npy": npy(values) for name, values in parts.items()}
    found = nd.load_frombuffer(zipped(members | {"x/format.npy": header + b"csr"}))
    assert found["x"].asnumpy().tolist() == [[0, 5]]
    assert list(nd.load_frombuffer(zipped(members))) == [f"x/{name}" for name in parts]
    members |= {"x/format.npy": header + b"csr", "x/indices.npy": npy([2])}
    with pytest.raises(ValueError, match=r"indices\[0\] is 2"):
        nd.load_frombuffer(zipped(members))


HUGE = npy_header(b"{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000000,), }\n")
WRONG = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML": b"\n<!DOCTYPE html><html>",
    "PyTorch checkpoint": zipped({"archive/data.pkl": b"", "archive/version": b"3"}),
    "is a pickle": pickle.dumps({}, 2),
    "pickled objects": npy(np.array([{}])),
    "sym.load": b'{"nodes": []}',
    "not of arrays": zipped({"readme.txt": b""}),
    "not a file of arrays": b"a,b\n1,2\n",
    "array 1 of 1: it is cut short": listed(RECORDS[2])[:-12],
    "1 bytes follow": listed(RECORDS[2]) + b"\0",
    "same name": listed(RECORDS[2], RECORDS[2], names=[b"a", b"a"]),
    "not UTF-8": listed(RECORDS[2], names=[b"\xff"]),
    "zip archive that is cut short": zipped({"a.npy": npy([1])})[:-9],
    "Bad CRC": zipped({"a.npy": npy(np.int32([77]))}).replace(b"M\0\0\0", b"N\0\0\0"),
    "safetensors file, but": safetensors.numpy.save({"a": np.ones(2)})[:-1],
    "needs 4,000,000,000,000 bytes": HUGE,
    "'a': it is cut short": zipped({"a.npy": HUGE}, zipfile.ZIP_DEFLATED),
    "needs 4,398,046,511,104": listed(RECORDS[2].replace(SHAPE, struct.pack("<iq", 1, 1 << 40))),
    "a list of 1,099,511,627,776": struct.pack("<QQQ", 0x112, 0, 1 << 40),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_file_is_named_with_the_cause(tmp_path, cause):
    (tmp_path / "net.params").write_bytes(WRONG[cause])
    with pytest.raises(FormatError, match=f"^load: .*net.params: .*{cause}"):
        nd.load(tmp_path / "net.params")


def test_a_missing_file_or_folder(tmp_path):
    for call in nd.load, mx.sym.load, lambda path: nd.save(path, []):
        with pytest.raises(FileNotFoundError, match="nowhere") as caught:
            call(tmp_path / "nowhere" / "x")
        assert isinstance(caught.value, mx.MXNetError)


@pytest.mark.parametrize("kind", SAVERS)
def test_there_is_never_a_second_copy(tmp_path, kind):
    path, x = tmp_path / f"big.{kind}", mx.np.ones(4 << 20)
    x.wait_to_read()
    tracemalloc.start()
    try:
        SAVERS[kind](path, {"x": x})
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
        assert nd.load(path)["x"].size == x.size
        assert tracemalloc.get_traced_memory()[1] < 22 << 20
    finally:
        tracemalloc.stop()


def test_a_save_that_is_refused_leaves_the_old_file(tmp_path):
    nd.save(path := tmp_path / "x", [nd.ones(1)])
    before = path.read_bytes()
    for data in [nd.ones(1), mx.np.ones(1, "complex64")], [1], {1: nd.ones(1)}:
        with pytest.raises(TypeError, match=r"^save: .*x: "):
            nd.save(path, data)
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        nd.save(path, [])
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["x"]


@posix
def test_a_full_disk_or_a_kill_leaves_the_old_file(tmp_path):
    names = [str(tmp_path / name) for name in ("a.params", "a.safetensors")]
    for name in names:
        nd.save(name, {"x": nd.ones(1)})
    run_program(
        f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for name in {names}:
            try:
                mx.nd.save(name, {{"x": np.ones(1000)}})
            except OSError as error:
                assert name in str(error) and "too large" in str(error), error
            else:
                raise SystemExit("it was saved")
        """
    )
    assert len(os.listdir(tmp_path)) == 2
    program = "import os, ndengine as mx; os.fsync = lambda _: os.kill(os.getpid(), 9);"
    done = subprocess.run([sys.executable, "-c", f"{program} mx.nd.save({names[0]!r}, [])"])
    assert done.returncode == -signal.SIGKILL
    assert [nd.load(name)["x"].tolist() for name in names] == [[1], [1]]


@posix
@pytest.mark.parametrize("kind", SAVERS)
def test_saving_follows_links_and_keeps_permissions(tmp_path, kind):
    real, link, plain = tmp_path / "real", tmp_path / f"link.{kind}", tmp_path / "plain"
    link.symlink_to(real)
    plain.touch()
    SAVERS[kind](link, {"old": nd.ones(1)})
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    SAVERS[kind](link, {"new": nd.ones(1)})
    assert link.is_symlink() and list(nd.load(real)) == ["new"]
    assert real.stat().st_mode & 0o777 == 0o640


@posix
def test_a_pipe_is_used_as_it_is(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        nd.save(path, [nd.ones(2)])
        assert nd.load(reader)[0].tolist() == [1, 1]
    assert path.is_fifo()


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_damaged_files_give_only_clear_errors():
    script = str(SUPPORT / "fuzz_files.py")
    run_program(f"import runpy; runpy.run_path({script!r})['fuzz'](seed=0, count=3000)")
