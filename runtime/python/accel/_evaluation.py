"""A pass over a data set, shared among the workers, that leaves training as it was."""

import contextlib
import ctypes as c
import itertools
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from accel._data.batches import Batches, Order, is_stream
from accel._data.feed import Feed, moved
from accel._data.fingerprint import fingerprint
from accel._data.randomness import FORWARD, STREAMING, seed_all, undisturbed
from accel._errors import Error, UsageError
from accel._native.session import Session
from accel._results import joined, plain
from accel._state.codec import decode, encode

MOST_STREAMED_SAMPLES = 1_000_000


@contextlib.contextmanager
def _evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(part, part.training) for part in model.modules()]
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with undisturbed(device), torch.no_grad():
        try:
            model.eval()
            yield
        finally:
            for part, training in modes:
                part.training = training
            for name, before in buffers.items():  # each rank has seen other samples
                buffer = model.get_buffer(name)
                if buffer.shape == before.shape and not buffer.equal(before):
                    buffer.copy_(before)


def _can_be_sent(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


class _Failure:
    """An exception for the other ranks to raise too, so that one `except` clause serves on all."""

    def __init__(self, error: Exception, rank: int) -> None:
        lines = "".join(traceback.format_exception(error))
        self._story = f"the evaluation failed on rank {rank}:\n{lines}"
        self._text = str(error)
        # A class that is defined in a function has no name by which another rank could find it.
        self._kind: Any = next(kind for kind in type(error).__mro__ if _can_be_sent(kind))
        self._copy = error if _can_be_sent(error) else None

    def raise_here(self) -> NoReturn:
        error: Any = self._copy or self._kind.__new__(self._kind, self._text)
        raise error from Error(self._story)


def _shared(
    session: Session, work: Callable[[], bytes], finish: Callable[[], object]
) -> list[bytes]:
    """Every rank's result of `work`. If it raises on any rank, all raise, after `finish`."""
    try:
        own = work()
    except Exception as error:
        finish()
        session.gather(pickle.dumps(_Failure(error, session.rank)))
        raise
    finish()
    parts = [pickle.loads(part) for part in session.gather(pickle.dumps(own))]
    for part in parts:
        if isinstance(part, _Failure):
            part.raise_here()
    return parts


def _indexable(session: Session, dataset: Any) -> Any:
    """Collective."""
    if not is_stream(dataset):
        return dataset
    samples: list[Any] = []

    def read() -> bytes:
        with undisturbed():
            seed_all(session.lib.accel_seed(session.handle), STREAMING)
            samples.extend(itertools.islice(dataset, MOST_STREAMED_SAMPLES + 1))
        if len(samples) > MOST_STREAMED_SAMPLES:
            raise UsageError(
                "an iterable data set is evaluated in memory, and may have at most "
                f"{MOST_STREAMED_SAMPLES:,} samples; take a part of it"
            )
        return b"%d" % fingerprint(samples)

    if len(set(_shared(session, read, lambda: None))) > 1:
        raise UsageError(
            "the evaluation's data set gives the ranks different items; do not split it by rank, "
            "and give its shuffle a seed"
        )
    return samples


def evaluate(
    session: Session,
    model: nn.Module,
    function: Callable[[Any], Any],
    batches: Batches,
    size: int,
    loaders: int,
    device: torch.device,
) -> Any:
    """Collective. If `function` or the data set raises on any rank, all ranks raise."""
    lib, unused = session.lib, c.byref(c.c_double())
    batches = Batches(_indexable(session, batches.samples), batches.collate)
    if len(batches.samples) == 0:
        raise UsageError("there is no sample to evaluate")
    handed_out: list[tuple[int, int]] = []  # each batch's count and seed

    def take_orders() -> Iterator[Order]:
        while batch := lib.accel_eval_next(session.handle):
            facts = batch.contents
            handed_out.append((facts.count, facts.seed))
            order = facts.indices[: facts.count], facts.seed
            lib.accel_eval_add(session.handle, unused)
            yield order

    def compute() -> bytes:
        results = []
        with (
            _evaluating(model, device),
            contextlib.closing(Feed(batches.of_order, take_orders(), loaders, device)) as feed,
        ):
            for number, batch in enumerate(feed):
                count, seed = handed_out[number]
                seed_all(seed, FORWARD, device)
                results.append((count, plain(function(moved(batch, device)))))
        return encode(results, "the evaluation's result")

    def finish() -> None:
        for _ in take_orders():  # those that an exception has left
            pass
        session.call("eval_end", unused)

    dealt_in = None
    while dealt_in != session.group().number:  # a lost worker takes its results with it
        dealt_in = session.group().number
        handed_out.clear()
        session.call("eval_begin", len(batches.samples), size, 1)
        everyones = _shared(session, compute, finish)
    counts, parts = zip(*(each for part in everyones for each in decode(part, device)), strict=True)
    return joined(list(parts), list(counts))
