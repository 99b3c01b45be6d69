"""Datasets, and the loader that turns them into batches."""

from ndengine.gluon.data import batchify, vision
from ndengine.gluon.data.dataloader import DataLoader
from ndengine.gluon.data.dataset import ArrayDataset, Dataset, SimpleDataset
from ndengine.gluon.data.sampler import (
    BatchSampler,
    FilterSampler,
    IntervalSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

__all__ = [
    "ArrayDataset", "BatchSampler", "DataLoader", "Dataset", "FilterSampler", "IntervalSampler",
    "RandomSampler", "Sampler", "SequentialSampler", "SimpleDataset", "batchify", "vision",
]  # fmt: skip
