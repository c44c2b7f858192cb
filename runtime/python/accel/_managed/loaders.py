"""A script's DataLoader, taken apart so that any worker can load any of its batches."""

import itertools
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from accel._data.batches import Batches
from accel._data.feed import Feed
from accel._data.randomness import SAMPLING, reseed, seed_all, seed_of_epoch
from accel._data.reader import Reader, Stream
from accel._errors import UsageError


@dataclass
class _Unbatched:
    """The collate function of a loader whose data set makes the batches itself."""

    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


class LoaderParts:
    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, DataLoader):
            raise UsageError(
                f"accel cannot share out the batches of a {type(loader).__name__}, which is no "
                "DataLoader; run the script without --managed"
            )
        self.streams = isinstance(loader.dataset, IterableDataset)
        self.loaders: int = loader.num_workers
        grouping: Any = loader.batch_sampler
        collate = loader.collate_fn if grouping is not None else _Unbatched(loader.collate_fn)
        self.batches = Batches(loader.dataset, collate)
        self.grouping = BatchSampler(loader.sampler, 1, False) if grouping is None else grouping
        # A batch sampler of another class may make batches of any size, in any way.
        self.is_regular = type(self.grouping) is BatchSampler
        self.sampler: Any = getattr(self.grouping, "sampler", None)
        self.size: int = getattr(self.grouping, "batch_size", None) or 1
        self.drop_last = bool(getattr(self.grouping, "drop_last", False))
        if isinstance(self.sampler, DistributedSampler):
            raise UsageError(
                "accel shares a loader's batches among the workers, so a DistributedSampler would "
                "split them twice; leave it out, or run the script without --managed"
            )
        self._stream: Stream | None = None

    def _read(self, items: Any, size: int, seed: int, epoch: int) -> Iterator[list[Any]]:
        self._stream = self._stream or Stream(items)
        reader = Reader(
            self._stream, lambda *_: (None, 0), seed=seed, epoch=epoch, micro_batch=size,
            global_batch=size,
        )  # fmt: skip
        return iter(reader.read, [])

    def draw(self, seed: int, epoch: int) -> Iterator[list[Any]]:
        """Each batch's indices, or for a stream its items. They are the same on every rank."""
        if self.streams:
            found = self._read(self.batches.samples, self.size, seed, epoch)
            return (items for items in found if len(items) == self.size or not self.drop_last)
        if getattr(self.sampler, "generator", False) is None:
            self.sampler.generator = torch.Generator()  # as Accelerate does, but only for several
        if hasattr(self.batches.samples, "set_epoch"):
            self.batches.samples.set_epoch(epoch)
        if not isinstance(self.sampler if self.is_regular else self.grouping, Sized):
            return map(
                list, itertools.chain.from_iterable(self._read(self.grouping, 1, seed, epoch))
            )
        seed_all(seed_of_epoch(seed, epoch), SAMPLING)
        reseed(self.grouping, epoch, seed_of_epoch(seed, epoch))
        # Whole, since a sampler may draw as it goes, from generators that each batch seeds anew.
        return iter([list(indices) for indices in self.grouping])

    def feed(self, orders: Iterator[tuple[list[Any], int]], device: torch.device) -> Feed:
        """Loads what `draw` has given, each under a seed. A stream's items are here already."""
        if self.streams:
            return Feed(lambda order: self.batches.of_samples(*order), orders, 0, device)
        return Feed(self.batches.of_order, orders, self.loaders, device)
