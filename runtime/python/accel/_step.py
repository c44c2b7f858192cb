"""One step of a run."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel import _library as raw
from accel._data import Batches, Feed, Order, order_of
from accel._errors import UsageError
from accel._model import Model
from accel._optimizer import ALTERNATING, Optimizer
from accel._randomness import BEFORE_UPDATE, FORWARD, STEP, UPDATE, seed_all, seed_of_step
from accel._session import Session
from accel._watch import Watch


class Training:
    """What lasts from step to step."""

    def __init__(
        self,
        session: Session,
        model: Model,
        optimizers: list[Optimizer],
        batches: Batches,
        loaders: int,
        device: torch.device,
    ) -> None:
        self.session, self.model, self.optimizers = session, model, optimizers
        self.on_gpu = device.type == "cuda"
        self.watch = Watch(session, model.module)
        self.seed = int(session.lib.accel_seed(session.handle))
        self._start_feed: Callable[[], Feed] = lambda: Feed(
            batches, self._orders(), loaders, device
        )
        self._feed: Feed | None = None
        self._taken = self._epoch = 0
        self._has_loaders = loaders > 0

    def _orders(self) -> Iterator[Order]:
        given = 0
        while True:
            ahead = given - self._taken
            batch = (
                self._current
                if ahead < 0
                else self.session.lib.accel_peek(self.session.handle, ahead)
            )
            if not batch:
                return
            given += 1
            yield order_of(batch.contents)

    def load(self, batch: Any, epoch: int) -> Any:
        """Takes what accel_next_batch has just returned."""
        if epoch != self._epoch and self._has_loaders:  # their copies of the data set may be stale
            self.stop_loading()
        self._current, self._epoch = batch, epoch
        self._taken += 1
        self._feed = self._feed or self._start_feed()
        return next(self._feed)

    def stop_loading(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed, self._taken = None, 0


class Step:
    """Iterating gives this worker's micro-batches, of which there may be none."""

    def __init__(self, training: Training, facts: raw.StepFacts) -> None:
        self._training, self._session, self._facts = training, training.session, facts
        self._batch: raw.BatchFacts | None = None
        self._seed = seed_of_step(training.seed, facts.number)
        self.begun = self.updated = False
        self.number: int = facts.number  # from 1
        self.epoch: int = facts.epoch  # from 0
        self.total: int = facts.total_steps
        self.ends_epoch: bool = facts.ends_epoch
        self.learning_rate: float = facts.learning_rate
        self.loss = self.gradient_norm = float("nan")  # until the update
        seed_all(self._seed, STEP, training.on_gpu)

    def _begin(self) -> bool:
        """True the first time."""
        self._training.model.refuse_stray_gradients()
        is_first, self.begun = not self.begun, True
        if is_first:
            self._training.model.buffers.note_start()
            self._training.watch.begin()
        return is_first

    def __iter__(self) -> "Step":
        return self

    def __next__(self) -> Any:
        session, training = self._session, self._training
        if self._batch or self.updated:
            raise UsageError(
                "the step has been updated"
                if self.updated
                else "each micro-batch needs step.backward(loss) before the next is read"
            )
        is_first = self._begin()
        batch = session.lib.accel_next_batch(session.handle)
        if not batch:
            session.check()
            training.watch.end()
            seed_all(self._seed, BEFORE_UPDATE, training.on_gpu)
            raise StopIteration
        data = training.load(batch, self.epoch)
        self._batch = facts = batch.contents
        session.lib.accel_data_ready(session.handle)
        if not is_first:
            training.model.buffers.reset()
        training.model.buffers.begin_forward()
        seed_all(facts.seed, FORWARD, training.on_gpu)
        return data

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """`loss` is the micro-batch's mean over `weight` things: by default, its samples."""
        batch, session, model = self._batch, self._session, self._training.model
        if not batch:
            raise UsageError(
                f"step.backward() needs a micro-batch that has had none; {ALTERNATING}"
            )
        if loss.numel() != 1:
            raise UsageError(
                f"the loss must be one number, the mean, but has the shape {list(loss.shape)}"
            )
        count = float(batch.count if weight is None else weight)
        total = 0.0
        if count != 0:  # a mean over nothing is NaN
            (loss.float() * (count * self._facts.loss_scale)).backward()
            model.hand_over_gradients()
            total = loss.item() * count
        if batch.number == 0:
            model.buffers.keep_first_outcome()
        model.buffers.end_forward()
        self._batch = None
        session.check(session.lib.accel_add(session.handle, total, count))

    def update(self, *only: object) -> bool:
        """Syncs, clips, sets the rates and steps every optimizer. False if the step is skipped."""
        session, training = self._session, self._training
        if self.updated or only:
            raise UsageError(ALTERNATING)
        if self._batch or session.lib.accel_next_batch(session.handle):
            raise UsageError(
                "step.update() needs every micro-batch read, and step.backward() for each"
            )
        self._begin()
        training.model.buffers.share_first_outcome()
        applies = bool(session.lib.accel_sync(session.handle))
        session.check()
        self.updated = True
        self.loss, self.gradient_norm = self._facts.loss, self._facts.gradient_norm
        seed_all(self._seed, UPDATE, training.on_gpu)
        if not applies:
            training.model.buffers.reset()
            return False
        training.model.take_means()
        for optimizer in training.optimizers:
            optimizer.step()
        return True

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Before `backward` it is a sum, which is averaged as the loss is; elsewhere, as it is."""
        number = float(value.detach() if isinstance(value, torch.Tensor) else value)
        self._session.check(
            self._session.lib.accel_log(self._session.handle, name.encode(), number)
        )
