"""The exceptions of ndengine. Each is an `MXNetError` and also the matching built-in."""

import numpy as np


class MXNetError(RuntimeError):
    """Base class of every error that ndengine raises on purpose."""


class ArgumentError(MXNetError, ValueError):
    """An argument has a value that the call cannot use."""


class ShapeError(ArgumentError):
    """The shapes of the operands do not fit together."""


class LinAlgError(ArgumentError, np.linalg.LinAlgError):
    """A matrix lacks a property that the call needs, such as being square or invertible."""


class DeviceError(ArgumentError):
    """A device does not exist, or the operands live on different devices."""


class DTypeError(MXNetError, TypeError):
    """An operand has a type or dtype that the call cannot use."""


class IndexingError(MXNetError, IndexError):
    """An index is malformed or out of range."""


class AxisError(IndexingError, ValueError):
    """An axis does not exist. As in NumPy, this is an IndexError and a ValueError."""


class RangeError(ArgumentError, OverflowError):
    """A number does not fit the dtype that has to hold it."""


class AutogradError(MXNetError):
    """A gradient cannot be computed."""


class TraceError(MXNetError):
    """Code cannot be turned into a graph."""


class NotTraceable(TraceError):
    """The code is fine, but has to run eagerly. A hybridized block then does just that."""


class UnsupportedError(MXNetError, NotImplementedError):
    """The request makes sense, but ndengine does not implement it."""


class FormatError(ArgumentError):
    """A file is damaged, or is not of the kind that was asked for."""


class ParameterMismatch(ArgumentError, AssertionError):
    """A file is sound, but was saved from another model. MXNet raises an `AssertionError`."""


class FileError(MXNetError, OSError):
    """The system could not read or write a file."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class OutOfMemoryError(MXNetError, MemoryError):
    """An allocation failed."""


_COUNTERPARTS: tuple[tuple[tuple[type[BaseException], ...], type[MXNetError]], ...] = (
    ((IndexError, ValueError), AxisError),
    ((IndexError,), IndexingError),
    ((np.linalg.LinAlgError,), LinAlgError),
    ((ValueError,), ArgumentError),
    ((TypeError,), DTypeError),
    ((OverflowError,), RangeError),
    ((MemoryError,), OutOfMemoryError),
    ((NotImplementedError,), UnsupportedError),
    ((FileNotFoundError,), MissingFileError),
    ((OSError,), FileError),
)


def blame(name: str, error: BaseException) -> MXNetError:
    """Restate `error` as an `MXNetError` of the same kind whose message starts with `name`."""
    message = str(error) or type(error).__name__
    if isinstance(error, MXNetError):
        kind = type(error)
    else:
        matches = (
            ours for bases, ours in _COUNTERPARTS if all(isinstance(error, b) for b in bases)
        )
        kind = next(matches, MXNetError)
        if kind is MXNetError and str(error):
            message = f"{type(error).__name__}: {message}"
    restated = kind(message if message.startswith(f"{name}: ") else f"{name}: {message}")
    restated.__cause__ = error.__cause__ if isinstance(error, MXNetError) else error
    return restated
