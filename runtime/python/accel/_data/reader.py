"""Reads one epoch of a stream, in whichever process loads the micro-batches.

Every reader goes through all items, a micro-batch at a time, and keeps those that it is asked for.
The generators are seeded by the position, so what it finds does not depend on what it keeps.
"""

import copy
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from accel._data.fingerprint import fingerprint
from accel._data.randomness import STREAMING, generator_states, reseed, seed_all, seed_of_epoch
from accel._errors import Error, UsageError
from accel._state.codec import decode, encode

# A larger state is taken less often, so that it costs about this many bytes a step.
_STATE_BYTES_A_STEP = 1 << 16
_SECONDS_BETWEEN_REPORTS = 0.25


class StreamChanged(Error):
    """The stream does not give what its bookmark remembers."""


class Bookmark(NamedTuple):
    """A finished step's window, by which a resume finds its place and checks it."""

    epoch: int
    start: int
    fingerprints: list[int]  # of its micro-batches
    state: torch.Tensor | None  # the stream's own, encoded, from just before the window


class Wanted(NamedTuple):
    position: int
    seed: int | None  # None to only catch up with the position, for a while
    collates: bool = True


class Progress(NamedTuple):
    position: int
    items_read: int
    seek_failed: bool


class Found(NamedTuple):
    data: Any
    position: int
    items: int
    samples: int
    fingerprint: int
    first_fingerprint: int  # of the window's first micro-batch, which every reader passes
    state: bytes | None
    reading_s: float  # that this reader has spent in the stream


def _shuffles_in_buffer(layer: Any) -> bool:
    """Looks through the layers of a streaming data set of the `datasets` library."""
    inner = [getattr(layer, "ex_iterable", None), *getattr(layer, "ex_iterables", ())]
    return hasattr(layer, "buffer_size") or any(_shuffles_in_buffer(each) for each in inner if each)


class Stream:
    """The program's iterable, and the ways to put it at a place."""

    def __init__(self, items: Any) -> None:
        self.items, self.kind = items, type(items).__name__
        stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
        self._from_datasets = any(
            kind.__module__.startswith("datasets.") for kind in type(items).__mro__
        )
        if self._from_datasets:  # whose state leaves the shuffle buffer out
            layers = getattr(items, "_ex_iterable", None)
            self.can_seek = stateful and layers is not None and not _shuffles_in_buffer(layers)
        else:
            self.can_seek = stateful
        # Others go on from where they were, and a worker may leave an epoch before its end.
        rewinds = stateful and not self._from_datasets
        self._initial = [copy.deepcopy(items.state_dict())] if rewinds else []

    def rewind(self, epoch: int, seed: int) -> None:
        for state in self._initial:
            self.items.load_state_dict(copy.deepcopy(state))
        if self._from_datasets and epoch > 0 and not self._can_reshuffle:
            epoch = 0
        reseed(self.items, epoch, seed_of_epoch(seed, epoch))

    @functools.cached_property
    def _can_reshuffle(self) -> bool:
        """One of `datasets` that has a skip() or a take() fails in any epoch but its first."""
        self.items.set_epoch(1)
        try:
            next(iter(self.items), None)
        except Exception as error:
            if type(error).__name__ != "DataSourcesShufflingDisallowed":
                raise
            warnings.warn(
                "a `datasets` stream with skip() or take() cannot be shuffled anew, so every epoch "
                "has the first one's order; leave items out with filter() instead",
                stacklevel=1,
            )
            return False
        return True

    def sought(self, state: Any) -> Any:
        items = self.items
        # One of `datasets` keeps a loaded state for later passes, and shares it with copy.copy's.
        if self._from_datasets:
            items = object.__new__(type(items))
            vars(items).update(vars(self.items))
        items.load_state_dict(state)
        return items


