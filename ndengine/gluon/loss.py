"""Losses. Each gives one value for each sample."""

from __future__ import annotations

from typing import Any

from ndengine import npx
from ndengine.gluon.block import HybridBlock


class SoftmaxCrossEntropyLoss(HybridBlock):
    """The negative log-probability of the label, under the softmax of the prediction."""

    def forward(self, pred: Any, label: Any) -> Any:
        return npx.sparse_cross_entropy(pred, label)
