"""The mean gradient's memory, which is PyTorch's and is lent to the runtime.

`.grad` is a view of it, so a worker holds the mean once. A program may keep such a view for longer
than its step, as it could keep any `.grad`. The runtime is then lent other memory, and from there
on `.grad` is a copy, since one small gradient kept from each step would otherwise keep all of them.
"""

import ctypes as c
import operator
from collections.abc import Sequence

import torch
from torch import nn

from accel._native import library as raw
from accel._native.session import Session

# Another tensor on the same memory, so that what a program does to `.grad` ends with the step.
_alias = operator.attrgetter("data")
_KEPT = (
    b"rank %d has kept a .grad beyond its step, so it holds one more copy of the gradient from "
    b"now on; keep a clone() instead"
)


class Mean:
    def __init__(self, session: Session, parameters: Sequence[nn.Parameter]) -> None:
        """Once the run has started."""
        self._session, self._parameters = session, parameters
        offsets, given = (raw.u64 * (len(parameters) + 1))(), c.c_void_p()
        self.is_summed_in_rounds = bool(
            session.lib.accel_describe_gradient(session.handle, offsets, c.byref(given))
        )
        session.check()
        *self._offsets, self.floats = offsets
        self._given = given.value or 0
        self._device = parameters[0].device if parameters else torch.device("cpu")
        self._can_view = [each.dtype == torch.float32 for each in parameters]
        self._allocate()
        self.reclaim()

    def _allocate(self) -> None:
        self._memory = torch.empty(max(self.floats, 1), dtype=torch.float32, device=self._device)
        self._views = [
            self._memory[offset : offset + each.numel()].view(each.shape).data
            for each, offset in zip(self._parameters, self._offsets, strict=True)
        ]
        self._storage = self._memory.untyped_storage()
        self._own_uses = self._uses()

    def _uses(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)

    def reclaim(self) -> None:
        """Before the runtime next writes to it, with `.grad` cleared."""
        if self._uses() > self._own_uses:
            if self.is_summed_in_rounds and any(self._can_view):
                self._session.lib.accel_say(self._session.handle, _KEPT % self._session.rank)
            self._can_view = [False] * len(self._parameters)
            self._allocate()
        self._session.call("lend_mean", self._memory.data_ptr())

    def release(self) -> None:
        """Once the runtime is sure not to write to it again."""
        del self._memory, self._storage, self._views

    def give(self) -> None:
        """Parameters that no rank has used get none, so the optimizer passes over them."""
        given = c.string_at(self._given, len(self._parameters))
        for parameter, view, can_view, has_one in zip(
            self._parameters, map(_alias, self._views), self._can_view, given, strict=True
        ):
            if has_one and can_view and parameter.is_contiguous():
                parameter.grad = view
            elif has_one:
                parameter.grad = torch.empty_like(parameter).copy_(view)
