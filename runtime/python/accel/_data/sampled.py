"""A data set that is indexed in the order of the program's sampler.

Each epoch's order is drawn whole, and saved with the run, so a resume does not draw it again. A
weighted sampler's weights are saved too once the program has changed them.
"""

import array
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from accel._data.batches import Batches
from accel._data.randomness import SAMPLING, reseed, seed_all, seed_of_epoch, undisturbed
from accel._data.source import MicroBatch, Source
from accel._errors import UsageError
from accel._native import library as raw
from accel._native.session import Session, say
from accel._state.codec import version_of
from accel._state.objects import Objects


def _as_tensor(numbers: "array.array[int]") -> torch.Tensor:
    return torch.frombuffer(numbers, dtype=torch.int64)


class Sampled(Source):
    def __init__(
        self,
        session: Session,
        batches: Batches,
        loaders: int,
        device: torch.device,
        sampler: Any,
        grouped: bool,
    ) -> None:
        """`grouped`: it is a batch sampler, whose items are lists of indices."""
        super().__init__(session, batches, loaders, device)
        self._sampler, self._grouped, self._length = sampler, grouped, len(sampler)
        self._kind = type(sampler).__name__
        self._weighted = getattr(sampler, "sampler", sampler)
        self._given_weights, self._given_version = self._weights()
        # The epoch, its indices, and for a batch sampler where each batch begins and ends.
        self._drawn: dict[str, Any] = {"epoch": None}

    def length(self) -> int:
        return self._length

    def register(self, objects: Objects) -> None:
        super().register(objects)
        self._session.call("pin", "training.shuffle", "off", "its sampler decides the order")
        objects.register("accel/sampler", self._state_dict, self._load_state_dict)

    def _weights(self) -> tuple[torch.Tensor | None, int]:
        weights = getattr(self._weighted, "weights", None)
        return (weights, version_of(weights)) if isinstance(weights, torch.Tensor) else (None, 0)

    def _state_dict(self) -> dict[str, Any]:
        weights, version = self._weights()
        changed = weights is not self._given_weights or version != self._given_version
        return {**self._drawn, "weights": weights if changed else None}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        weights, own = state.pop("weights"), self._given_weights
        is_fork = self._session.parents("samples") is not None
        if weights is not None and is_fork and (own is None or own.shape != weights.shape):
            state = {"epoch": None}  # they were the weights of other data
        elif weights is not None:
            self._weighted.weights.copy_(weights)  # in place, since the program may hold them too
        self._drawn = state

    def _adapt_to_fork(self) -> None:
        session, drawn = self._session, self._drawn
        cursor = session.tell()
        if drawn["epoch"] != cursor.epoch:
            return
        if session.parents("samples") != self._length or self._differs_from_parent("training.seed"):
            self._drawn = {"epoch": None}
            return
        if int(drawn["indices"].max()) >= len(self._batches.samples):
            self._drawn, news = {"epoch": None}, "is drawn anew, since the data set has shrunk"
        else:
            # The parent may have changed its sampler in this epoch, and would keep the order too.
            with undisturbed():
                indices, _ = self._draw(cursor.epoch)
            if torch.equal(_as_tensor(indices), drawn["indices"].cpu()):
                return
            news = "stays the parent's, though it now gives another; a new seed draws it anew"
        if session.rank == 0:
            say(f"the {self._kind}'s order of epoch {cursor.epoch} {news}")

    def _draw(self, epoch: int) -> tuple["array.array[int]", "array.array[int]"]:
        seed = seed_of_epoch(self._session.lib.accel_seed(self._session.handle), epoch)
        seed_all(seed, SAMPLING)
        reseed(self._sampler, epoch, seed)
        indices, bounds, count = array.array("q"), array.array("q", [0]), 0
        for count, item in enumerate(self._sampler, 1):
            if count > self._length:
                break
            group: Iterable[int] = item if self._grouped else (item,)
            try:
                indices.extend(iter(group))
            except TypeError:
                wanted = "lists of whole numbers" if self._grouped else "whole numbers"
                hint = "" if self._grouped else "; one that gives lists is a `batch_sampler`"
                raise UsageError(
                    f"the {self._kind} must give {wanted}, not {item!r:.80}{hint}"
                ) from None
            if self._grouped and len(indices) == bounds[-1]:
                raise UsageError(f"the {self._kind} gave an empty batch")
            if self._grouped:
                bounds.append(len(indices))
        if count != self._length:
            raise UsageError(
                f"the {self._kind} had the length {self._length}, but gave "
                f"{'more' if count > self._length else count} in epoch {epoch}; a sampler whose "
                "length varies must have no __len__"
            )
        return indices, bounds

    def begin_step(self, step: raw.StepFacts) -> None:
        if self._drawn["epoch"] == step.epoch:
            return
        indices, bounds = self._draw(step.epoch)
        if self._drawn["epoch"] is None and (indices, bounds) != self._draw(step.epoch):
            raise UsageError(
                f"the {self._kind} gives another order each time, so a run could not be repeated; "
                "let it draw from the global generators, from a torch.Generator in its attribute "
                "`generator`, or from the epoch that its set_epoch is given, and shuffle a copy "
                "rather than its own list"
            )
        checksums = self._session.gather(b"%d" % zlib.crc32(bounds, zlib.crc32(indices)))
        for rank, checksum in enumerate(checksums):
            if checksum != checksums[0]:
                raise UsageError(
                    f"the {self._kind} gives ranks 0 and {rank} different orders in epoch "
                    f"{step.epoch}; it must give every rank the whole order, which accel shares out"
                )
        self._drawn.update(epoch=step.epoch, indices=_as_tensor(indices), bounds=_as_tensor(bounds))

    def _range(self, batch: raw.BatchFacts) -> list[int]:
        first = batch.indices[0]
        if self._grouped:
            return list(self._drawn["bounds"][first : first + 2].tolist())
        return [first, first + batch.count]

    def _order(self, batch: raw.BatchFacts) -> Any:
        return self._drawn["indices"][slice(*self._range(batch))].tolist(), batch.seed

    def take(self, batch: raw.BatchFacts) -> MicroBatch:
        first, end = self._range(batch)
        return super().take(batch)._replace(samples=end - first)
