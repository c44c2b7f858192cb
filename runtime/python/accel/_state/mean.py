"""The mean gradient's memory, which is PyTorch's and is lent to the runtime.

`.grad` is a view of it, so a worker holds the mean once. A program may keep such a view for longer
than its step, as it could keep any `.grad`. The runtime is then lent other memory, and from there
on `.grad` is a copy, since one small gradient kept from each step would otherwise keep all of them.

In a sharded run the memory holds only the parameters that this worker owns.
"""

import contextlib
import ctypes as c
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from accel._native import library as raw
from accel._native.session import Session

_KEPT = (
    b"rank %d has kept a .grad beyond its step, so it holds one more copy of the gradient from "
    b"now on; keep a clone() instead"
)
_SHARED = (
    b"%s may read .grad, so every worker gets the whole mean gradient, which costs it a copy of "
    b"the gradient and takes back part of what training.shard saves"
)


class Mean:
    def __init__(self, session: Session, parameters: Sequence[nn.Parameter]) -> None:
        """Once the run has started."""
        self._session, self._parameters = session, parameters
        self.group: int | None = None  # for whose gradients it is laid out
        self._is_whole = self._has_told_of_sharing = False
        self._device = parameters[0].device if parameters else torch.device("cpu")
        self._can_view = [each.dtype == torch.float32 for each in parameters]

    def lay_out(self) -> None:
        """Whenever the runtime has made its gradients, with `.grad` cleared."""
        session = self._session
        offsets, given = (raw.u64 * (len(self._parameters) + 1))(), c.c_void_p()
        self.is_summed_in_rounds = bool(
            session.lib.accel_describe_gradient(session.handle, offsets, c.byref(given))
        )
        session.check()
        *self._offsets, self.floats = offsets
        self._given = given.value or 0
        self._foreign = [index for index, at in enumerate(self._offsets) if at == raw.NOT_IN_MEAN]
        self.release()
        self._allocate()
        self.group = session.group().number
        self.reclaim()

    def _allocate(self) -> None:
        self._memory = torch.empty(max(self.floats, 1), dtype=torch.float32, device=self._device)
        self._views = {
            index: self._memory[offset : offset + each.numel()].view(each.shape).data
            for index, (each, offset) in enumerate(
                zip(self._parameters, self._offsets, strict=True)
            )
            if offset != raw.NOT_IN_MEAN
        }
        self._storage = self._memory.untyped_storage()
        self._own_uses = self._uses()

    def _uses(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)

    def reclaim(self) -> None:
        """Before the runtime next writes to it, with `.grad` cleared."""
        if self.group is None:
            return
        if self._uses() > self._own_uses:
            if self.is_summed_in_rounds and any(self._can_view):
                self._session.lib.accel_say(self._session.handle, _KEPT % self._session.rank)
            self._can_view = [False] * len(self._parameters)
            self._allocate()
        self._session.call("lend_mean", self._memory.data_ptr())

    def release(self) -> None:
        """Once the runtime is sure not to write to it again."""
        if self.group is not None:
            del self._memory, self._storage, self._views
        self.group = None

    def _give(self, means: dict[int, torch.Tensor]) -> None:
        """Parameters that no rank has used get none, so the optimizer passes over them."""
        given = c.string_at(self._given, len(self._parameters))
        for index, mean in means.items():
            parameter = self._parameters[index]
            if given[index] and self._can_view[index] and parameter.is_contiguous():
                # It is another tensor, so that what a program does to `.grad` ends with the step.
                parameter.grad = mean.data
            elif given[index]:
                parameter.grad = torch.empty_like(parameter).copy_(mean)

    def give(self) -> None:
        """To the parameters that this worker owns."""
        self._give(self._views)
        self._is_whole = False

    def give_foreign(self, reader: bytes) -> None:
        """After `give`, in a sharded run whose `reader` wants all of it. Collective."""
        session = self._session
        if not self._has_told_of_sharing and session.rank == 0:
            session.lib.accel_say(session.handle, _SHARED % reader)
        means = {
            index: self._memory.new_empty(self._parameters[index].shape) for index in self._foreign
        }
        addresses = (raw.pointer * len(self._parameters))()
        for index, mean in means.items():
            addresses[index] = mean.data_ptr()
        session.call("share_means", addresses)
        self._give(means)
        self._is_whole = self._has_told_of_sharing = True

    @contextlib.contextmanager
    def only_owned(self) -> Iterator[None]:
        """For the optimizers of a sharded run. After that `.grad` is whole again, or else empty."""
        hidden = [
            (self._parameters[index], self._parameters[index].grad) for index in self._foreign
        ]
        for parameter, _ in hidden:
            parameter.grad = None
        yield
        for parameter, gradient in hidden:
            parameter.grad = gradient
        for parameter in () if self._is_whole else self._parameters:
            parameter.grad = None
