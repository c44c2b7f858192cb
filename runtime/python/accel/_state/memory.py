"""Tensors and the runtime's memory, seen from each other without a copy."""

import ctypes as c
import functools
import os
from collections.abc import Callable

import torch

from accel._errors import UsageError
from accel._native import library as raw
from accel._native.session import Session

# In the order of accel_type.
TYPES = (
    torch.float32, torch.float16, torch.bfloat16, torch.float64,
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
)  # fmt: skip


def device() -> torch.device:
    """The device for this worker's model.

    Returns:
        The GPU that the launcher has given this worker, which is also made the current one. On a
        machine without GPUs, the CPU.
    """
    if "ACCEL_DEVICE" not in os.environ and not torch.cuda.is_available():
        return torch.device("cpu")
    index = raw.check(raw.library().accel_gpu())
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _refuse_unfit(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f'"{name}" has no shape yet; call the model once before the run')
    if tensor.is_complex():
        raise UsageError(
            f'"{name}" is complex, which accel can neither sum nor save; keep it as '
            "torch.view_as_real(...), and use torch.view_as_complex in the forward pass"
        )
    if (
        tensor.dtype not in TYPES
        or tensor.layout != torch.strided
        or tensor.dim() > raw.MAX_DIMENSIONS
        or tensor.device.type not in ("cpu", "cuda")
    ):
        raise UsageError(
            f'"{name}" cannot be saved: it is {tensor.dtype}, {tensor.layout}, on '
            f"{tensor.device}, with {tensor.dim()} dimensions"
        )
    if tensor.numel() > 0 and tensor.data_ptr() == 0:
        raise UsageError(
            f'"{name}" cannot be saved: a {type(tensor).__name__} has no memory of its own'
        )


class Saved:
    """A registered tensor. The runtime reads it in place, or else a copy that `refresh` renews.

    It is fetched anew each time, since programs replace tensors as well as change them.
    """

    def __init__(
        self,
        session: Session,
        name: str,
        fetch: Callable[[], torch.Tensor],
        *,
        in_model: bool,
        trained: bool = False,
        copied: bool = False,
        optional: bool = False,
        state_of: "Saved | None" = None,
    ) -> None:
        """`state_of` is the trained parameter, for an optimizer's state that belongs to one."""
        self.name, self.fetch, self._session = name, fetch, session
        tensor = fetch()
        _refuse_unfit(name, tensor)
        self.copied = copied or not tensor.is_contiguous()
        self.memory = tensor.detach()
        if self.copied:
            self.memory = self.memory.clone(memory_format=torch.contiguous_format)
        self._address = tensor.data_ptr()
        spec = raw.TensorSpec(size=c.sizeof(raw.TensorSpec), name=name.encode())
        spec.data, spec.type, spec.device = (
            self.memory.data_ptr(),
            TYPES.index(tensor.dtype),
            tensor.is_cuda,
        )
        spec.dimensions, spec.shape = tensor.dim(), tuple(tensor.shape)
        spec.flags = raw.FROZEN * (in_model and not trained) | raw.SCALAR * (tensor.dim() == 0)
        spec.flags |= raw.OPTIONAL * optional
        register = session.lib.accel_parameter if in_model else session.lib.accel_state
        self.handle: int = (
            session.lib.accel_optimizer_state(state_of.handle, c.byref(spec))
            if state_of
            else register(session.handle, c.byref(spec))
        )
        session.check()

    @functools.cached_property
    def middle(self) -> torch.Tensor:
        """A view of one element, or of none if there is none."""
        return self.memory.view(-1)[self.memory.numel() // 2 :][:1]

    def is_stale(self) -> bool:
        """Whether the runtime would save something other than the program's present value."""
        tensor = self.fetch()
        return not self.memory.equal(tensor) if self.copied else tensor.data_ptr() != self._address

    def refresh(self) -> None:
        """At the end of a step."""
        tensor = self.fetch()
        if not self.copied and tensor.data_ptr() == self._address:
            return
        if (tensor.shape, tensor.dtype) != (self.memory.shape, self.memory.dtype):
            raise UsageError(f'"{self.name}" has changed its shape or type, so it cannot be saved')
        if self.copied:
            self.memory.copy_(tensor.detach())
            return
        self.copied = not tensor.is_contiguous()
        self.memory, self._address = tensor.detach().contiguous(), tensor.data_ptr()
        vars(self).pop("middle", None)
        self._session.check(self._session.lib.accel_move(self.handle, self.memory.data_ptr()))

    def restore(self) -> None:
        """Gives the program the runtime's value."""
        if self.copied:
            self.fetch().detach().copy_(self.memory)
