"""A window's gradients, on their way through the runtime's exact sum and back into `.grad`.

The script decides when to load, to call the model and to step, so the runtime hears of a
micro-batch only after its backward pass. As under DDP, the mean is added to what `.grad` holds.
"""

import contextlib
import ctypes as c
import math
from collections.abc import Iterator

import torch
from torch import nn

from accel._managed.loops.loader import Turn
from accel._native.session import Session
from accel._state.model import Model


def _persistent_buffers(module: nn.Module) -> list[torch.Tensor]:
    return [
        buffer
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    ]


class Sums:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.modules = nn.ModuleList()
        self.trainable: list[nn.Parameter] = []  # when they were prepared; a GAN switches them
        self.window: Turn | None = None  # a turn of the open one
        self.steps = 0
        self._model: Model | None = None
        self._leaves = 0  # of the open window, on this worker
        self._starts: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def has_started(self) -> bool:
        return self._model is not None

    def note_buffers(self) -> None:
        """Before a window's first forward pass: every micro-batch starts from these values."""
        if not self.window:
            self._starts = [(each, each.clone()) for each in _persistent_buffers(self.modules)]

    @contextlib.contextmanager
    def _before_forward(self) -> Iterator[None]:
        present = [buffer.clone() for buffer, _ in self._starts]
        for buffer, start in self._starts:
            buffer.data.copy_(start)
        yield
        for (buffer, _), value in zip(self._starts, present, strict=True):
            buffer.data.copy_(value)

    def start(self, defaults: dict[str, object]) -> None:
        """Collective."""
        session = self._session
        for name, value in defaults.items():
            session.call("default", name, str(value))
        switched_off = [each for each in self.trainable if not each.requires_grad]
        with self._before_forward():
            for parameter in switched_off:
                parameter.requires_grad_(True)
            self._model = Model(
                session, self.modules, set(map(id, self.modules.parameters())), True
            )
            for parameter in switched_off:
                parameter.requires_grad_(False)
            self._model.gradients.start()
        session.lib.accel_next_step(session.handle)
        session.check()

    def _open(self, model: Model, turn: Turn) -> None:
        cursor = self._session.tell()
        cursor.step, cursor.epoch = self.steps, turn.of.epoch if turn.of else 0
        cursor.position = 0  # the loader keeps the place in the data
        self._session.call("seek", c.byref(cursor))
        self._session.call("shorten_step", turn.micro_batches)
        with self._before_forward():
            model.buffers.note_start()
        self.window, self._leaves = turn, 0

    def _add_leaf(self, model: Model, loss: float, samples: int) -> bool:
        session = self._session
        if not (facts := session.lib.accel_next_batch(session.handle)):
            session.check()
            return False
        if samples:
            model.gradients.hand_over(samples)
        model.buffers.keep_outcome(facts.contents.number)
        session.call("count_samples", samples)
        session.call("add", loss * samples, samples)
        self._leaves += 1
        return True

    def add(self, turn: Turn, loss: float) -> None:
        """Takes the gradients of a backward pass. Micro-batches that had none count for nothing."""
        model = self._model
        assert model
        if not self.window:
            self._open(model, turn)
        if self._leaves < turn.iteration:
            with self._before_forward():
                while self._leaves < turn.iteration and self._add_leaf(model, 0, 0):
                    pass
        if turn.samples:
            self._add_leaf(model, loss, turn.samples)
        model.gradients.drop()
        model.buffers.reset()

    def _sync(self, model: Model) -> bool:
        session = self._session
        while self._add_leaf(model, 0, 0):
            pass
        model.buffers.share_outcome()
        model.gradients.mean.reclaim()
        applies = bool(session.lib.accel_sync(session.handle))
        session.check()
        self.window = None
        return applies

    def _next_step(self) -> None:
        self.steps += 1
        self._session.lib.accel_next_step(self._session.handle)
        self._session.check()
        self.note_buffers()

    def close(self, rate: float | None, overflows: bool) -> bool:
        """Leaves the mean in `.grad`, unless it is not finite. Collective.

        `overflows`: a GradScaler is to find that out for itself, and lower its scale.
        """
        model = self._model
        assert model
        if rate is not None:
            self._session.call("set_learning_rates", c.byref(c.c_double(rate)), 1)
        if applies := self._sync(model):
            model.gradients.mean.give()
            model.buffers.take_outcome()
        for parameter in self.trainable if overflows and not applies else ():
            parameter.grad = torch.full_like(parameter, math.inf)
        self._next_step()
        return applies

    def drop(self) -> None:
        """Gives up a window that will never be finished. Collective."""
        if self._model and self.window:
            starts = self._starts  # the buffers may already hold the next forward pass's values
            self._sync(self._model)
            self._next_step()
            self._starts = starts
