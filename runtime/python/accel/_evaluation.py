"""A pass over a data set, shared among the workers, that leaves training as it was."""

import contextlib
import ctypes as c
import itertools
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from torch import nn

from accel._data.batches import Batches, Order, is_stream
from accel._data.feed import Feed, moved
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


def _indexable(samples: Any, seed: int) -> Any:
    if is_stream(samples):
        with undisturbed():
            seed_all(seed, STREAMING)
            samples = list(itertools.islice(samples, MOST_STREAMED_SAMPLES + 1))
        if len(samples) > MOST_STREAMED_SAMPLES:
            raise UsageError(
                "an iterable data set is evaluated in memory, and may have at most "
                f"{MOST_STREAMED_SAMPLES:,} samples; take a part of it"
            )
    if len(samples) == 0:
        raise UsageError("there is no sample to evaluate")
    return samples


def _packed(error: Exception, rank: int) -> tuple[Exception, str]:
    """For the other ranks, which raise it too, so that one `except` clause serves on all."""
    story = f"the evaluation failed on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    try:
        return pickle.loads(cloudpickle.dumps(error)), story
    except Exception:  # its class cannot be rebuilt from its arguments
        return Error(f"{type(error).__name__}: {error}"), story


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
    batches = Batches(_indexable(batches.samples, lib.accel_seed(session.handle)), batches.collate)
    handed_out: list[tuple[int, int]] = []  # each batch's count and seed

    def take_orders() -> Iterator[Order]:
        while batch := lib.accel_eval_next(session.handle):
            facts = batch.contents
            handed_out.append((facts.count, facts.seed))
            order = facts.indices[: facts.count], facts.seed
            lib.accel_eval_add(session.handle, unused)
            yield order

    session.call("eval_begin", len(batches.samples), size, 1)
    orders, results, failure = take_orders(), [], None
    try:
        with (
            _evaluating(model, device),
            contextlib.closing(Feed(batches.of_order, orders, loaders, device)) as feed,
        ):
            for number, batch in enumerate(feed):
                count, seed = handed_out[number]
                seed_all(seed, FORWARD, device)
                results.append((count, plain(function(moved(batch, device)))))
        own: object = encode(results, "the evaluation's result")
    except Exception as error:
        failure, own = error, _packed(error, session.rank)
        for _ in orders:  # the pass has to end in step with the other ranks
            pass
    session.call("eval_end", unused)
    everyones = [pickle.loads(part) for part in session.gather(cloudpickle.dumps(own))]
    if failure:
        raise failure
    for part in everyones:
        if not isinstance(part, bytes):
            raise part[0] from Error(part[1])
    counts, parts = zip(*(each for part in everyones for each in decode(part, device)), strict=True)
    return joined(list(parts), list(counts))
