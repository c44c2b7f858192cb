"""torch.distributed's default group, over the runtime's collectives.

A rank that waits here for a peer that has died goes on without it or takes part in the rescue,
where Gloo or NCCL would raise an error of their own. Everything goes through the host's memory,
which suits the few and small messages of a Trainer script.
"""

import contextlib
import datetime
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from accel._collectives import HAS_OWN_GROUP
from accel._collectives import SUPPLIED_BACKEND as _NAME
from accel._errors import Error, UsageError
from accel._managed.job import is_launched, job
from accel._managed.patching import wrap
from accel._native.session import Session

_c10d: Any = torch._C._distributed_c10d  # whose stubs lack much

_PLACE = "RANK", "WORLD_SIZE"

_refusal: str | None = None
_stock_timeout = datetime.timedelta()
_store: Any = None


@contextlib.contextmanager
def refusing(where: str) -> Iterator[None]:
    """For code that each rank runs a different number of times."""
    global _refusal
    before, _refusal = _refusal, where
    try:
        yield
    finally:
        _refusal = before


def _gather(call: str, tensor: torch.Tensor | None) -> list[Any]:
    if _refusal:
        raise UsageError(
            f"torch.distributed.{call} was called in {_refusal}. Workers have different numbers of "
            "those, and a loss that needs other workers' batches would depend on their number. "
            "Move the call to a callback, or run the script without --managed"
        )
    # A copy, since pickling a view would send all of its storage.
    own = None if tensor is None else tensor.detach().to("cpu", copy=True)
    # A barrier can do without an absent rank, and a replacement passes those of the start alone.
    everyones = job.session().gather_objects((call, own), from_all=call != "barrier")
    calls, parts = zip(*everyones, strict=True)
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise UsageError(
                f"rank 0 is in torch.distributed.{calls[0]}, but rank {rank} in {other}"
            )
    return list(parts)


def _done(result: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return _c10d._create_work_from_future(future)


def _fill(target: torch.Tensor, value: torch.Tensor) -> None:
    if target.numel() != value.numel():
        raise UsageError(
            f"the ranks gave one collective call tensors of {target.numel()} and {value.numel()} "
            "elements"
        )
    target.detach().copy_(value.reshape(target.shape))


def _reduced(call: str, tensor: torch.Tensor, options: Any) -> torch.Tensor:
    kinds: Any = dist.ReduceOp
    operation = options.reduceOp if options else kinds.SUM
    known: list[tuple[Any, Callable[..., torch.Tensor]]] = [
        (kinds.SUM, torch.add), (kinds.AVG, torch.add), (kinds.PRODUCT, torch.mul),
        (kinds.MIN, torch.minimum), (kinds.MAX, torch.maximum), (kinds.BAND, torch.bitwise_and),
        (kinds.BOR, torch.bitwise_or), (kinds.BXOR, torch.bitwise_xor),
    ]  # fmt: skip
    combine = next((each for kind, each in known if operation == kind), None)
    if not combine:
        raise UsageError(f"a managed Trainer script's group cannot {call} with {operation}")
    parts = _gather(call, tensor)
    total: torch.Tensor = functools.reduce(combine, parts)
    return total / len(parts) if operation == kinds.AVG else total


def _unsupported(call: str) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> None:
        raise UsageError(
            f"the default group of a managed Trainer script has no {call}; make a group for it "
            'with torch.distributed.new_group(backend="gloo") or "nccl"'
        )

    return refuse


class _Group(_c10d.ProcessGroup):  # type: ignore[misc]
    """The names of the methods and of `opts` are PyTorch's."""

    def getBackendName(self) -> str:
        return _NAME

    @property
    def group_name(self) -> Any:
        return dist.distributed_c10d._world.pg_names[self]

    def barrier(self, opts: Any = None) -> Any:
        _gather("barrier", None)
        job.session().call("barrier")  # which knows what to do if rank 0 is missing
        return _done([])

    def broadcast(self, tensors: Any, opts: Any) -> Any:
        for tensor in tensors:
            own = tensor if self.rank() == opts.rootRank else None
            _fill(tensor, _gather("broadcast", own)[opts.rootRank])
        return _done(tensors)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        for tensor in tensors:
            _fill(tensor, _reduced("all_reduce", tensor, opts))
        return _done(tensors)

    def reduce(self, tensors: Any, opts: Any) -> Any:
        total = _reduced("reduce", tensors[0], opts)
        if self.rank() == opts.rootRank:
            _fill(tensors[0], total)
        return _done(tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for target, part in zip(outputs[0], _gather("all_gather", inputs[0]), strict=True):
            _fill(target, part)
        return _done(outputs[0])

    def _allgather_base(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        parts = _gather("all_gather_into_tensor", tensor)
        _fill(output, torch.cat([part.flatten() for part in parts]))
        return _done([output])

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        parts = _gather("gather", inputs[0])
        if self.rank() == opts.rootRank:
            for target, part in zip(outputs[0], parts, strict=True):
                _fill(target, part)
        return _done(inputs)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        own = torch.stack(inputs[0]) if self.rank() == opts.rootRank else None
        _fill(outputs[0], _gather("scatter", own)[opts.rootRank][self.rank()])
        return _done(outputs)

    send = recv = recv_anysource = _unsupported("send or recv")
    alltoall = alltoall_base = _unsupported("all_to_all")
    reduce_scatter = _reduce_scatter_base = _unsupported("reduce_scatter")


def _make(_unused: object, rank: int, size: int, _timeout: object) -> _Group:
    if size != int(os.environ["WORLD_SIZE"]):
        _unsupported("subgroups")()
    return _Group(rank, size)


def is_supplied() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_backend() == _NAME)


def is_scripts_own() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and not is_supplied())


def _add_group(add: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    session = Session.current
    if session and session.is_open:
        session.call("forgo_recovery", HAS_OWN_GROUP)
        if session.group().number > 0:
            raise Error(
                "the script makes a process group, which the replacement of a lost worker cannot "
                "join, so all workers have to start again; make it before the training"
            )
    return add(*arguments, **keywords)


def supply(stock_timeout_s: float) -> None:
    """Unless the script has made a group already."""
    global _stock_timeout, _store
    if not is_launched() or dist.is_initialized():
        return
    _stock_timeout = datetime.timedelta(seconds=stock_timeout_s)
    dist.Backend.register_backend(_NAME, _make, devices=["cpu", "cuda"])
    # Ours needs no store, but a Gloo or NCCL group that the script adds meets through this one.
    if os.environ.get("ACCEL_REPLACEMENT"):  # the others are long past their rendezvous
        _store, rank, size = _c10d.HashStore(), *(int(os.environ[each]) for each in _PLACE)
    else:
        _store, rank, size = next(rendezvous("env://", timeout=_stock_timeout))
    dist.init_process_group(
        _NAME, store=_c10d.PrefixStore(_NAME, _store), rank=rank, world_size=size
    )
    wrap(dist.distributed_c10d, "_new_process_group_helper", _add_group)


def give_back() -> None:
    """Puts the group that Accelerate would have made in the place of ours. Collective."""
    if is_supplied():
        backend = sys.modules["accelerate.state"].PartialState._shared_state.get("backend")
        rank, size = dist.get_rank(), dist.get_world_size()
        dist.destroy_process_group()
        dist.init_process_group(backend, None, _stock_timeout, size, rank, _store)
