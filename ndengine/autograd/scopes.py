"""The `with` blocks that turn recording and training mode on and off."""

from __future__ import annotations

from contextlib import ContextDecorator

from ndengine.modes import thread


class _Scope(ContextDecorator):
    """Written out, not built on `modes.changed`, because a small training step would feel that."""

    def __init__(self, recording: bool | None, training: bool) -> None:
        self._recording, self._training = recording, training
        self._outer: list[tuple[bool, bool]] = []

    def _recreate_cm(self) -> _Scope:
        return _Scope(self._recording, self._training)

    def __enter__(self) -> None:
        modes = thread.modes
        self._outer.append((modes.recording, modes.training))
        modes.training = self._training
        if self._recording is not None:
            modes.recording = self._recording

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes = thread.modes
        modes.recording, modes.training = self._outer.pop()


def record(train_mode: bool = True) -> _Scope:
    """Put the ops in the block on the tape, so that `backward` can differentiate them."""
    return _Scope(True, bool(train_mode))


def pause(train_mode: bool = False) -> _Scope:
    """Keep the ops in the block off the tape."""
    return _Scope(False, bool(train_mode))


def train_mode() -> _Scope:
    """Have ops such as dropout act as in training, whether or not they are recorded."""
    return _Scope(None, True)


def predict_mode() -> _Scope:
    """Have ops such as dropout act as in inference, whether or not they are recorded."""
    return _Scope(None, False)
