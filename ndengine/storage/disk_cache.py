"""Compiled kernels and plans on disk. Any trouble with the cache costs time and nothing else.

An entry is a SHA-256 digest followed by the contents. The digest covers the entry's name too, so
an entry that is damaged, cut short or renamed is a miss. Entries appear by an atomic rename, so
processes may share the folder. A folder or file that another user could write or replace is never
used.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from ndengine import settings

#: When the folder holds more entries or bytes than this, the older half goes.
MAX_ENTRIES, MAX_BYTES = 20_000, 1 << 30
_DIGEST_BYTES, _LARGEST_ENTRY = 32, 64 << 20


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows guards a user's folders by other means
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _guards_its_entries(status: os.stat_result) -> bool:
    """Whether a folder keeps strangers from replacing what this user has put in it."""
    if not hasattr(os, "geteuid"):
        return True
    # Many systems give each user a group of their own, and let it write to every new folder.
    others = stat.S_IWOTH | (0 if status.st_gid == os.getegid() else stat.S_IWGRP)
    closed = status.st_mode & stat.S_ISVTX or not status.st_mode & others
    return status.st_uid in (0, os.geteuid()) and bool(closed)


def _folder() -> str:
    parent = os.fspath(settings.current.cache_dir)
    folder = os.path.join(parent, "kernels")
    if not os.path.isdir(folder):
        for path in (parent, folder):
            Path(path).mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (_guards_its_entries(os.stat(parent)) and _is_private(os.stat(folder))):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def name_for(kind: str, *parts: object) -> str:
    """The name of the entry that some parts determine, through their `repr`."""
    return kind + hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def load(name: str) -> bytes | None:
    """The code stored under `name`, if it is there and whole."""
    try:
        path = os.path.join(_folder(), name)
        status = os.lstat(path)  # opening a pipe would block, and a link could lead anywhere
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_ENTRY:
            return None
        with open(path, "rb", buffering=0) as file:
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry == _seal(name, code) else None


def save(name: str, code: bytes) -> None:
    """Store `code` under `name`, if the folder allows it."""
    with contextlib.suppress(OSError):
        folder = Path(_folder())
        descriptor, draft = tempfile.mkstemp(dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(name, code))
            os.replace(draft, folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        # Names are hashes, so this lists the folder once in 256 saves of small entries.
        if name.endswith("00") or len(code) > MAX_BYTES >> 10:
            _trim(folder)


def _trim(folder: Path) -> None:
    entries = list(folder.iterdir())
    if len(entries) > MAX_ENTRIES or sum(path.stat().st_size for path in entries) > MAX_BYTES:
        entries.sort(key=lambda path: path.stat().st_mtime)
        for path in entries[: len(entries) // 2]:
            path.unlink(missing_ok=True)
