"""Transforms of images, which are `(height, width, channels)` arrays until `ToTensor`.

A size is one number or `(width, height)`. `interpolation` is 0 for nearest, 1 for bilinear, 2 for
bicubic or 3 for area. `ToTensor`, `Normalize` and `Cast` are array ops. The others are computed by
NumPy, have no gradient, and keep the dtype.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy

from ndengine import numpy as np
from ndengine.core import conversion
from ndengine.core.modes import thread
from ndengine.errors import ArgumentError, NotTraceable, ShapeError
from ndengine.gluon.block import Block, HybridBlock
from ndengine.gluon.data.dataset import on_host, stages_of, works_on_host
from ndengine.gluon.data.sampler import happens, host_generator, uniform
from ndengine.gluon.nn import HybridSequential, Sequential
from ndengine.ndarray import NDArray

Size = int | Sequence[int]

#: From red, green and blue to luma and two chroma components, as in NTSC.
_TO_YIQ = numpy.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
#: The principal components of ImageNet's colours (Krizhevsky and others, 2012).
_EIGENVALUES = numpy.array([55.46, 4.794, 1.148])
_EIGENVECTORS = numpy.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, NDArray) else np.array(x, dtype=numpy.asarray(x).dtype)


def _require_image(block: Block, x: Any) -> None:
    if x.ndim not in (3, 4):
        raise ShapeError(
            f"{type(block).__name__}: expected an image with 3 axes, or a batch of them; got shape"
            f" {x.shape}."
        )


class Compose(Sequential):
    """Transforms that are applied one after another."""

    _is_composed = True

    def __init__(self, transforms: Sequence[Block] = ()) -> None:
        super().__init__()
        self.add(*transforms)


class HybridCompose(Compose, HybridSequential):
    """A `Compose` that can be part of a hybrid block."""

    _is_composed = True


class Cast(HybridBlock):
    """Changes the dtype."""

    _works_on_batches = True

    def __init__(self, dtype: Any = "float32") -> None:
        super().__init__()
        self._dtype = dtype

    def forward(self, x: Any) -> Any:
        return _as_array(x).astype(self._dtype)


class ToTensor(HybridBlock):
    """Turns `(H, W, C)` values from 0 to 255 into float32 `(C, H, W)` values from 0 to 1."""

    _works_on_batches = True

    def forward(self, x: Any) -> Any:
        _require_image(self, x)
        return np.moveaxis(_as_array(x), -1, -3).astype("float32") / 255


class Normalize(HybridBlock):
    """`(x - mean) / std` for `(C, H, W)` images. Each is one number, or one for each channel."""

    _works_on_batches = True

    def __init__(self, mean: Any = 0.0, std: Any = 1.0) -> None:
        super().__init__()
        self._mean, self._std = (
            np.array(x, dtype="float64").reshape(-1, 1, 1) for x in (mean, std)
        )

    def forward(self, x: Any) -> Any:
        _require_image(self, x := _as_array(x))
        if {len(self._mean), len(self._std)} - {1, x.shape[-3]}:
            raise ShapeError(
                f"Normalize: {len(self._mean)} means and {len(self._std)} deviations do not fit"
                f" the channels of {x.shape}. It goes after ToTensor."
            )
        dtype = x.dtype if x.dtype.kind == "f" else "float32"
        mean, std = (v.astype(dtype).to_device(x.device) for v in (self._mean, self._std))
        return (x - mean) / std


class RandomApply(Block):
    """Applies a transform with probability `p`."""

    def __init__(self, transforms: Block | Sequence[Block], p: float = 0.5) -> None:
        super().__init__()
        self.transforms = transforms if isinstance(transforms, Block) else Compose(transforms)
        self.p = p

    def forward(self, x: Any) -> Any:
        return self.transforms(x) if happens(self.p) else x

    @property
    def _works_on_host(self) -> bool:
        plain = type(self).forward is RandomApply.forward
        return plain and all(map(works_on_host, stages_of(self.transforms)))

    def _on_host(self, image: Any) -> Any:
        return on_host(stages_of(self.transforms), image) if happens(self.p) else image


class _OnHost(HybridBlock):
    def forward(self, x: Any) -> Any:
        if thread.modes.interceptors:
            raise NotTraceable(f"{type(self).__name__}: it is computed by NumPy.")
        _require_image(self, x := _as_array(x))
        return conversion.from_data(type(x), self._on_host(x.asnumpy()), x.dtype, x.device)

    @property
    def _works_on_host(self) -> bool:
        return type(self).forward is _OnHost.forward

    def _on_host(self, image: Any) -> Any:
        values, dtype = self._apply(image), image.dtype
        if dtype.kind in "iu" and values.dtype.kind == "f":
            values = values.round().clip(numpy.iinfo(dtype).min, numpy.iinfo(dtype).max)
        return values.astype(dtype, copy=False)

    def _apply(self, image: Any) -> Any:
        raise NotImplementedError


# Geometry


@functools.lru_cache(maxsize=256)
def _weights(old: int, new: int, interpolation: int) -> Any:
    """The matrix that resamples one axis. Pixels are squares, and edge pixels are repeated."""
    step, margin = old / new, 2
    starts, sources = numpy.arange(new)[:, None] * step, numpy.arange(-margin, old + margin)
    gap = abs(starts + step / 2 - 0.5 - sources)
    if interpolation == 0:
        weights = (sources == numpy.floor(starts)) * 1.0
    elif interpolation == 1:
        weights = (1 - gap).clip(0)
    elif interpolation == 2:  # Keys's kernel with a = -0.75
        far = -0.75 * (gap - 1) * (gap - 2) ** 2 * (gap < 2)
        weights = numpy.where(gap < 1, (1.25 * gap - 2.25) * gap**2 + 1, far)
    else:
        overlap = numpy.minimum(starts + step, sources + 1) - numpy.maximum(starts, sources)
        weights = overlap.clip(0) / step
    edges = numpy.r_[0, numpy.arange(1, old) + margin]
    return numpy.add.reduceat(weights, edges, axis=1).astype(numpy.float32)


class _Resizing(_OnHost):
    def __init__(self, size: Size, interpolation: int | None = 1) -> None:
        super().__init__()
        self._width, self._height = size if isinstance(size, Sequence) else (size, size)
        self._interpolation = 1 if interpolation is None else interpolation
        if self._interpolation not in range(4) or min(self._width, self._height) < 1:
            raise ArgumentError(
                f"{type(self).__name__}: the size must be positive, and interpolation from 0 to 3;"
                f" got {size} and {interpolation}."
            )

    def _resized(self, image: Any, size: tuple[int, int] | None = None) -> Any:
        for axis, new in zip((-2, -3), size or (self._width, self._height), strict=True):
            if image.shape[axis] != new:
                weights = _weights(image.shape[axis], new, self._interpolation)
                image = numpy.moveaxis(numpy.tensordot(weights, image, (1, axis)), 0, axis)
        return image

    def _cut(self, image: Any, width: int, height: int, across: float, down: float) -> Any:
        """Resize a window, which lies these shares of the way across and down.

        A window that is too large shrinks, and keeps its proportions.
        """
        rows, columns = image.shape[-3:-1]
        scale = min(1, columns / width, rows / height)
        width, height = (max(int(size * scale + 1e-9), 1) for size in (width, height))
        left, top = (
            math.ceil(share * (room + 1)) - 1
            for share, room in ((across, columns - width), (down, rows - height))
        )
        return self._resized(image[..., top : top + height, left : left + width, :])


class Resize(_Resizing):
    """Resizes to `size`. With `keep_ratio`, one number is the new length of the shorter side."""

    def __init__(self, size: Size, keep_ratio: bool = False, interpolation: int = 1) -> None:
        super().__init__(size, interpolation)
        self._keep_ratio = keep_ratio and not isinstance(size, Sequence)

    def _apply(self, image: Any) -> Any:
        if not self._keep_ratio:
            return self._resized(image)
        rows, columns = image.shape[-3:-1]
        side, shorter = self._width, min(rows, columns)
        return self._resized(image, (columns * side // shorter, rows * side // shorter))


class CenterCrop(_Resizing):
    """Cuts `size` out of the middle. A smaller image is scaled up."""

    def _apply(self, image: Any) -> Any:
        return self._cut(image, self._width, self._height, 0.5, 0.5)


class RandomCrop(_Resizing):
    """Cuts `size` out of a random place, after adding `pad` pixels of `pad_value` on each side."""

    def __init__(
        self, size: Size, pad: int | None = None, pad_value: float = 0, interpolation: int = 1
    ) -> None:
        super().__init__(size, interpolation)
        if not isinstance(pad or 0, int | numpy.integer) or (pad or 0) < 0:
            raise ArgumentError(f"RandomCrop: pad must be one number of pixels, not {pad!r}.")
        self._pad, self._pad_value = pad or 0, pad_value

    def _apply(self, image: Any) -> Any:
        if pad := self._pad:  # `numpy.pad` takes five times as long
            *outer, rows, columns, channels = image.shape
            shape = *outer, rows + 2 * pad, columns + 2 * pad, channels
            inner, image = image, numpy.full(shape, self._pad_value, image.dtype)
            image[..., pad:-pad, pad:-pad, :] = inner
        return self._cut(image, self._width, self._height, 1 - uniform(), 1 - uniform())


class RandomResizedCrop(_Resizing):
    """Resizes a random window. `scale` bounds its share of the area, and `ratio` its shape."""

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: int = 1,
    ) -> None:
        super().__init__(size, interpolation)
        self._scale, self._ratio = scale, ratio

    def _apply(self, image: Any) -> Any:
        rng, (rows, columns) = host_generator(), image.shape[-3:-1]
        for _ in range(10):
            area = rng.uniform(*self._scale) * rows * columns
            ratio = math.exp(rng.uniform(math.log(self._ratio[0]), math.log(self._ratio[1])))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= columns and 0 < height <= rows:
                return self._cut(image, width, height, *1 - rng.random(2))
        return self._cut(image, self._width, self._height, 0.5, 0.5)


class CropResize(_Resizing):
    """Cuts out the window whose top left corner is (x, y), and resizes it if `size` is given."""

    def __init__(
        self,
        x: int,
        y: int,
        width: int,
        height: int,
        size: Size | None = None,
        interpolation: int | None = None,
    ) -> None:
        super().__init__(size or (width, height), interpolation)
        self._window = x, y, width, height

    def _apply(self, image: Any) -> Any:
        x, y, width, height = self._window
        part = image[..., y : y + height, x : x + width, :]
        if min(x, y) < 0 or part.shape[-3:-1] != (height, width):
            raise ShapeError(f"CropResize: the window {self._window} is not within {image.shape}.")
        return self._resized(part)


class _Sometimes(_OnHost):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p

    def _apply(self, image: Any) -> Any:
        return self._change(image) if happens(self.p) else image

    def _change(self, image: Any) -> Any:
        raise NotImplementedError


class RandomFlipLeftRight(_Sometimes):
    """Mirrors the image with probability `p`."""

    def _change(self, image: Any) -> Any:
        return image[..., ::-1, :]


class RandomFlipTopBottom(_Sometimes):
    """Turns the image upside down with probability `p`."""

    def _change(self, image: Any) -> Any:
        return image[..., ::-1, :, :]


# Colour


def _luma(image: Any) -> Any:
    return image if image.shape[-1] == 1 else image @ _TO_YIQ[:1].T


class RandomGray(_Sometimes):
    """Takes the colour out with probability `p`."""

    def _change(self, image: Any) -> Any:
        return numpy.broadcast_to(_luma(image), image.shape)


class RandomColorJitter(_OnHost):
    """Changes four properties in a random order.

    Brightness, contrast and saturation are multiplied by a factor within 1 ± their argument. The
    hue turns by up to `hue` half circles.
    """

    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__()
        self._amounts = brightness, contrast, saturation, hue

    def _apply(self, image: Any) -> Any:
        rng = host_generator()
        for kind in rng.permutation(numpy.flatnonzero(self._amounts)):
            amount = self._amounts[kind]
            if kind < 3:
                luma = _luma(image)
                fixed = (0, luma.mean(axis=(-3, -2), keepdims=True), luma)[kind]
                image = fixed + rng.uniform(max(0, 1 - amount), 1 + amount) * (image * 1.0 - fixed)
            elif image.shape[-1] > 1:
                angle = math.pi * rng.uniform(-amount, amount)
                cos, sin = math.cos(angle), math.sin(angle)
                turn = numpy.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
                image = image @ numpy.linalg.solve(_TO_YIQ, turn @ _TO_YIQ).T
        return image


class RandomBrightness(RandomColorJitter):
    """Multiplies the image by a factor within 1 ± `brightness`."""

    def __init__(self, brightness: float) -> None:
        super().__init__(brightness=brightness)


class RandomContrast(RandomColorJitter):
    """Multiplies the distance from the mean grey by a factor within 1 ± `contrast`."""

    def __init__(self, contrast: float) -> None:
        super().__init__(contrast=contrast)


class RandomSaturation(RandomColorJitter):
    """Multiplies each pixel's distance from its own grey by a factor within 1 ± `saturation`."""

    def __init__(self, saturation: float) -> None:
        super().__init__(saturation=saturation)


class RandomHue(RandomColorJitter):
    """Turns the hue by up to `hue` half circles."""

    def __init__(self, hue: float) -> None:
        super().__init__(hue=hue)


class RandomLighting(_OnHost):
    """Adds a colour drawn along the principal components of photographs, scaled by `alpha`."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self._alpha = alpha

    def _apply(self, image: Any) -> Any:
        return image + _EIGENVECTORS @ (_EIGENVALUES * host_generator().normal(0, self._alpha, 3))
