"""From samples, or their indices, to a collated micro-batch."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from accel._data.randomness import LOADING, seed_all
from accel._errors import UsageError

Collate = Callable[[list[Any]], Any]
# A micro-batch's indices and seed.
Order = tuple[list[int], int]


def is_stream(dataset: Any) -> bool:
    """False for a data set with len() and indexing. What is neither is refused."""
    if isinstance(dataset, DataLoader):
        raise UsageError(
            "accel needs the data set itself, not a DataLoader; give its parts as `dataset`, "
            "`sampler`, `collate` and `loader_workers`"
        )
    if isinstance(dataset, IterableDataset):
        return True
    if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"):
        return False
    if isinstance(dataset, Iterator) or not isinstance(dataset, Iterable):
        raise UsageError(
            f"a {type(dataset).__name__} is no data set: it needs len() and indexing, or an "
            "__iter__ that begins again each time"
        )
    return True


@dataclass
class Batches:
    samples: Any
    collate: Collate | None

    def of_samples(self, samples: list[Any], seed: int) -> Any:
        seed_all(seed, LOADING)
        return (self.collate or default_collate)(samples)

    def of_order(self, order: Order) -> Any:
        indices, seed = order
        if type(self.samples) is TensorDataset and not self.collate:
            rows = torch.tensor(indices)
            return [
                tensor.index_select(0, rows.to(tensor.device)) for tensor in self.samples.tensors
            ]
        seed_all(seed, LOADING)
        together = getattr(self.samples, "__getitems__", None)
        samples = together(indices) if together else [self.samples[index] for index in indices]
        return (self.collate or default_collate)(samples)
