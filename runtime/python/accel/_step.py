"""One step of a run, as the program's loop sees it."""

import warnings
from typing import Any

import torch

from accel._advice import Advice
from accel._data.source import Source
from accel._data.streamed import Streamed
from accel._engine import Engine, Stage
from accel._errors import UsageError
from accel._native.library import LONGEST_METRIC_NAME
from accel._state.optimizer import ALTERNATING

_LEAVES_ITS_LOOP = b"the program leaves its loop over a step's micro-batches before that ends"


def as_number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def checked_name(name: str) -> str:
    """The runtime's own refusal would end the run, even if the program caught it."""
    if not 0 < len(name.encode()) <= LONGEST_METRIC_NAME:
        raise UsageError(
            f'"{name}" is no name for a logged value: use 1 to {LONGEST_METRIC_NAME} bytes'
        )
    return name


class Step:
    """One update of the model, from one global batch. Iterating over a `Run` gives these.

    Iterating over a step gives this worker's micro-batches, on the model's device. A worker may get
    none, so make no collective call in that loop. When another worker is lost, the loop goes on
    with more micro-batches, some of them repeats, so sum values over it with `log`.

        for batch in step:
            step.backward(loss_of(batch))
        step.update()

    Attributes:
        number: Counts the run's steps from 1, skipped ones included.
        epoch: Counts the passes over the data from 0.
        total: The run's length in steps, or 0 for a stream whose end is not known.
        learning_rate: The rate of the first parameter group in this step.
        loss: The mean over the whole global batch. NaN before `sync`.
        gradient_norm: The mean gradient's norm before clipping. NaN before `sync`.
        skipped: After `sync`, whether there is no update: the gradient was not finite, the weights
            totalled 0, or a stream had ended. For a step in `training.skip_steps` it is true from
            the start, and there are no micro-batches.
        begun: Whether the loop over the micro-batches has begun.
        updated: Whether `update` has been called.
    """

    def __init__(self, engine: Engine, source: Source, advice: Advice) -> None:
        """Only a `Run` makes steps."""
        self._engine, self._source, self._advice = engine, source, advice
        self._samples = 0  # of the open micro-batch
        self.number: int = engine.step.number
        self.epoch: int = engine.step.epoch
        self.total: int = engine.step.total_steps
        self.begun = self.updated = self._synced = engine.stage is Stage.UPDATED
        self._read_facts()

    def _read_facts(self) -> None:
        facts = self._engine.step
        self._ends_epoch: bool = facts.ends_epoch
        self.learning_rate: float = facts.learning_rate
        self.loss: float = facts.loss if self._synced else float("nan")
        self.gradient_norm: float = facts.gradient_norm if self._synced else float("nan")
        self.skipped: bool = facts.skipped

    @property
    def ends_epoch(self) -> bool:
        """Whether this is its epoch's last step. A stream knows that only after `sync`."""
        if not self._synced and isinstance(self._source, Streamed):
            warnings.warn(
                "for a stream, step.ends_epoch is always False before step.update()", stacklevel=2
            )
        return self._ends_epoch

    def __iter__(self) -> "Step":
        return self

    def __next__(self) -> Any:
        engine = self._engine
        if self._synced:
            raise UsageError(f"the step has been {'updated' if self.updated else 'synced'}")
        if engine.stage is Stage.IN_MICRO_BATCH:
            raise UsageError("each micro-batch needs step.backward(loss) before the next is read")
        if not self.begun:
            self.begun = True
            self._source.begin_step(engine.step)
        while True:
            if not engine.is_prepared:
                engine.prepare()
                self._source.follow_dealing()
            if facts := engine.begin_micro_batch():
                batch = self._source.take(facts)
                batch.report(engine.session, facts)
                if batch.items > 0 and not self.skipped:
                    self._samples = batch.samples
                    engine.begin_forward(facts.seed)
                    return batch.data
                engine.end_micro_batch()
            elif not engine.exchange(self._source.collect, is_early=True):
                raise StopIteration

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Runs the micro-batch's backward pass. Call it once for each, in place of `loss.backward`.

        Args:
            loss: The mean over this micro-batch. Do not divide it by the accumulation count, and
                do not scale it for f16: the run does both.
            weight: How many things `loss` is a mean of, such as tokens. By default, the
                micro-batch's samples. With 0 the micro-batch adds nothing.
        """
        if self._engine.stage is not Stage.IN_MICRO_BATCH or self._synced:
            raise UsageError(
                f"step.backward() needs a micro-batch that has had none; {ALTERNATING}"
            )
        self._engine.backward(loss, self._samples if weight is None else as_number(weight))
        self._engine.end_micro_batch()

    def sync(self) -> bool:
        """Forms the mean gradient over all workers, and leaves it in each parameter's `.grad`.

        This is optional, since `update` does it too. Call it to look at the gradient, or to change
        it alike on all ranks, before it is applied. It is unscaled, and clipped to `clip_norm`.
        In a sharded run this call costs each worker a copy of the gradient.

        Returns:
            False if the step is skipped; `.grad` is then None. Call `update` in either case.
        """
        return self._sync("a program that calls step.sync()")

    def _sync(self, reader: str) -> bool:
        engine = self._engine
        if not self._synced:
            if engine.stage is Stage.BETWEEN_MICRO_BATCHES and not self.skipped:
                engine.session.call("forgo_recovery", _LEAVES_ITS_LOOP)
            if engine.stage is not Stage.MICRO_BATCHES_DONE and (
                engine.stage is Stage.IN_MICRO_BATCH or any(True for _ in self)
            ):
                raise UsageError(
                    "step.update() needs every micro-batch read, and step.backward() for each"
                )
            engine.exchange(self._source.collect, is_early=False)
            self._source.end_step(engine.step)
            engine.sync(reader)
            self._synced = True
            self._read_facts()
            self._advice.after_sync(engine.step)
        return not self.skipped

    def update(self, *only: object) -> bool:
        """Syncs, sets the rates, and steps every optimizer and scheduler. Call it once a step.

        The mean gradient stays in `.grad` until the loop's body ends. In a sharded run it does so
        only if the program has called `sync`, and otherwise `.grad` is None.

        Args:
            *only: Refused. All optimizers step together.

        Returns:
            False if the step was skipped.
        """
        if self.updated or only:
            raise UsageError(ALTERNATING)
        applies = self._sync(reader="")
        self.updated = True
        if applies:
            self._engine.apply()
            self._read_facts()
        return applies

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Adds a value to this step's line in metrics.jsonl, and to TensorBoard.

        For a micro-batch's mean, such as its accuracy, use `log_mean`.

        Args:
            name: Up to 63 bytes.
            value: In a micro-batch, before its `backward`, this is a sum: the sums are totalled
                and divided by the step's weight. Anywhere else it is recorded as it is, and the
                one that a single worker would have logged last counts.
        """
        self._engine.session.call("log", checked_name(name), as_number(value))

    def log_mean(self, name: str, value: float | torch.Tensor) -> None:
        """Logs a mean over this micro-batch, before or after its `backward`.

        The step's line gets the mean over all workers' micro-batches, weighted as the loss is.

        Args:
            name: Up to 63 bytes.
            value: The mean. Outside the loop over micro-batches it is recorded as it is.
        """
        self._engine.session.call("log_mean", checked_name(name), as_number(value))
