"""A step's forward and backward passes, by Trainer's own `training_step`.

Trainer divides each micro-batch's loss by the step's tokens, or by its micro-batches, so the step's
gradient is the plain sum of theirs. The tokens are therefore counted over all ranks first.
"""

import math
import sys
from typing import Any, NamedTuple

import torch

from accel._data.randomness import SAMPLING, seed_all
from accel._data.source import MicroBatch
from accel._engine import Engine
from accel._errors import UsageError
from accel._managed import group
from accel._managed.job import job
from accel._managed.patching import replaced
from accel._managed.trainer.recipe import Recipe
from accel._managed.trainer.side_metrics import Noted, SideMetrics
from accel._managed.trainer.world import World
from accel._native import library as raw


class _Result(NamedTuple):
    number: int
    loss: Any  # a tensor until the step's end, since reading it would wait for a GPU
    operations: float
    input_tokens: int
    noted: Noted


class MicroBatches:
    def __init__(self, trainer: Any, world: World, engine: Engine, recipe: Recipe) -> None:
        self._trainer, self._world, self._engine, self._recipe = trainer, world, engine, recipe
        self._share: list[MicroBatch] = []
        self._dealing = 0  # that the share belongs to
        self._count = 0  # of all workers
        self._tokens: Any = None  # Trainer's num_items_in_batch
        self._is_empty = self._scaled = False

    def _is_trained_on(self, batch: MicroBatch) -> bool:
        short = self._recipe.parts.drop_last and batch.items < self._recipe.micro_batch
        return batch.items > 0 and not short

    def _count_tokens(self, batch: MicroBatch, seed: int) -> tuple[Any, torch.dtype | None]:
        """By Trainer's method, which a subclass may also use to change the batch."""
        trainer = self._trainer
        seed_all(seed, SAMPLING, trainer.args.device)
        (data,), count = trainer.get_batch_samples(iter([batch.data]), 1, trainer.args.device)
        self._share.append(batch._replace(data=data))
        return (count.item(), count.dtype) if isinstance(count, torch.Tensor) else (count, None)

    def _pass_over(self, share: list[MicroBatch]) -> None:
        """For a step in training.skip_steps, of which only a stream has read anything."""
        engine = self._engine
        self._share, self._is_empty = share, True
        engine.seed_step()
        if self._recipe.source.length() != raw.STREAM:
            self._count = engine.step.micro_batches
        else:
            self._count = sum(engine.session.gather_objects(sum(map(self._is_trained_on, share))))

    def _load_share(self) -> None:
        """Collective."""
        trainer, session, source = self._trainer, self._engine.session, self._recipe.source
        self._share, self._dealing, own = [], session.group().dealing, []
        with session.timing(raw.Phase.DATA):
            source.follow_dealing()
            loaded = source.take_share(self._engine.step)
        if self._engine.step.skipped:
            self._pass_over([batch for batch, _ in loaded])
            return
        with self._world.hidden():
            for batch, seed in loaded:
                if not self._is_trained_on(batch):
                    self._share.append(batch)
                    continue
                count = self._count_tokens(batch, seed)
                own += [] if batch.is_audit else [count]
        self._engine.seed_step()  # for the callbacks that come next
        counts = [each for part in session.gather_objects(own) for each in part]
        self._count, self._tokens, self._is_empty = len(counts), None, False
        if counts and all(count is not None for count, _ in counts):
            total, dtype = sum(count for count, _ in counts), counts[0][1]
            self._is_empty = total == 0
            self._tokens = (
                torch.tensor(total, dtype=dtype, device=trainer.args.device) if dtype else total
            )

    def load(self) -> int:
        """Loads this worker's share. Returns how many micro-batches all have found. Collective."""
        engine = self._engine
        with engine.session.timing(raw.Phase.DATA):
            self._recipe.source.begin_step(engine.step)
        self._load_share()
        while engine.deal_again():
            self._load_share()
        # Trainer logs the mean loss of the steps since this one, and a skipped step has no loss.
        self._trainer._globalstep_last_logged += engine.step.skipped and self._count > 0
        return self._count

    def _backward(self, loss: torch.Tensor, **options: Any) -> None:
        # Accelerate divides by this. Later Trainers set it to 1, having divided already.
        if (again := self._trainer.accelerator.gradient_accumulation_steps) > 1:
            job.say(
                "this Trainer divides the gradient by gradient_accumulation_steps twice, "
                f"so it is {again} times too small, as without --managed; newer ones do not"
            )
        scale, self._scaled = self._engine.step.loss_scale / again, True
        scaled = loss if scale == 1 else loss * scale
        # Only the stock training_step's own pass is known to be the last. Another training_step
        # might run a second one, or look at `.grad`, and compute_loss might run an earlier one.
        maker = getattr(self._trainer.training_step, "__module__", "").partition(".")[0]
        is_last = sys._getframe(1).f_code.co_name == "training_step"
        if is_last and maker in ("transformers", "trl") and not options:
            self._engine.state.model.gradients.backward(scaled, 1)
        else:
            scaled.backward(**options)

    def _gather_locally(self, tensor: Any) -> Any:
        accelerator, caller = self._trainer.accelerator, sys._getframe(1).f_globals["__name__"]
        if caller.partition(".")[0] not in ("accelerate", "transformers", "trl"):
            job.say(
                "in a micro-batch, accelerator.gather gives only that micro-batch's values, as on "
                "one process; a loss cannot see other workers' batches"
            )
        return type(accelerator).gather(accelerator, tensor)

    def _compute(self, number: int, inputs: Any, side: SideMetrics) -> _Result:
        trainer, engine, state = self._trainer, self._engine, self._trainer.state
        self._scaled = False
        with (
            self._world.hidden(),
            side.catching() as noted,
            replaced(trainer.accelerator, backward=self._backward, gather=self._gather_locally),
            replaced(state, num_input_tokens_seen=state.num_input_tokens_seen),
        ):
            seen = state.num_input_tokens_seen
            loss = trainer.training_step(trainer.model_wrapped, inputs, self._tokens)
            loss = (
                loss.detach().clone()
                if torch.is_tensor(loss)
                else torch.tensor(loss, dtype=torch.float64)
            )
            trainer._track_num_input_tokens(inputs)
            seen = state.num_input_tokens_seen - seen
        if engine.step.loss_scale != 1 and not self._scaled:
            raise UsageError(
                "with fp16, training_step must call self.accelerator.backward, to scale the loss"
            )
        # The runtime divides the sum by the total of these weights, which is 1.
        engine.take_gradients(loss, 1 / self._count)
        return _Result(number, loss, float(trainer.floating_point_ops(inputs)), seen, noted)

    def _tally(self, results: list[_Result], side: SideMetrics) -> None:
        trainer, losses = self._trainer, [each.loss for each in results]
        finite = list(filter(math.isfinite, losses))
        if trainer.args.logging_nan_inf_filter and finite != losses:
            losses = [sum(finite) * len(losses) / len(finite)] if finite else []
        trainer._tr_loss += sum(losses)
        for result in results:
            trainer.current_flos += result.operations
            trainer.state.num_input_tokens_seen += result.input_tokens
            side.add(result.noted)

    def _try(self, side: SideMetrics) -> list[_Result]:
        """Computes this worker's share. It leaves no trace in the Trainer."""
        trainer, engine, session = self._trainer, self._engine, self._engine.session
        engine.prepare()
        if session.group().dealing != self._dealing:
            self._load_share()
        trainer.current_gradient_accumulation_steps = self._count
        accumulation, results = trainer.accelerator.gradient_state, []
        with group.refusing("a micro-batch"):
            while facts := engine.begin_micro_batch():
                batch = self._share.pop(0)
                batch.report(session, facts)
                # Without a token the loss would be 0 / 0. Such a step is skipped.
                if self._is_trained_on(batch) and not self._is_empty:
                    accumulation._set_sync_gradients(facts.number == self._count - 1)
                    engine.begin_forward(facts.seed)
                    result = self._compute(facts.number, batch.data, side)
                    results += [] if batch.is_audit else [result]
                engine.end_micro_batch()
                if not batch.is_audit and any(map(self._is_trained_on, self._share[:1])):
                    handler = trainer.callback_handler
                    trainer.control = handler.on_substep_end(
                        trainer.args, trainer.state, trainer.control
                    )
        accumulation._set_sync_gradients(True)
        return [each._replace(loss=float(each.loss)) for each in results]

    def run(self, side: SideMetrics) -> None:
        """Collective. Leaves the engine ready for its sync."""
        engine, source = self._engine, self._recipe.source
        own: list[_Result] = []
        everyones: list[_Result] = []

        def collect() -> None:
            source.collect()
            everyones[:] = (each for part in engine.session.gather_objects(own) for each in part)

        own[:] = self._try(side)
        while engine.exchange(collect, is_early=True):
            own[:] = self._try(side)
        engine.exchange(collect, is_early=False)
        source.end_step(engine.step)
        self._tally(sorted(everyones, key=lambda each: each.number), side)
