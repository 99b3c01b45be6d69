"""MXNet 1's names for some cells."""

from ndengine.gluon.rnn import LSTMPCell, VariationalDropoutCell

__all__ = ["LSTMPCell", "VariationalDropoutCell"]
