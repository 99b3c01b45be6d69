"""Data as other programs save it: text from spreadsheets, and SciPy's sparse matrices."""

import gzip
import io
import warnings

import numpy
import pytest
import safetensors.numpy
import scipy.sparse

import ndengine as mx
from ndengine import gluon, nd, np, npx
from ndengine.errors import FormatError
from ndengine.gluon.data import ArrayDataset, DataLoader, SimpleDataset, batchify


@pytest.fixture
def csv(tmp_path):
    def read(data, width, label=None, **options):
        (x := tmp_path / "x.csv").write_bytes(data)
        (y := tmp_path / "y.csv").write_bytes(label or b"")
        batches = mx.io.CSVIter(x, (width,), 1, y if label else None, **options)
        return [(*batch.data[0].tolist()[0], batch.label[0].item()) for batch in batches]

    return read


SAVED = [b"\xef\xbb\xbf1,2\r\n3,4\r\n", b'"1","2"\n"3","4"', b"1, 2\r\r\n3, 4\r\r\n", b"1,2\r3,4\r"]


@pytest.mark.parametrize("text", [*SAVED, b"1,2,\n3,4,\n,,\n,,\n"])
def test_csv_as_spreadsheets_save_it(csv, text):
    assert csv(text, 2, b'\xef\xbb\xbf"5"\r\n6\r\n\r\n') == [(1, 2, 5), (3, 4, 6)]


@pytest.mark.parametrize(
    ("data", "width", "label", "message"),
    [
        (b"1,2\n\n#N/A,4\n", 2, None, "x.csv: line 3.*'#N/A'"),
        (b"1\n2\n", 1, b"1\n#DIV/0!\n", "y.csv: line 2.*#DIV/0!"),
        (b"a,b\n1,2\n", 2, None, "line 1.*header"),
        (b"1,2\n3,\n", 2, None, "line 2.*from 2 to 1"),
        (b"1,2\n,4\n", 2, None, "line 2.*column 1"),
        (b"1\n\n3\n", 1, None, "x.csv: line 2 is empty"),
        (b"1\n\n3\n4\n", 1, b'1\n2\n""\n4\n', "line . is empty"),
        (b"1,1\n,\n3,3\n", 2, b"1\n2\n3\n", "x.csv has 2 rows, but .*y.csv has 3"),
        (b"1,123456789\n", 2, None, "line 1, column 2: 123456789 would become 123456792"),
        (b"1e40\n", 1, None, "1e40 would become inf"),
        ("1,2".encode("utf-16"), 2, None, "UTF-8"),
        (b"\n", 1, None, "no rows"),
    ],
)
def test_csv_errors_name_their_cause(csv, data, width, label, message):
    with pytest.raises(mx.MXNetError, match=message):
        csv(data, width, label)


def test_csv_keeps_large_numbers(csv):
    assert csv(b"9007199254740993\n", 1, dtype="int64") == [(2**53 + 1, 0)]
    assert csv(b"123456789\n", 1, dtype="float32") == [(123456792, 0)]
    assert csv(b"1.5\n", 1, dtype="bfloat16") == [(1.5, 0)]
    assert csv(b"1.1e11,-inf\n", 2) == [(numpy.float32(1.1e11), -numpy.inf, 0)]
    assert csv(b"1\n\n3\n", 1, b"5\n\n6\n") == [(1, 5), (3, 6)]


@pytest.mark.parametrize("read", [np.loadtxt, np.genfromtxt])
def test_text_readers(read, tmp_path):
    for text in SAVED:
        (path := tmp_path / "x.csv").write_bytes(text)
        assert read(path, delimiter=",").tolist() == [[1, 2], [3, 4]]
    assert read(io.BytesIO(b"# ids\n123456789\n0.1\n")).tolist() == [123456789, 0.1]
    assert read(["1 2"], "int8").dtype == "int8"
    with pytest.raises(FileNotFoundError, match="absent"):
        read(tmp_path / "absent")


def test_a_spreadsheets_error_value_is_no_comment():
    lines = ["1,1", "#N/A,2", "#Note"]
    with pytest.raises(ValueError, match="N/A"):
        np.loadtxt(lines, delimiter=",")
    assert np.genfromtxt(lines, delimiter=",", filling_values=9).tolist() == [[1, 1], [9, 2]]


@pytest.mark.parametrize("name", ["x.txt", "x.txt.gz"])
def test_savetxt_replaces_a_file_in_one_step(name, tmp_path):
    np.savetxt(path := tmp_path / name, np.array([1, 2]), fmt="%d")
    with pytest.raises(ValueError, match="savetxt"):
        np.savetxt(path, np.array([3, numpy.nan]), fmt="%d")
    assert (gzip.decompress if name.endswith("gz") else bytes)(path.read_bytes()) == b"1\n2\n"
    assert np.loadtxt(path).tolist() == [1, 2]
    assert list(tmp_path.iterdir()) == [path]


