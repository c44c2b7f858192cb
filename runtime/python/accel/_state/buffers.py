"""Buffers, which the forward pass may change: no micro-batch sees what another has done to them."""

import functools
import operator
import warnings
from typing import Any

import torch
from torch import nn

from accel._errors import UsageError
from accel._native.library import FIRST_PRESENT
from accel._native.session import Session
from accel._state.batch_norm import RunningStatistics, batch_norms
from accel._state.codec import version_of
from accel._state.memory import Saved
from accel._state.names import CHECKPOINTED, plain_name, plainly

# A rank that calls the model by itself moves its statistics, which the next step evens out. A
# larger buffer is taken for a table, which is compared and saved as the frozen parameters are.
_STATISTICS_BYTES = 64 << 10


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else 0


def _warn_unsaved(name: str, why: str) -> None:
    warnings.warn(
        f'the buffer "{name}" {why}; unless it is only a cache, the weights will depend on the '
        "workers and on resumes",
        stacklevel=6,
    )


class Buffers:
    def __init__(self, session: Session, module: nn.Module, chains_batch_norm: bool) -> None:
        self._session, self._module = session, module
        persistent = {plain_name(name) for name in module.state_dict(keep_vars=True)}
        # Older releases did not save the buffers inside a checkpoint_wrapper.
        names = {plain_name(name): CHECKPOINTED in name for name, _ in module.named_buffers()}
        self.saved = [
            Saved(
                session,
                name,
                functools.partial(self._fetch, name),
                in_model=True,
                copied=True,
                optional=optional,
            )
            for name, optional in names.items()
            if name in persistent
        ]
        for saved in (each for each in self.saved if each.memory.nbytes <= _STATISTICS_BYTES):
            session.lib.accel_follow_rank_0(saved.handle)
        self._unsaved = {name: self._mark(name) for name in names if name not in persistent}
        self._known = set(names)
        layers = list(batch_norms(module).values()) if chains_batch_norm else []
        self._statistics = RunningStatistics(session, layers) if layers else None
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

    def _fetch(self, name: str) -> Any:
        """Wrappers pass attributes on, so the plain name finds a buffer inside them."""
        return operator.attrgetter(name)(self._module)

    def _mark(self, name: str) -> tuple[int, int, int]:
        buffer = self._fetch(name)
        return (0, 0, 0) if buffer is None else (id(buffer), _address(buffer), version_of(buffer))

    def refresh(self, may_have_new: bool) -> None:
        for saved in self.saved:
            saved.refresh()
        for name in [name for name, mark in self._unsaved.items() if mark != self._mark(name)]:
            del self._unsaved[name]
            _warn_unsaved(name, "changes but is not persistent")
        for name, _ in plainly(self._module.named_buffers()) if may_have_new else ():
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
            # Through `.data`, or a graph that is kept for another backward pass would be spoiled.
            saved.fetch().data.copy_(copy)

    def note_start(self) -> None:
        self._copy_to(self._starts)
        self._mark_all()
        if self._statistics:
            self._statistics.begin_step()

    def begin_forward(self) -> None:
        self._after_forward = []

    def _mark_all(self) -> None:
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

    def keep_outcome(self, micro_batch: int | None) -> None:
        """A step ends with what its first micro-batch left, but for statistics that are chained.
        None stands for a micro-batch that is only audited."""
        if micro_batch == 0:
            self._copy_to(self._outcomes)
        if self._statistics and micro_batch is not None:
            self._statistics.note(micro_batch)
        self._mark_all()

    def forget_outcomes(self) -> None:
        """For micro-batches that are dealt again."""
        if self._statistics:
            self._statistics.forget()

    def share_outcome(self) -> None:
        """Collective. The first worker that is present has had the first micro-batch."""
        if self.saved:
            flat = self._first_outcome
            self._session.call("broadcast_present", flat.data_ptr(), flat.nbytes, FIRST_PRESENT)
        if self._statistics:
            self._statistics.share()

    def take_outcome(self) -> None:
        self._copy_from(self._outcomes)
        if self._statistics:
            self._statistics.apply()
