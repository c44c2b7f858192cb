"""Loads micro-batches in a given order: in this process, or ahead of time in a DataLoader's."""

import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

# These reach every process of a job, and the loaders must live until the step has been saved.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _Loading(Dataset[Any]):
    load: Callable[[Any], Any]

    def __getitem__(self, order: Any) -> Any:
        return self.load(order)


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_loader(_number: int) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def moved(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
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
    """Gives `load(order)` for each order. They are read in this thread, as far as it prefetches."""

    def __init__(
        self, load: Callable[[Any], Any], orders: Iterator[Any], workers: int, device: torch.device
    ) -> None:
        self._results: Iterator[Any] = map(load, orders)
        if workers == 0:
            return
        loader = DataLoader(
            _Loading(load),
            batch_size=None,
            sampler=orders,
            collate_fn=_as_it_is,
            num_workers=workers,
            worker_init_fn=_start_loader,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self._results = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        return next(self._results)

    def close(self) -> None:
        getattr(self._results, "_shutdown_workers", lambda: None)()
        for process in getattr(self._results, "_workers", ()):
            process.kill()  # it would ignore the TERM that Python sends at its exit
