"""A DataLoader that loads whichever micro-batches the runtime says come next."""

import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from accel import _library as raw
from accel._randomness import LOADING, seed_all

# A micro-batch's indices and seed.
Order = tuple[list[int], int]

# These reach every process of a job, and the loaders must live until the step has been saved.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def order_of(batch: raw.BatchFacts) -> Order:
    return batch.indices[: batch.count], batch.seed


@dataclass
class Batches(Dataset[Any]):
    samples: Any
    collate: Callable[[list[Any]], Any] | None

    def __getitem__(self, order: Order) -> Any:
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


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_loader(_number: int) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def moved(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return (
            batch.to(device, non_blocking=True)
            if isinstance(batch, torch.Tensor)
            else batch.to(device)
        )
    if isinstance(batch, Mapping):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


class Feed:
    """`orders` is read in the training thread, as far ahead as the loader prefetches."""

    def __init__(
        self, batches: Batches, orders: Iterator[Order], workers: int, device: torch.device
    ) -> None:
        self._device = device
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=orders,
            collate_fn=_as_it_is,
            num_workers=workers,
            worker_init_fn=_start_loader,
            pin_memory=device.type == "cuda" and workers > 0,
            generator=torch.Generator(),
        )
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self._batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        return batch if self._device.type == "cpu" else moved(batch, self._device)

    def close(self) -> None:
        getattr(self._batches, "_shutdown_workers", lambda: None)()
        for process in getattr(self._batches, "_workers", ()):
            process.kill()  # it would ignore the TERM that Python sends at its exit
