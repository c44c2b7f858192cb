"""A prepared DataLoader whose order is a function of the seed and the epoch, and that has a place.

All workers iterate equally often, since the script may make collective calls in its loop. One that
has no batch of its own in an iteration gets a filler: a copy of rank 0's, which counts for nothing.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from accel._data.randomness import FORWARD, seed_all, seed_of_epoch, set_aside
from accel._managed.loaders import LoaderParts
from accel._managed.loops.dealing import deal
from accel._native import library as raw

if TYPE_CHECKING:
    from accel._managed.loops.training import Training


@dataclass
class Place:
    """Where a loader goes on after `load_state`: behind the last batch of a finished update."""

    epoch: int = 0
    batch: int = 0
    is_at_end: bool = False
    is_trained_on: bool = False


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    deck: "Deck"
    epoch: int
    first: int
    reference: int  # the number of workers whose dealing it follows
    accumulation: int
    has_fed: bool = False
    is_open: bool = True
    is_exhausted: bool = False


@dataclass(eq=False)
class Turn:
    """One iteration of the script's loop, on this worker."""

    of: Pass | None  # None if the script has loaded the batch by itself
    window: int  # its first batch
    micro_batches: int  # in the window, over all workers
    iteration: int
    iterations: int  # of the window
    samples: int  # 0 for a filler
    seed: int = 0
    ends_epoch: bool = False
    fetched_with_grad: bool = field(default_factory=torch.is_grad_enabled)
    saw_gather: bool = False

    @property
    def closes_window(self) -> bool:
        return self.iteration == self.iterations - 1


class Deck:
    """A loader's batches, and how far the training has got through them."""

    def __init__(self, loader: Any, number: int) -> None:
        self.plain, self.parts, self.number = loader, LoaderParts(loader), number
        self.place = Place()
        self._next_epoch = 0
        self._restored: Place | None = None
        self._asked_epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self._asked_epoch = epoch

    def restore(self, place: Place) -> None:
        self.place = self._restored = place
        self._next_epoch = place.epoch + place.is_at_end

    def begin(self, skipped_batches: int) -> tuple[int, int]:
        """The epoch and the first batch of a new pass. A restored place overrules a skip."""
        place, epoch = self._restored, self._asked_epoch
        if place and epoch is None and (skipped_batches or not place.is_at_end):
            epoch = place.epoch
        epoch = self._next_epoch if epoch is None else epoch
        return epoch, place.batch if place and place.epoch == epoch else skipped_batches

    def count(self, started: Pass) -> None:
        """A pass uses an epoch up if it is trained on or finished, but not for a mere look."""
        if not started.has_fed:
            self._next_epoch, self._asked_epoch, self._restored = started.epoch + 1, None, None
            self.place = Place(started.epoch, started.first)
        started.has_fed = True

    def windows(
        self, seed: int, started: Pass, reference: int
    ) -> Iterator[tuple[int, list[Any], bool]]:
        """Each window's first batch, its batches' entries, and whether it is the last."""
        drawn: Iterator[Any] = itertools.islice(
            self.parts.draw(seed, started.epoch), started.first, None
        )
        if self.parts.drop_last:  # as Accelerate does, so that no rank lacks a batch
            drawn = itertools.chain.from_iterable(zip(*[drawn] * reference, strict=False))
        size = started.reference * started.accumulation
        first, batches = started.first, list(itertools.islice(drawn, size))
        while batches:
            upcoming = list(itertools.islice(drawn, 1))
            yield first, batches, not upcoming
            first, batches = first + size, upcoming + list(itertools.islice(drawn, size - 1))


class DealtLoader(DataLoader[Any]):
    """It is a DataLoader for `isinstance`, and has the attributes of the one that it stands for."""

    _is_accelerate_prepared = True
    remainder = 0  # Accelerate's count of the samples to keep of a padded last batch

    def __init__(
        self, deck: Deck, training: "Training", accelerator: Any, device: Any, skip: int = 0
    ) -> None:
        self._deck, self._training, self._accelerator = deck, training, accelerator
        self.device, self._skip = device, skip
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_deck").plain, name)

    def __len__(self) -> int:
        """As on the reference number of workers, since scripts count their updates from it."""
        whole, rest = divmod(len(self._deck.plain), self._training.reference)
        self._training.has_told_length = True
        return max(whole + bool(rest and not self._deck.parts.drop_last) - self._skip, 0)

    @property
    def total_batch_size(self) -> int:
        return self._deck.parts.size * self._training.reference

    @property
    def total_dataset_length(self) -> int:
        return len(self._deck.plain.dataset)

    def set_epoch(self, epoch: int) -> None:
        self._deck.set_epoch(epoch)

    def skipping(self, iterations: int) -> "DealtLoader":
        skip = self._skip + iterations
        return DealtLoader(self._deck, self._training, self._accelerator, self.device, skip)

    def _turns(self, started: Pass) -> Iterator[tuple[Turn, list[Any]]]:
        training = self._training
        seed = seed_of_epoch(training.seed, self._deck.number)
        for first, batches, is_last in self._deck.windows(seed, started, training.reference):
            shares = deal(len(batches), started.reference, training.workers)
            own, iterations = shares[training.rank], len(shares[0])
            for iteration, stand_in in enumerate(shares[0]):
                offset = own[iteration] if iteration < len(own) else stand_in
                samples = len(batches[offset]) if iteration < len(own) else 0
                turn = Turn(started, first, len(batches), iteration, iterations, samples)
                turn.seed = seed_of_epoch(seed, started.epoch, first + offset + 1)
                turn.ends_epoch = is_last
                yield turn, batches[offset]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        training, deck, accelerator = self._training, self._deck, self._accelerator
        trains = training.seems_to_train_on(deck)
        epoch, first = deck.begin(self._skip * training.reference)
        started = Pass(
            deck,
            epoch,
            first,
            training.reference if trains else training.workers,
            accelerator.gradient_accumulation_steps,
        )
        turns: collections.deque[Turn] = collections.deque()

        def orders() -> Iterator[tuple[list[Any], int]]:
            for turn, entries in self._turns(started):
                turns.append(turn)
                yield entries, turn.seed

        # An evaluation leaves the script's random numbers as they were.
        put_back = None if trains else set_aside(accelerator.device)
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        training.enter(raw.Phase.DATA if trains else raw.Phase.EVALUATION)
        try:
            with contextlib.closing(deck.parts.feed(orders(), accelerator.device)) as feed:
                for batch in feed:
                    turn = turns.popleft()
                    if self.device:
                        batch = send_to_device(batch, self.device, accelerator.non_blocking)
                    self.end_of_dataloader = turn.ends_epoch and turn.closes_window
                    training.note_fetch(turn)
                    seed_all(turn.seed, FORWARD, accelerator.device)
                    training.enter(raw.Phase.COMPUTE if trains else raw.Phase.EVALUATION)
                    yield batch
                    training.enter(raw.Phase.DATA if trains else raw.Phase.EVALUATION)
            started.is_exhausted = True
            training.note_end(started)
            training.enter(raw.Phase.COMPUTE)
        finally:
            started.is_open = False
            # A generator may be closed long after its last use, in the middle of another's batch.
            if training.in_hand is None or training.in_hand.of is started:
                training.in_hand = None
                if put_back:
                    put_back()
            accelerator.gradient_state._remove_dataloader(self)