def test_no_changed_bit_of_an_npz_changes_what_it_holds():
    npx.savez(file := io.BytesIO(), a=np.ones(1), b=np.zeros(1))
    whole = file.getvalue()
    for place in range(8 * whole.index(b"PK\x01\x02"), 8 * len(whole)):
        (data := bytearray(whole))[place // 8] ^= 1 << place % 8
        try:
            found = nd.load_frombuffer(data)
        except FormatError:
            continue
        assert {name: x.tolist() for name, x in found.items()} == {"a": [1], "b": [0]}


@pytest.mark.parametrize("suffix", [".params", ".npz", ".safetensors"])
@pytest.mark.parametrize("name", ["__metadata__", "", "a/", "format", "\0", "\ud800", 70_000])
def test_only_what_loads_is_saved(name, suffix, tmp_path):
    named, path = (
        {name if isinstance(name, str) else "x" * name: nd.ones(1)},
        tmp_path / f"x{suffix}",
    )
    try:
        npx.savez(path, **named) if suffix == ".npz" else nd.save(path, named)
    except mx.MXNetError:
        assert not path.exists()
    else:
        assert list(nd.load(path)) == list(named)


def test_a_repeated_name_in_safetensors():
    data = safetensors.numpy.save({"a": numpy.ones(0), "b": numpy.ones(1)})
    with pytest.raises(FormatError, match="same name"):
        nd.load_frombuffer(data.replace(b'"b"', b'"a"'))


@pytest.mark.parametrize("layer", [gluon.nn.Dense, gluon.rnn.GRU])
def test_tied_parameters_take_only_one_value(layer):
    def pair(tied):
        net = gluon.nn.Sequential()
        net.add(layer(2), layer(2))
        net[1].share_parameters(net[0].collect_params() if tied else {})
        net.initialize()
        net(np.ones((1, 1, 2)))
        return net

    def values(net):
        return {name: p.data().asnumpy() for name, p in net.collect_params().items()}

    before = values(net := pair(True))
    with pytest.raises(ValueError, match=r"'0\..*' and '1\..*' are one shared parameter"):
        net.load_dict(values(pair(False)))
    numpy.testing.assert_equal(values(net), before)
    net.load_dict({name: x * numpy.nan for name, x in before.items()})


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_sparse_parts_in_any_order(dtype):
    parts = [1, 2, 3, 4, 5], [2, 0, 2, 2, 1], [0, 0, 3, 5, 5]
    x = nd.sparse.csr_matrix(parts, dtype=dtype)
    assert x.tolist() == [[0, 0, 0], [2, 0, 4], [0, 5, 4], [0, 0, 0]]
    assert (x.indices.tolist(), x.dtype) == ([0, 2, 1, 2], dtype)
    assert nd.sparse.row_sparse_array(([[1], [2]], [2, 0]), dtype=dtype).tolist() == [[2], [0], [1]]


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
def test_files_of_scipy(kind, tmp_path):
    matrix = kind(([1.0, 2.0, 3.0], [2, 0, 1], [0, 2, 3, 3]), shape=(3, 3))
    scipy.sparse.save_npz(path := tmp_path / "x.npz", matrix)
    assert {name: x.tolist() for name, x in nd.load(path).items()} == {
        "": matrix.toarray().tolist()
    }
    for form in ("csc", "coo", "dia", "bsr"):
        scipy.sparse.save_npz(path, matrix.asformat(form))
        with pytest.raises(FormatError, match=f"{form} form"):
            nd.load(path)


#: So wide that a dense copy of even one row would be refused.
WIDE = scipy.sparse.csr_matrix(([1.0, 2, 3, 4, 5], [9, 7, 5, 3, 1], range(6)), shape=(5, 2**40))
SOURCES = [nd.sparse.csr_matrix, scipy.sparse.csr_matrix, scipy.sparse.csr_array]


def entries(batch):
    assert (batch.stype, batch.shape) == ("csr", (batch.data.size, 2**40))
    assert (batch.indices.asnumpy() == 11 - 2 * batch.data.asnumpy()).all()
    return batch.data.tolist()


@pytest.mark.parametrize("source", [*SOURCES, scipy.sparse.coo_matrix])
@pytest.mark.parametrize(("last", "count"), [("pad", 6), ("discard", 4), ("roll_over", 5)])
def test_an_iterator_keeps_rows_sparse(source, last, count):
    batches, seen = mx.io.NDArrayIter(source(WIDE), WIDE.data, 2, True, last), 0
    for _ in range(2):
        for batch in batches:
            assert entries(batch.data[0]) == batch.label[0].tolist()
            seen += 1
        batches.reset()
    assert seen == count


@pytest.mark.parametrize("source", SOURCES)
def test_a_loader_keeps_rows_sparse(source):
    x = source(WIDE)
    for data in (x, ArrayDataset(x), SimpleDataset(x), [x[k] for k in range(5)]):
        for function in (None, batchify.Stack(), batchify.Pad()):
            loader = DataLoader(data, 3, batchify_fn=function)
            assert list(map(entries, loader)) == [[1, 2, 3], [4, 5]]
    pairs = ArrayDataset(x, WIDE.data)
    for data in (pairs, pairs.transform_first(lambda row: row * 1)):
        for rows, labels in DataLoader(data, 2, shuffle=True):
            assert entries(rows) == labels.tolist()


def test_batches_of_a_row_sparse_array():
    x = nd.sparse.row_sparse_array(([[1, 2]], [1]), shape=(3, 2))
    with warnings.catch_warnings(action="error"):
        batches = (
            next(mx.io.NDArrayIter(x, batch_size=2)).data[0],
            next(iter(DataLoader(ArrayDataset(x), 2))),
        )
    assert [(y.stype, y.tolist()) for y in batches] == [("row_sparse", [[0, 0], [1, 2]])] * 2
