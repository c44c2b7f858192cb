"""The engine: a model's way through the runtime's steps, with no policy of its own.

It does not load data, and does not decide when to evaluate, save or stop. A client does that, as
`Run` does, and drives the engine in this order:

    open, register, start
    while begin_step():
        repeat, for as long as exchange() says so:
            prepare
            while begin_micro_batch():
                begin_forward, backward or take_gradients, end_micro_batch
        if sync():
            apply
        run_hooks       (optional, and then also once before the first step)
    close
"""

import contextlib
import ctypes as c
import enum
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping

import torch

from accel._collectives import HAS_OWN_GROUP, may_wait_elsewhere
from accel._data import randomness
from accel._errors import UsageError
from accel._native import library as raw
from accel._native.session import Session
from accel._state.training import TrainingState
from accel._watch import Watch


class Stage(enum.Enum):
    NOT_STARTED = enum.auto()
    BEFORE_LOOP = enum.auto()
    STEP_BEGUN = enum.auto()
    IN_MICRO_BATCH = enum.auto()
    BETWEEN_MICRO_BATCHES = enum.auto()
    MICRO_BATCHES_DONE = enum.auto()
    SYNCED = enum.auto()  # with a mean that has yet to be applied
    UPDATED = enum.auto()  # or skipped
    ENDED = enum.auto()


_COMPUTING = Stage.IN_MICRO_BATCH, Stage.BETWEEN_MICRO_BATCHES, Stage.MICRO_BATCHES_DONE
# The runtime knows a library by its build id, which Python code and some builds of PyTorch lack.
_LIBRARIES = "torch", "transformers", "accelerate", "trl", "peft"


