"""Chooses the source that fits what the program has given."""

from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from accel._data.batches import Batches, is_stream
from accel._data.sampled import Sampled
from accel._data.source import Source
from accel._data.streamed import Streamed
from accel._errors import UsageError
from accel._native.session import Session


def choose_source(
    session: Session,
    batches: Batches,
    loaders: int,
    device: torch.device,
    sampler: Any,
    batch_sampler: Any,
) -> Source:
    if sampler is not None and batch_sampler is not None:
        raise UsageError("give `sampler` or `batch_sampler`, not both")
    grouped = batch_sampler is not None
    sampler = batch_sampler if grouped else sampler
    streams = is_stream(batches.samples)
    if sampler is None:
        return (Streamed if streams else Source)(session, batches, loaders, device)
    if streams:
        raise UsageError("a sampler needs a data set with indexing, but this one is iterable")
    inner = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
    if isinstance(inner, DistributedSampler):
        raise UsageError(
            "accel shares the samples among the workers itself, so leave DistributedSampler out"
        )
    kind = Sampled if isinstance(inner, Sized) else Streamed
    return kind(session, batches, loaders, device, sampler, grouped)
