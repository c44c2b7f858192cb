"""Buffers, which the forward pass may change: no micro-batch sees what another has done to them."""

import functools
import warnings

import torch
from torch import nn

from accel._codec import version_of
from accel._errors import UsageError
from accel._memory import Saved
from accel._session import Session


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else 0


def _warn_unsaved(name: str, why: str) -> None:
    warnings.warn(
        f'the buffer "{name}" {why}; unless it is only a cache, the weights will depend on the '
        "workers and on resumes",
        stacklevel=6,
    )


class Buffers:
    def __init__(self, session: Session, module: nn.Module) -> None:
        self._session, self._module = session, module
        persistent = module.state_dict(keep_vars=True)
        names = [name for name, _ in module.named_buffers()]
        self.saved = [
            Saved(
                session,
                name,
                functools.partial(module.get_buffer, name),
                in_model=True,
                copied=True,
            )
            for name in names
            if name in persistent
        ]
        self._unsaved = {name: self._mark(name) for name in names if name not in persistent}
        self._known = set(names)
        self._after_forward: list[tuple[int, int, int]] = []
        self._starts = [saved.memory.clone() for saved in self.saved]
        # Each starts at a multiple of 8, so that it can be viewed in its own type.
        sizes = [(start.nbytes + 7) // 8 * 8 for start in self._starts]
        self._first_outcome = torch.zeros(sum(sizes), dtype=torch.uint8)
        parts = self._first_outcome.split(sizes) if sizes else ()
        self._outcomes = [
            part[: start.nbytes].view(start.dtype).view(start.shape)
            for start, part in zip(self._starts, parts, strict=True)
        ]

    def _mark(self, name: str) -> tuple[int, int, int]:
        buffer = self._module.get_buffer(name)
        return (0, 0, 0) if buffer is None else (id(buffer), _address(buffer), version_of(buffer))

    def refresh(self) -> None:
        for saved in self.saved:
            saved.refresh()
        for name in [name for name, mark in self._unsaved.items() if mark != self._mark(name)]:
            del self._unsaved[name]
            _warn_unsaved(name, "changes but is not persistent")
        for name, _ in self._module.named_buffers():
            if name not in self._known:
                self._known.add(name)
                _warn_unsaved(name, "was not there when the run began, so it is not saved")

    def _copy_to(self, copies: list[torch.Tensor]) -> None:
        for copy, saved in zip(copies, self.saved, strict=True):
            if (buffer := saved.fetch()).shape != copy.shape:
                raise UsageError(f'"{saved.name}" has changed its shape, so it cannot be saved')
            copy.copy_(buffer.detach())

    def _copy_from(self, copies: list[torch.Tensor]) -> None:
        for copy, saved in zip(copies, self.saved, strict=True):
            saved.fetch().detach().copy_(copy)

    def note_start(self) -> None:
        self._copy_to(self._starts)
        self.end_forward()

    def begin_forward(self) -> None:
        self._after_forward = []

    def end_forward(self) -> None:
        self._after_forward = [self._mark(saved.name) for saved in self.saved]

    def undo_forward(self) -> None:
        """For a step that is given up. A module that was loaded since a backward pass stays."""
        owners = [saved.name.rpartition(".")[0] for saved in self.saved]
        not_loaded = {
            owner
            for number, (owner, saved) in enumerate(zip(owners, self.saved, strict=True))
            if not self._after_forward or self._after_forward[number] == self._mark(saved.name)
        }
        for owner, start, saved in zip(owners, self._starts, self.saved, strict=True):
            if owner in not_loaded:
                saved.fetch().detach().copy_(start)

    def reset(self) -> None:
        self._copy_from(self._starts)

    def keep_first_outcome(self) -> None:
        """The buffers that a step ends with are those that its first micro-batch leaves."""
        self._copy_to(self._outcomes)

    def share_first_outcome(self) -> None:
        if self.saved:
            flat, session = self._first_outcome, self._session
            session.check(
                session.lib.accel_broadcast(session.handle, flat.data_ptr(), flat.nbytes, 0)
            )

    def take_first_outcome(self) -> None:
        self._copy_from(self._outcomes)
