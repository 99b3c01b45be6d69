"""Discrete Fourier transforms. They involve complex numbers, so they have no gradients.

`n` or `s` gives the length of the signal, which is cut or padded with zeros to fit. `norm` says
which direction divides by that length: "backward" (the default), "forward", or "ortho" for both.

>>> from ndengine import np
>>> np.fft.irfft(np.fft.rfft(np.arange(4)))
array([0., 1., 2., 3.])
"""

from __future__ import annotations

from typing import Any

from ndengine.frontend.calls import optional_dtype
from ndengine.imperative import invoke
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.math import fourier
from ndengine.ops.math.fourier import Axes, Sizes
from ndengine.storage.device import Device, choose_device

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm = str | None


def fft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    """The discrete Fourier transform along an axis."""
    return invoke(fourier.fftn, (a,), ((n,), (axis,), norm), ndarray)


def ifft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    """The inverse of `fft`."""
    return invoke(fourier.ifftn, (a,), ((n,), (axis,), norm), ndarray)


def rfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    """`fft` of real numbers, without the negative frequencies of the last axis."""
    return invoke(fourier.rfftn, (a,), ((n,), (axis,), norm), ndarray)


def irfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    """The inverse of `rfft`. By default, the last axis gets an even length."""
    return invoke(fourier.irfftn, (a,), ((n,), (axis,), norm), ndarray)


def hfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    """The real spectrum of a signal with Hermitian symmetry, given its first half."""
    return invoke(fourier.hfft, (a,), ((n,), (axis,), norm), ndarray)


def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    """The inverse of `hfft`."""
    return invoke(fourier.ihfft, (a,), ((n,), (axis,), norm), ndarray)


def fft2(a: Any, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = None) -> ndarray:
    """The discrete Fourier transform over two axes."""
    return invoke(fourier.fftn, (a,), (s, axes, norm), ndarray)


def ifft2(a: Any, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = None) -> ndarray:
    """The inverse of `fft2`."""
    return invoke(fourier.ifftn, (a,), (s, axes, norm), ndarray)


def rfft2(a: Any, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = None) -> ndarray:
    """`fft2` of real numbers, without the negative frequencies of the last axis."""
    return invoke(fourier.rfftn, (a,), (s, axes, norm), ndarray)


def irfft2(a: Any, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = None) -> ndarray:
    """The inverse of `rfft2`. By default, the last axis gets an even length."""
    return invoke(fourier.irfftn, (a,), (s, axes, norm), ndarray)


def fftn(a: Any, s: Sizes = None, axes: Axes = None, norm: Norm = None) -> ndarray:
    """The discrete Fourier transform over some axes; by default, all."""
    return invoke(fourier.fftn, (a,), (s, axes, norm), ndarray)


def ifftn(a: Any, s: Sizes = None, axes: Axes = None, norm: Norm = None) -> ndarray:
    """The inverse of `fftn`."""
    return invoke(fourier.ifftn, (a,), (s, axes, norm), ndarray)


def rfftn(a: Any, s: Sizes = None, axes: Axes = None, norm: Norm = None) -> ndarray:
    """`fftn` of real numbers, without the negative frequencies of the last axis."""
    return invoke(fourier.rfftn, (a,), (s, axes, norm), ndarray)


def irfftn(a: Any, s: Sizes = None, axes: Axes = None, norm: Norm = None) -> ndarray:
    """The inverse of `rfftn`. By default, the last axis gets an even length."""
    return invoke(fourier.irfftn, (a,), (s, axes, norm), ndarray)


def fftfreq(n: int, d: Any = 1.0, device: Device | None = None, *, dtype: Any = None) -> ndarray:
    """The frequency of each result of `fft`, for n points spaced d apart."""
    return invoke(
        fourier.fftfreq, (d,), (n, False, optional_dtype(dtype), choose_device(device)), ndarray
    )


def rfftfreq(n: int, d: Any = 1.0, device: Device | None = None, *, dtype: Any = None) -> ndarray:
    """The frequency of each result of `rfft`, for n points spaced d apart."""
    return invoke(
        fourier.fftfreq, (d,), (n, True, optional_dtype(dtype), choose_device(device)), ndarray
    )


def fftshift(x: Any, axes: int | Axes = None) -> ndarray:
    """Move frequency zero to the middle of some axes; by default, of all."""
    return invoke(fourier.fftshift, (x,), (axes, False), ndarray)


def ifftshift(x: Any, axes: int | Axes = None) -> ndarray:
    """The inverse of `fftshift`."""
    return invoke(fourier.fftshift, (x,), (axes, True), ndarray)
