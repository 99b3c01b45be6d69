"""Replace a file in one step, so that a crash or a full disk leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ndengine.errors import DTypeError, MXNetError, blame

FileName = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(caller: str, name: FileName) -> Iterator[Path]:
    """A path to write to, which takes the place of `name` if the `with` block ends well.

    A symbolic link is followed, and an old file's permissions are kept. A device or a pipe cannot
    be replaced, and so is written directly.
    """
    if not isinstance(name, str | os.PathLike):
        raise DTypeError(f"{caller}: expected a file name, got {type(name).__name__}.")
    try:
        if os.path.exists(name) and not os.path.isfile(name):
            yield Path(name)
            return
        target = Path(os.path.realpath(name))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only")
        # Only its owner can enter the folder, so private data is never readable on the way.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder, Path(name).name)  # whose ending may choose a format
            draft.touch()
            old = (target if target.exists() else draft).stat()
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if hasattr(os, "chown"):
                with contextlib.suppress(PermissionError):
                    os.chown(draft, -1, old.st_gid)
                    os.chown(draft, old.st_uid, -1)
            draft.chmod(stat.S_IMODE(old.st_mode))
            draft.replace(target)
    except MXNetError:  # such as that of an inner `replacing`, which names its own file
        raise
    except OSError as error:  # which would name the draft
        raise blame(f"{caller}: {name}", type(error)(error.strerror or str(error))) from error
