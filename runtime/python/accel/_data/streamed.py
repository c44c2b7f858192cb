"""Micro-batches from a stream: an iterable data set, or a sampler that has no length."""

import ctypes as c
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel._data.batches import Batches
from accel._data.feed import moved
from accel._data.fingerprint import fingerprint
from accel._data.randomness import undisturbed
from accel._data.reader import Bookmark, Found, Progress, Reader, Stream, StreamChanged, Wanted
from accel._data.source import MicroBatch, Source
from accel._errors import UsageError
from accel._native import library as raw
from accel._native.session import Session, say
from accel._state.objects import Objects

_SECONDS_BETWEEN_LINES = 5
# Training waits for up to three replays in a recovery in place, and for one in a restart.
_LONGEST_REPLAY_S = 30
_SLOW_TO_REPLAY = b"the stream has no state to seek by, and takes long to replay"
# What the items at a position depend on, since the generators are seeded for each micro-batch.
_SETTINGS = "training.seed", "training.micro_batch", "training.global_batch"


class Streamed(Source):
    def __init__(
        self,
        session: Session,
        batches: Batches,
        loaders: int,
        device: torch.device,
        sampler: Any = None,
        grouped: bool = False,
    ) -> None:
        """With a `sampler` the items are its indices, or if `grouped` its lists of them."""
        super().__init__(session, batches, loaders, device)
        self._stream = Stream(batches.samples if sampler is None else sampler)
        self._collate = _Collating(batches, indexed=sampler is not None, grouped=grouped)
        self._bookmark: Bookmark | None = None
        self._found: dict[int, Found] = {}  # this step's, by number and without their data
        self._everyones: list[dict[int, Found]] = []
        self._catching_up_to = 0

    def length(self) -> int:
        return raw.STREAM

    def register(self, objects: Objects) -> None:
        def put(saved: Any) -> None:
            self._bookmark = Bookmark(*saved) if saved else None

        super().register(objects)  # for a data set that a sampler indexes
        objects.register("accel/stream", lambda: self._bookmark, put)

    def _reader(self, epoch: int) -> Reader:
        session = self._session
        return Reader(
            self._stream,
            self._collate,
            seed=session.lib.accel_seed(session.handle),
            epoch=epoch,
            micro_batch=int(session.setting("training.micro_batch")),
            global_batch=int(session.setting("training.global_batch")),
            bookmark=self._bookmark,
        )

    def _loader(self, epoch: int) -> Callable[[Any], Any]:
        return self._reader(epoch)

    def _order(self, batch: raw.BatchFacts) -> Any:
        is_skipped = self._session.lib.accel_skips(self._session.handle, batch.step)
        return Wanted(batch.indices[0], batch.seed, collates=not is_skipped)

    def _orders(self) -> Iterator[Any]:
        while self._catching_up_to:
            yield Wanted(self._catching_up_to, None)
        yield from super()._orders()

    def _refuse_unrepeatable(self) -> None:
        """Now, rather than at a resume that may be weeks away."""
        with undisturbed():
            first, again = (fingerprint(self._reader(0).read()) for _ in range(2))
        if first != again:
            raise UsageError(
                f"the {self._stream.kind} gives other items each time that it is read, so a run "
                "could not be resumed; let it begin again in __iter__, and shuffle with a fixed "
                "seed, the global generators, or the epoch that its set_epoch is given"
            )

    def _gives_parents_items(self, mark: Bookmark) -> bool | None:
        """Reads the bookmark's window as the parent did. None if a stop cuts that short."""
        session = self._session
        seed, micro_batch, global_batch = (session.parents(name) or 0 for name in _SETTINGS)
        reader = Reader(
            self._stream,
            self._collate,
            seed=seed,
            epoch=mark.epoch,
            micro_batch=micro_batch,
            global_batch=global_batch,
            bookmark=mark,
        )
        end = mark.start + global_batch
        # The checkpoint that follows those hooks is the fork's own, so it needs the answer.
        may_stop = not session.lib.accel_has_hooks_due(session.handle)
        try:
            while reader.catch_up(end).position < end:
                if may_stop and session.lib.accel_stop_is_pending(session.handle):
                    return None
                session.call("long_work", 0)
        except StreamChanged:
            return False
        except Exception:  # another kind of stream may fail in any way on the parent's state
            if mark.state is None:
                raise
            return self._gives_parents_items(mark._replace(state=None))
        return True

    def _adapt_to_fork(self) -> None:
        session, mark = self._session, self._bookmark
        cursor = session.tell()
        if not mark or mark.epoch != cursor.epoch:
            return
        tell = say if session.rank == 0 else lambda _: None
        tell(f"comparing the {self._stream.kind} with the parent's, at item {mark.start:,}")
        with undisturbed():
            answers = session.gather_objects(self._gives_parents_items(mark))
        if None in answers:
            return  # no step will follow
        if not all(answers):
            tell(f"it gives other items, so epoch {cursor.epoch} begins again")
            cursor.position = 0
            session.call("seek", c.byref(cursor))
        if not all(answers) or self._differs_from_parent(*_SETTINGS):
            self._bookmark = None

    def begin_loop(self) -> None:
        session = self._session
        if not (upcoming := session.lib.accel_peek(session.handle, 0)):
            return
        if upcoming.contents.is_audit and upcoming.contents.step > session.tell().step + 1:
            return  # this worker has no micro-batches of its own, and nobody should wait for it
        epoch, position = upcoming.contents.epoch, upcoming.contents.indices[0]
        if not self._bookmark:
            self._refuse_unrepeatable()
        if start := position - position % int(session.setting("training.global_batch")):
            self._catch_up(epoch, start)

    def _catch_up(self, epoch: int, position: int) -> None:
        """Brings every reader to the position, in short stretches, so that it is seen to move."""
        session, began = self._session, time.monotonic()
        tell = say if session.rank == 0 else lambda _: None
        tell(f"finding the stream's place: item {position:,} of epoch {epoch}")
        self._catching_up_to, arrived, told = position, 0, began
        feed = self._feed_of(epoch)
        while arrived < max(self._loaders, 1):
            if session.lib.accel_stop_is_pending(session.handle):
                self._catching_up_to = 0
                return  # at most the open step will follow
            progress: Progress = next(feed)
            arrived = arrived + 1 if progress.position == position else 0
            session.call("long_work", 0)
            if time.monotonic() - told >= _SECONDS_BETWEEN_LINES:
                told = time.monotonic()
                share = f"{progress.position / position:.0%}"
                tell(f"replaying the stream: item {progress.position:,} of {position:,} ({share})")
        self._catching_up_to = 0
        if progress.seek_failed:
            tell(f"the {self._stream.kind}'s own state did not lead back to the same items")
        way = "a replay" if progress.items_read >= position else "a seek and a replay"
        seconds = time.monotonic() - began
        tell(f"found it by {way} of {progress.items_read:,} items, in {seconds:.1f} s")

    def follow_dealing(self) -> None:
        super().follow_dealing()
        self._found = {}

    def take(self, batch: raw.BatchFacts) -> MicroBatch:
        found = self._load(batch)
        while isinstance(found, Progress):  # asked for ahead, while it was catching up
            found = next(self._feed_of(batch.epoch))
        if not batch.is_audit:
            self._found[batch.number] = found._replace(data=None)
        return MicroBatch(moved(found.data, self._device), found.items, found.samples)

    def collect(self) -> None:
        self._everyones = self._session.gather_objects(self._found)

    def end_step(self, step: raw.StepFacts) -> None:
        parts = self._everyones
        found = {number: each for part in parts for number, each in part.items()}
        first = found[0]
        for rank, part in enumerate(parts):
            if any(each.first_fingerprint != first.fingerprint for each in part.values()):
                raise UsageError(
                    f"the {self._stream.kind} gives ranks 0 and {rank} different items in step "
                    f"{step.number}; it must give every rank the whole stream, in one order, so do "
                    "not split it by rank, and give its shuffle a seed"
                )
        earlier = self._bookmark
        if (
            not first.state
            and earlier
            and earlier.state is not None
            and earlier.epoch == step.epoch
        ):
            return  # a seek to that one still saves most of the replay
        is_whole = self._session.group().count == self._session.workers
        if not first.state and first.reading_s > _LONGEST_REPLAY_S and is_whole:
            self._session.call("forgo_recovery", _SLOW_TO_REPLAY)
        state = torch.frombuffer(bytearray(first.state), dtype=torch.uint8) if first.state else None
        fingerprints = [found[number].fingerprint for number in sorted(found)]
        self._bookmark = Bookmark(step.epoch, first.position, fingerprints, state)


class _Collating:
    """An object of its own, since loader processes that are not forked get it as a pickle."""

    def __init__(self, batches: Batches, indexed: bool, grouped: bool) -> None:
        self._batches, self._indexed, self._grouped = batches, indexed, grouped

    def __call__(self, items: list[Any], seed: int) -> tuple[Any, int]:
        if not self._indexed:
            return self._batches.of_samples(items, seed), len(items)
        indices = list(items[0]) if self._grouped else items
        if not indices:
            raise UsageError("the batch sampler gave an empty batch")
        return self._batches.of_order((indices, seed)), len(indices)