class Engine:
    def __init__(self, session: Session, state: TrainingState, weights_gradients: bool) -> None:
        """`weights_gradients`: a micro-batch's weight multiplies its gradient, and not its loss."""
        self.session, self.state, self._weights_gradients = session, state, weights_gradients
        self.stage = Stage.NOT_STARTED
        self.step = raw.StepFacts()  # the runtime's own struct, from the first step on
        self.steps_done = 0
        self._finishing = self._lent_interrupt = self._has_run_forward = self._has_mean = False
        self.is_prepared = False  # for this try at the step's micro-batches
        self._exchange: int | None = None  # its outcome
        self._has_own_group = False
        self._weight = 0.0  # of the open micro-batch
        self._number: int | None = 0  # likewise; None if it is only audited
        # This worker's in the step, each with its factor. Reading one would wait for a GPU.
        self._losses: list[tuple[torch.Tensor, float] | None] = []

    def open(
        self,
        samples: int,
        schedule: Callable[[int, int], float] | None,
        defaults: Mapping[str, object],
        flags: int = 0,
    ) -> None:
        session, device = self.session, self.state.device
        flags |= raw.HANDS_OVER | raw.ALLOWS_ROUNDS | raw.ALLOWS_SHARDING
        flags |= raw.ALLOWS_RECOVERY | raw.REPEATS_ITSELF
        options = raw.Options(c.sizeof(raw.Options), samples, flags=flags)
        options.adopt = session.callback(raw.Adopt, self.state.adopt, None)
        if schedule:
            options.schedule = session.callback(
                raw.Schedule, lambda tick, total: float(schedule(tick, total)), float("nan")
            )
        if device.type == "cuda":
            options.stream = torch.cuda.current_stream(device).cuda_stream
        session.open(options)
        for name, value in {"scheduler.learning_rate": self.state.peak, **defaults}.items():
            if value is not None:
                session.call("default", name, str(value))
        self.seed = int(session.lib.accel_seed(session.handle))

    def _declare_threads(self) -> None:
        threads, usual = str(torch.get_num_threads()), os.environ.get("OMP_NUM_THREADS", "1")
        self.session.call("depends_on", "PyTorch's thread count", threads)
        if threads != usual and self.session.rank == 0 and self.state.device.type == "cpu":
            warnings.warn(
                f"PyTorch has {threads} threads, where accel-launch gives {usual}. The weights "
                f"depend on that number: set OMP_NUM_THREADS={threads} to keep it on any number "
                "of workers.",
                stacklevel=4,
            )

    def register(self) -> None:
        session, state = self.session, self.state
        self._declare_threads()
        for name in _LIBRARIES:
            if version := getattr(sys.modules.get(name), "__version__", None):
                session.call("depends_on", name, str(version))
        if state.schedulers:
            unused = {"kind": "constant", "warmup": 0, "scale": "none", "learning_rate": state.peak}
            for key, value in unused.items():
                session.call("pin", f"scheduler.{key}", str(value), "its scheduler sets the rate")
        state.register()

    def start(self) -> None:
        """Resumes, or gives all ranks rank 0's state. Collective."""
        session, state = self.session, self.state
        # The runtime takes only unhandled signals, and a KeyboardInterrupt would lose the step.
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            self._lent_interrupt = True
        if may_wait_elsewhere():
            session.lib.accel_keep_ranges(session.handle, HAS_OWN_GROUP)
        self._look_for_own_group()
        # A state_dict that a client has loaded since `register` replaces the state's tensors.
        for optimizer in state.optimizers:
            optimizer.refresh()
        state.model.gradients.start()
        self._has_mean = True
        state.restore()
        self._watch = Watch(state.module, state.objects.getters)
        self.steps_done = session.lib.accel_steps_done(session.handle)
        self.stage = Stage.BEFORE_LOOP

    def _look_for_own_group(self) -> None:
        """Gloo, NCCL and MPI have no way to do without a rank, or to take a new one in."""
        if not self._has_own_group and may_wait_elsewhere():
            self._has_own_group = True
            self.session.call("forgo_recovery", HAS_OWN_GROUP)

    def _take_interrupt_back(self) -> None:
        if self._lent_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._lent_interrupt = False

    def release(self) -> None:
        """Gives the model and the optimizers back to the program."""
        if self.stage is not Stage.NOT_STARTED:
            self.state.model.gradients.drop()
            self._watch.close()
        self.stage, self.step = Stage.ENDED, raw.StepFacts()
        self.state.release()

    def close(self) -> int:
        holds_mean = self.session.is_open and self._has_mean
        self.release()
        result = self.session.close()
        # After a failure, a thread that is stuck in MPI or NCCL may still write to it.
        if holds_mean and result >= 0:
            self.state.model.gradients.mean.release()
        self._take_interrupt_back()
        return result

    def seek(self, cursor: raw.Cursor) -> None:
        """Before the loop, or before a step's first micro-batch. All ranks move alike."""
        self.session.call("seek", c.byref(cursor))
        self.steps_done = cursor.step
        if self.stage is Stage.STEP_BEGUN:
            self._report_rates()

    def _seed(self, purpose: int, number: int) -> None:
        seed = randomness.seed_of_step(self.seed, number)
        randomness.seed_all(seed, purpose, self.state.device)

    def _is_last_step(self) -> bool:
        step = self.step
        if self._finishing or step.total_steps:
            return self._finishing or bool(step.number == step.total_steps)
        return bool(
            step.ends_epoch and str(step.epoch + 1) == self.session.setting("training.epochs")
        )

    def _leave_step(self, for_hooks: bool = False) -> None:
        state = self.state
        if self.stage is Stage.BEFORE_LOOP:
            state.modes.begin_loop()
        else:
            if self.stage in _COMPUTING:
                state.model.buffers.undo_forward()
            if self.stage is Stage.SYNCED and state.is_sharded:  # it ends without its update
                state.share_update(self._finishing)
            if not self._is_last_step():  # an eval() there is not meant for a longer run's steps
                state.modes.note()
            state.note_step_end(self._finishing)
        state.mark(samples=for_hooks)
        state.model.gradients.drop()

    def begin_step(self) -> bool:
        """Finishes the step before. False if the run has finished; a stop raises SystemExit.

        Collective. If every rank has asked to finish, it may also give up a step before its sync.
        """
        session = self.session
        if self.stage is Stage.ENDED:
            return False
        self._leave_step()
        self._look_for_own_group()
        facts = session.lib.accel_next_step(session.handle)
        status = session.check()
        self.steps_done = session.lib.accel_steps_done(session.handle)
        if not facts:
            self.stage = Stage.ENDED
            if status == raw.STOPPED:  # what follows the loop is for a finished run
                raise SystemExit(session.lib.accel_exit_status(status))
            self._take_interrupt_back()
            self._seed(randomness.END, self.steps_done)
            return False
        self.stage, self.step, self._has_run_forward = Stage.STEP_BEGUN, facts.contents, False
        self._losses, self.is_prepared, self._exchange = [], False, None
        self.state.model.gradients.mean.reclaim()
        self._report_rates()
        self.seed_step()
        return True

    def seed_step(self) -> None:
        """Gives all ranks the same random numbers, as at the step's start."""
        self._seed(randomness.STEP, self.step.number)

    def _refuse_stray_gradients(self) -> None:
        if self.state.model.gradients.exist():
            raise UsageError(
                "a backward pass outside a micro-batch would count once for each worker; "
                "add its term to the loss of step.backward()"
            )

    def prepare(self) -> None:
        """Before each try at the micro-batches. After a loss it is collective, and may change the
        dealing, so that what the client has loaded ahead is of no use."""
        self.state.model.gradients.prepare()
        self.is_prepared = True

    def deal_again(self) -> bool:
        """True if a worker has been lost since the dealing, so that the step starts over."""
        if not self.session.lib.accel_deal_again(self.session.handle):
            self.session.check()
            return False
        self._losses, self.is_prepared, self._exchange = [], False, None
        if self.stage is not Stage.STEP_BEGUN:
            self.stage = Stage.BETWEEN_MICRO_BATCHES
            self.state.model.buffers.forget_outcomes()
        return True

    def exchange(self, collect: Callable[[], object], *, is_early: bool) -> bool:
        """After the micro-batches: sums their gradients, and has `collect` gather whatever else
        they have left with each worker. True if they must be computed again instead. Collective.

        A client calls it with `is_early` while it can still hand more micro-batches out. That may
        do nothing, so it calls it again before `sync`.
        """
        session = self.session
        if self._exchange == raw.EXCHANGED or (is_early and self._exchange is not None):
            return False
        losses, self._losses = self._losses, []
        for index, loss in enumerate(losses):
            if loss:
                session.call("set_loss", index, loss[0].item() * loss[1])
        self._exchange = session.check(session.lib.accel_exchange(session.handle, is_early))
        if self._exchange == raw.EXCHANGED:
            collect()
            self.state.model.buffers.share_outcome()
        return self._exchange != raw.EXCHANGE_PUT_OFF and self.deal_again()

    def begin_micro_batch(self) -> raw.BatchFacts | None:
        """This worker's next one, for the client to load; or None when it has had them all."""
        self._refuse_stray_gradients()
        if self.stage is Stage.STEP_BEGUN:
            self.state.model.buffers.note_start()
            self._watch.begin()
        self._watch.check_collectives()
        batch = self.session.lib.accel_next_batch(self.session.handle)
        if not batch:
            self.session.check()
            self.stage = Stage.MICRO_BATCHES_DONE
            self._watch.end()
            self._seed(randomness.BEFORE_UPDATE, self.step.number)
            return None
        facts: raw.BatchFacts = batch.contents
        self.stage = Stage.IN_MICRO_BATCH
        self._number, self._weight = None if facts.is_audit else facts.number, 0.0
        self._losses.append(None)
        return facts

    def begin_forward(self, seed: int) -> None:
        """Once the micro-batch is loaded."""
        self.session.lib.accel_data_ready(self.session.handle)
        buffers = self.state.model.buffers
        if self._has_run_forward:
            buffers.reset()
        self._has_run_forward = True
        buffers.begin_forward()
        self.state.model.gradients.begin_forward()
        randomness.seed_all(seed, randomness.FORWARD, self.state.device)

    def backward(self, loss: torch.Tensor, weight: float) -> None:
        """`loss` is the micro-batch's mean over `weight` things."""
        if loss.numel() != 1:
            raise UsageError(
                f"the loss must be one number, the mean, but has the shape {list(loss.shape)}"
            )
        model = self.state.model
        on_loss, on_gradient = (
            (1.0, weight) if self._weights_gradients and weight else (weight, 1.0)
        )
        on_loss *= self.step.loss_scale
        if on_loss != 1 and model.gradients.exist():
            raise UsageError(
                "a second backward pass in a micro-batch would miss its weight and the loss scale; "
                "add its term to the loss of step.backward(), or use torch.autograd.grad"
            )
        self._weight = weight
        if weight != 0:  # a mean over nothing is NaN
            model.gradients.backward(loss.float() * on_loss, on_gradient)
            model.gradients.hand_over(on_gradient)
            self._losses[-1] = loss.detach().clone(), weight
        model.buffers.keep_outcome(self._number)

    def take_gradients(self, summed_loss: torch.Tensor, weight: float) -> None:
        """In place of `backward`, for a client that has run the passes itself. `.grad` then holds
        the gradient of the summed loss, times the step's loss scale."""
        self._losses[-1], self._weight = (summed_loss, 1.0), weight
        self.state.model.gradients.hand_over(1)
        self.state.model.buffers.keep_outcome(self._number)

    def end_micro_batch(self) -> None:
        """One without a backward pass has the weight 0."""
        self.state.model.gradients.refuse_unfinished_pass()
        self.stage = Stage.BETWEEN_MICRO_BATCHES
        self.session.call("add", 0.0, self._weight)

    def _report_rates(self) -> None:
        if self.state.schedulers:
            rates = [rate for each in self.state.optimizers for rate in each.rates()]
            self.session.call("set_learning_rates", (c.c_double * len(rates))(*rates), len(rates))

    def sync(self, reader: str) -> bool:
        """Leaves the mean gradient in `.grad`. False if the step is skipped. Collective.

        `reader` names whatever in the program may look at `.grad` before `apply`, if anything does.
        Unless some rank has one, a sharded run gives each mean only to the parameter's owners.
        """
        session, model = self.session, self.state.model
        self._refuse_stray_gradients()
        readers = session.gather(reader.encode()) if self.state.is_sharded else []
        applies = bool(session.lib.accel_sync(session.handle))
        session.check()
        self.stage = Stage.SYNCED if applies else Stage.UPDATED
        self._seed(randomness.UPDATE, self.step.number)
        if applies:
            model.gradients.mean.give()
            if any(readers):
                model.gradients.mean.give_foreign(next(filter(None, readers)))
            model.buffers.take_outcome()
        else:
            model.buffers.reset()
        return applies

    def apply(self) -> None:
        """Steps the optimizers with what `.grad` now holds, and then the schedulers."""
        state = self.state
        self.stage = Stage.UPDATED
        self._report_rates()
        mean = state.model.gradients.mean
        with mean.only_owned() if state.is_sharded else contextlib.nullcontext():
            for optimizer in state.optimizers:
                optimizer.take_rates()
                optimizer.step(state.device)
        if state.is_sharded:
            state.share_update(self._finishing)
        for scheduler in state.schedulers.values():
            scheduler.step(self.step.loss)

    def run_hooks(self, work: Callable[[], object]) -> None:
        """Does `work` for the step that has been updated, or that a failure left unfinished.

        Collective. Until it has ended on all ranks, a rescue leaves it for the next start.
        """
        session, resumed = self.session, self.stage is Stage.BEFORE_LOOP
        self._leave_step(for_hooks=True)
        facts = session.lib.accel_hooks_begin(session.handle)
        session.check()
        if not facts:
            return
        self.stage, self.step = Stage.UPDATED, facts.contents
        self.steps_done = self.step.number
        if resumed and not self.step.skipped:  # a hook may read the rates from the optimizer
            for optimizer in self.state.optimizers:
                optimizer.take_rates()
        self._seed(randomness.HOOKS, self.step.number)
        try:
            work()
        except Exception:
            self.abandon()
            raise
        session.call("hooks_end")

    def finish(self) -> None:
        """Any one rank may ask that the run end for good, with this step."""
        if self.stage is not Stage.ENDED:
            self.session.call("request", raw.REQUEST_FINISH)
        self._finishing = True

    def save(self) -> None:
        """Any one rank may ask for a checkpoint at the end of this step."""
        if self.stage is not Stage.ENDED:
            self.session.call("request", raw.REQUEST_SAVE)

    def save_as(self, name: str) -> None:
        """Collective."""
        if self.stage in _COMPUTING or self.stage is Stage.SYNCED:
            raise UsageError(
                f'the checkpoint "{name}" cannot be saved in the middle of a step; save it in a '
                "hook, or after step.update()"
            )
        self.state.save_as(name, self.stage in (Stage.UPDATED, Stage.ENDED), self._finishing)

    def advise_on(self, error: BaseException | None) -> None:
        """Before `close`: adds to an error about a lack of memory what would save some."""
        session = self.session
        is_short = isinstance(error, torch.cuda.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
        )
        if not (error and is_short and session.is_open) or self.state.is_sharded:
            return
        if (workers := session.workers) > 1:
            has_too_many = int(session.setting("training.shard_copies")) >= workers
            copies = f" with training.shard_copies = {workers - 1}" * has_too_many
            error.args = (
                f"{error} [accel: training.shard = optimizer{copies} divides the optimizer's "
                f"state among the {workers} workers, and gives the same weights]",
            )

    def abandon(self) -> None:
        """For a failure that has left the state sound: has the last finished step saved."""
        self.session.lib.accel_abandon(self.session.handle)
