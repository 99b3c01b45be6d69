"""Readers of image datasets in a local folder. Nothing is downloaded.

A sample is `(image, label)`, where the image is a uint8 array of shape `(height, width, channels)`.
`transform`, if given, is a function of both. The default folder is MXNet's, such as
`~/.mxnet/datasets/mnist`, under `$MXNET_HOME` if that is set.
"""

from __future__ import annotations

import gzip
import importlib
import math
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy

from ndengine import numpy as np
from ndengine.errors import ArgumentError, MXNetError
from ndengine.gluon.data.batchify import from_host
from ndengine.gluon.data.dataset import ArrayDataset, Dataset, Gather

__all__ = ["CIFAR10", "CIFAR100", "FashionMNIST", "ImageFolderDataset", "MNIST"]

Folder = str | os.PathLike[str] | None
Transform = Callable[[Any, Any], Any] | None


class MissingFileError(MXNetError, FileNotFoundError):
    """A dataset's file is not in its folder."""


class _InMemory(ArrayDataset):
    _folder: ClassVar[str]

    def __init__(
        self, root: Folder = None, train: bool = True, transform: Transform = None
    ) -> None:
        home = Path(os.environ.get("MXNET_HOME", "~/.mxnet"))
        self._root = Path(root or home / "datasets" / self._folder).expanduser()
        images, labels = self._read(train)
        self._data, self._label = from_host(images, np.ndarray), labels.astype(numpy.int32)
        self._transform = transform

    def _read(self, train: bool) -> tuple[Any, Any]:
        raise NotImplementedError

    def _find(self, *names: str) -> Path:
        for name in names:
            if (self._root / name).is_file():
                return self._root / name
        raise MissingFileError(
            f"{type(self).__name__}: {self._root} has no {names[0]}. ndengine downloads nothing:"
            " put the dataset's files there, or pass their folder as `root`."
        )

    def _columns(self) -> Sequence[Any]:
        return self._data, self._label

    def __getitem__(self, index: Any) -> Any:
        sample = super().__getitem__(index)
        return sample if self._transform is None else self._transform(*sample)

    def _gatherer(self, heavy: bool = False) -> Gather | None:
        return super()._gatherer(heavy) if self._transform is None else None


class MNIST(_InMemory):
    """Handwritten digits of 28 by 28 pixels, from the four IDX files, gzipped or not."""

    _folder = "mnist"

    def _read(self, train: bool) -> tuple[Any, Any]:
        part = "train" if train else "t10k"
        images, labels = self._read_idx(f"{part}-images", 3), self._read_idx(f"{part}-labels", 1)
        if len(images) != len(labels):
            raise ArgumentError(
                f"{type(self).__name__}: {self._root} has {len(images)} images, but"
                f" {len(labels)} labels."
            )
        return images[..., None], labels

    def _read_idx(self, stem: str, ndim: int) -> Any:
        path = self._find(f"{stem}-idx{ndim}-ubyte.gz", f"{stem}-idx{ndim}-ubyte")
        try:
            content = path.read_bytes()
            content = gzip.decompress(content) if path.suffix == ".gz" else content
            magic, *shape = numpy.frombuffer(content, ">u4", 1 + ndim).tolist()
            if magic != 0x800 + ndim:
                raise ValueError(f"it starts with {content[:4]!r}")
            return numpy.frombuffer(content, numpy.uint8, offset=4 + 4 * ndim).reshape(shape)
        except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
            raise ArgumentError(
                f"{type(self).__name__}: {path} is not a whole IDX file: {error}."
            ) from error


class FashionMNIST(MNIST):
    """Pictures of clothes in ten classes, in the format of MNIST."""

    _folder = "fashion-mnist"


class CIFAR10(_InMemory):
    """Colour pictures of 32 by 32 pixels in ten classes, from the unpacked binary version."""

    _folder, _archive = "cifar10", "cifar-10-batches-bin"
    _label_bytes, _label_index = 1, 0

    def _names(self, train: bool) -> list[str]:
        return [f"data_batch_{k}.bin" for k in range(1, 6)] if train else ["test_batch.bin"]

    def _read(self, train: bool) -> tuple[Any, Any]:
        shape, parts = (3, 32, 32), []
        width = self._label_bytes + math.prod(shape)
        for name in self._names(train):
            path = self._find(name, f"{self._archive}/{name}")
            content = numpy.fromfile(path, numpy.uint8)
            if content.size % width or not content.size:
                raise ArgumentError(
                    f"{type(self).__name__}: the {content.size} bytes of {path} are not whole"
                    f" records of {width}."
                )
            parts.append(content.reshape(-1, width))
        records = numpy.concatenate(parts)
        images = records[:, self._label_bytes :].reshape(-1, *shape)
        return images.transpose(0, 2, 3, 1), records[:, self._label_index]


class CIFAR100(CIFAR10):
    """Like CIFAR-10, with 20 classes; or 100, with `fine_label`."""

    _folder, _archive, _label_bytes = "cifar100", "cifar-100-binary", 2

    def __init__(
        self,
        root: Folder = None,
        fine_label: bool = False,
        train: bool = True,
        transform: Transform = None,
    ) -> None:
        self._label_index = int(fine_label)
        super().__init__(root, train, transform)

    def _names(self, train: bool) -> list[str]:
        return ["train.bin" if train else "test.bin"]


class ImageFolderDataset(Dataset):
    """JPEG and PNG files in a folder for each class, read by Pillow. A `flag` of 0 means grey.

    `synsets` lists the classes, and `items` the (path, label) pairs.
    """

    def __init__(
        self, root: str | os.PathLike[str], flag: int = 1, transform: Transform = None
    ) -> None:
        folders = sorted(path for path in Path(root).expanduser().iterdir() if path.is_dir())
        self.synsets = [folder.name for folder in folders]
        self.items = [
            (str(path), label)
            for label, folder in enumerate(folders)
            for path in sorted(folder.iterdir())
            if path.suffix.lower() in (".jpg", ".jpeg", ".png")
        ]
        self._mode, self._transform = "RGB" if flag else "L", transform

    def __getitem__(self, index: Any) -> Any:
        path, label = self.items[index]
        with importlib.import_module("PIL.Image").open(path) as picture:
            image = from_host(numpy.atleast_3d(picture.convert(self._mode)), np.ndarray)
        return (image, label) if self._transform is None else self._transform(image, label)

    def __len__(self) -> int:
        return len(self.items)
