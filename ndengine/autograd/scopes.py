"""The `with` blocks that turn recording and training mode on and off."""

from __future__ import annotations

from contextlib import ContextDecorator

from ndengine.core.modes import thread


class _Scope(ContextDecorator):
    """Written out, not built on `modes.changed`, because a small training step would feel that.

    It keeps no state of its own, so each of the few kinds is made once and shared.
    """

    def __init__(self, recording: bool | None, training: bool) -> None:
        self._recording, self._training = recording, training

    def __enter__(self) -> None:
        modes = thread.modes
        modes.outer = modes.recording, modes.training, modes.outer
        modes.training = self._training
        if self._recording is not None:
            modes.recording = self._recording

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes = thread.modes
        modes.recording, modes.training, modes.outer = modes.outer


_RECORD, _PAUSE, _AS_BEFORE = (
    (_Scope(recording, False), _Scope(recording, True)) for recording in (True, False, None)
)


def record(train_mode: bool = True) -> _Scope:
    """Put the ops in the block on the tape, so that `backward` can differentiate them."""
    return _RECORD[1 if train_mode else 0]


def pause(train_mode: bool = False) -> _Scope:
    """Keep the ops in the block off the tape."""
    return _PAUSE[1 if train_mode else 0]


def train_mode() -> _Scope:
    """Have ops such as dropout act as in training, whether or not they are recorded."""
    return _AS_BEFORE[1]


def predict_mode() -> _Scope:
    """Have ops such as dropout act as in inference, whether or not they are recorded."""
    return _AS_BEFORE[0]