class Reader:
    def __init__(
        self,
        stream: Stream,
        collate: Callable[[list[Any], int], tuple[Any, int]],
        *,
        seed: int,
        epoch: int,
        micro_batch: int,
        global_batch: int,
        bookmark: Bookmark | None = None,
    ) -> None:
        """`collate` takes items and a seed, and gives the micro-batch and its count of samples."""
        self._stream, self._collate, self._seed, self._epoch = stream, collate, seed, epoch
        self._micro_batch, self._global_batch = micro_batch, global_batch
        self._bookmark = bookmark if bookmark and bookmark.epoch == epoch else None
        self._seeks = bool(self._bookmark and self._bookmark.state is not None and stream.can_seek)
        self._seek_failed = self._has_drawn = False
        self._items_read = self._first_fingerprint = self._next_state_at = 0
        self._reading_s = 0.0
        self._rewind()

    def _rewind(self) -> None:
        self._stream.rewind(self._epoch, self._seed)
        self._source, self._position = self._stream.items, 0
        self._iterator: Iterator[Any] | None = None

    def _seek(self) -> None:
        if self._seeks and self._bookmark and self._bookmark.state is not None:
            self._source = self._stream.sought(decode(self._bookmark.state.numpy().tobytes()))
            self._position = self._bookmark.start

    def _next_items(self, count: int) -> list[Any]:
        seed_all(seed_of_epoch(self._seed, self._epoch, self._position), STREAMING)
        # A seek would draw at other positions than the first reading did, and so other numbers.
        watches = self._stream.can_seek and not self._has_drawn
        before = generator_states(self._source) if watches else None
        if self._iterator is None:
            self._iterator = iter(self._source)
        items = list(itertools.islice(self._iterator, count))
        if len(items) < count:
            self._iterator = iter(())  # some would begin again
        self._has_drawn |= watches and before != generator_states(self._source)
        return items

    def _check_bookmark(self, position: int, items: list[Any]) -> None:
        mark = self._bookmark
        if not mark or not mark.start <= position < mark.start + self._global_batch:
            return
        if fingerprint(items) == mark.fingerprints[(position - mark.start) // self._micro_batch]:
            return
        if not self._seeks:
            raise StreamChanged(
                f"cannot resume: from item {position} of epoch {self._epoch} on, the "
                f"{self._stream.kind} does not give what it gave before. Its data has changed, "
                "or it shuffles without a fixed seed. Restore it, or begin a new run from this "
                "checkpoint with accel-ctl fork"
            )
        self._seeks, self._seek_failed = False, True
        self._rewind()

    def read(self) -> list[Any]:
        """The items of the next micro-batch."""
        if self._iterator is None:
            self._seek()
        position = self._position
        size = min(self._micro_batch, self._global_batch - position % self._global_batch)
        began = time.monotonic()
        items = self._next_items(size)
        self._reading_s += time.monotonic() - began
        self._position += size
        self._items_read += len(items)
        self._check_bookmark(position, items)
        return items

    def _take_state(self) -> bytes | None:
        if (
            not self._stream.can_seek
            or self._has_drawn
            or self._position < max(self._next_state_at, 1)
        ):
            return None
        try:
            state = encode(self._source.state_dict(), f"the {self._stream.kind}'s state")
        except UsageError as error:
            warnings.warn(f"{error}, so a resume will replay the epoch", stacklevel=1)
            self._stream.can_seek = False
            return None
        self._next_state_at = (
            self._position + len(state) // _STATE_BYTES_A_STEP * self._global_batch
        )
        return state

    def catch_up(self, position: int) -> Progress:
        """Reads towards the position, for a while."""
        deadline = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        while self._position < position and time.monotonic() < deadline:
            self.read()
        return Progress(self._position, self._items_read, self._seek_failed)

    def __call__(self, wanted: Wanted) -> Found | Progress:
        # In a loader process a data set would give only that process's share.
        torch.utils.data._utils.worker._worker_info = None
        if wanted.seed is None:
            return self.catch_up(wanted.position)
        start = wanted.position - wanted.position % self._global_batch
        while self._position < start:
            self.read()
        state = self._take_state() if wanted.position == start else None
        own = 0
        while (position := self._position) <= wanted.position:
            items = self.read()
            if position in (start, wanted.position):
                own = fingerprint(items)
            if position == start:
                self._first_fingerprint = own
        data, samples = (
            self._collate(items, wanted.seed) if items and wanted.collates else (None, len(items))
        )
        return Found(
            data, wanted.position, len(items), samples, own, self._first_fingerprint, state,
            self._reading_s,
        )  # fmt: skip
