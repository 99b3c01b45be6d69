"""The training examples learn."""

import re
import runpy
import sys

import numpy as np
import pytest
from places import EXAMPLES
from sklearn.datasets import load_digits


@pytest.fixture
def run(monkeypatch):
    """Run an example as a script, and return its variables."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


@pytest.mark.parametrize("seed", [0, 1])
def test_digits(run, seed):
    assert run("train_digits.py", "--seed", seed)["accuracy"] >= 0.97


def test_the_convolutional_network(run, tmp_path, capsys):
    digits = load_digits()
    for part, rows in ("train", slice(500)), ("t10k", slice(500, 700)):
        for kind, values in ("images", 15 * digits.images[rows]), ("labels", digits.target[rows]):
            header = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes()
            path = tmp_path / f"{part}-{kind}-idx{values.ndim}-ubyte"
            path.write_bytes(header + values.astype("uint8").tobytes())
    plot = tmp_path / "plot.png"
    run("train_fashion.py", "--quick", "--epochs", 20, "--data", tmp_path, "--plot", plot)
    assert float(capsys.readouterr().out.split("accuracy: ")[-1].split("%")[0]) > 80
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_text(run, tmp_path, model):
    text, plot = tmp_path / "text.txt", tmp_path / "plot.png"
    text.write_text("the quick brown fox jumps over the lazy dog " * 20)
    found = run("train_text.py", model, "--quick", "--steps", 300, "--text", text, "--plot", plot)
    assert found["held_out"] < 1.5
    assert plot.exists()


def test_the_sparse_text_classifier_beats_guessing(run, capsys):
    run("train_sparse_text.py", "--epochs", 2)
    accuracy, guessing = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > guessing + 30
