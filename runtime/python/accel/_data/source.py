"""Where a run's micro-batches come from. This one indexes a data set in the runtime's order."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from accel._data.batches import Batches
from accel._data.contents import fingerprint_of_data
from accel._data.feed import Feed, moved
from accel._native import library as raw
from accel._native.session import Session
from accel._state.objects import Objects


class MicroBatch(NamedTuple):
    data: Any
    items: int  # of the runtime's order; fewer than it asked for at the end of a stream
    samples: int  # the same, unless the items are a batch sampler's batches
    is_audit: bool = False  # only take_share tells

    def report(self, session: Session, facts: raw.BatchFacts) -> None:
        """Tells the runtime where this differs from the open micro-batch as it was handed out."""
        if self.items < facts.count:
            session.call("end_of_stream", self.items)
        if self.samples != self.items:
            session.call("count_samples", self.samples)


def declare_data(session: Session, dataset: Any) -> None:
    """Has the runtime compare the data set between the ranks, and with a checkpoint's."""
    if (found := fingerprint_of_data(dataset)) is not None:
        session.call("fingerprint_data", found.to_bytes(4, "little"), 4)


class Source:
    def __init__(
        self, session: Session, batches: Batches, loaders: int, device: torch.device
    ) -> None:
        self._session, self._batches = session, batches
        self._loaders, self._device = loaders, device
        self._feed: Feed | None = None
        self._epoch = self._taken = self._dealing = 0
        self._lead = 0  # how many of those taken the runtime has yet to hand out
        self._current = raw.BatchFacts()

    def length(self) -> int:
        """The items in an epoch, or raw.STREAM."""
        return len(self._batches.samples)

    def register(self, objects: Objects) -> None:
        """Before the run starts."""
        declare_data(self._session, self._batches.samples)

    def follow_fork(self, objects: Objects) -> None:
        """Once the run has started. Collective."""
        if self._session.parents("samples") is not None:
            self._adapt_to_fork()
            objects.take_snapshots()

    def _adapt_to_fork(self) -> None:
        """Forgets what the parent has saved of its order, if this run has another."""

    def _differs_from_parent(self, *settings: str) -> bool:
        session = self._session
        return any(session.parents(name) != int(session.setting(name)) for name in settings)

    def begin_loop(self) -> None:
        """Before the first step of this process, and whenever the loading starts over."""

    def begin_step(self, step: raw.StepFacts) -> None:
        """Collective; before the step's first micro-batch."""

    def follow_dealing(self) -> None:
        """Before each try at the step's micro-batches. A loss or a replacement changes which are
        this worker's, and so spoils what has been loaded ahead."""
        if self._feed and self._dealing != self._session.group().dealing:
            self.close()
            self.begin_loop()

    def collect(self) -> None:
        """Collective; after each try."""

    def end_step(self, step: raw.StepFacts) -> None:
        """After the last."""

    def _loader(self, epoch: int) -> Callable[[Any], Any]:
        return self._batches.of_order

    def _order(self, batch: raw.BatchFacts) -> Any:
        return batch.indices[: batch.count], batch.seed

    def _orders(self) -> Iterator[Any]:
        """Those of this worker's micro-batches, to the end of the epoch."""
        session, given = self._session, 0
        while True:
            ahead = given - self._taken
            if ahead < 0:
                batch = self._current
            else:
                peeked = session.lib.accel_peek(session.handle, ahead + self._lead)
                if not peeked or peeked.contents.epoch != self._epoch:
                    return
                batch = peeked.contents
            given += 1
            yield self._order(batch)

    def _feed_of(self, epoch: int) -> Feed:
        if not self._feed:
            self._epoch, self._dealing = epoch, self._session.group().dealing
            self._feed = Feed(self._loader(epoch), self._orders(), self._loaders, self._device)
        return self._feed

    def _load(self, batch: raw.BatchFacts) -> Any:
        # Loader processes start anew with each epoch, since their data set may have gone stale.
        if batch.epoch != self._epoch:
            self.close()
        self._current = batch
        self._taken += 1
        return next(self._feed_of(batch.epoch))

    def take(self, batch: raw.BatchFacts) -> MicroBatch:
        """Loads the micro-batch that the runtime has just handed out."""
        return MicroBatch(moved(self._load(batch), self._device), batch.count, batch.count)

    def take_share(self, step: raw.StepFacts) -> list[tuple[MicroBatch, int]]:
        """Loads this worker's micro-batches of a step before any is handed out, and their seeds."""
        session, share = self._session, []
        while (peeked := session.lib.accel_peek(session.handle, self._lead)) and (
            peeked.contents.step == step.number
        ):
            facts = raw.BatchFacts.from_buffer_copy(peeked.contents)  # the next peek overwrites it
            facts.indices = (raw.u64 * facts.count)(*facts.indices[: facts.count])
            self._lead += 1
            share.append((self.take(facts)._replace(is_audit=facts.is_audit), facts.seed))
            session.enter(raw.Phase.DATA)  # for the supervisor, each one is progress
        self._lead = 0
        return share

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed, self._taken = None, 0
