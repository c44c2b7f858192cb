"""The loop that stands in for Trainer's own, on the engine. Trainer's methods do the rest.

Everything up to `on_step_end` belongs to the step. Logging, evaluating and saving are the step's
hooks, so a failure in them costs no step: the next start does them again.
"""

import contextlib
import inspect
import time
from typing import Any

import torch
from transformers import TrainerCallback

from accel._data.randomness import HOOKS, seed_all, seed_of_epoch
from accel._engine import Engine
from accel._errors import UsageError
from accel._managed.job import IS_TRIAL, job
from accel._managed.patching import replaced
from accel._managed.trainer import best, schedule
from accel._managed.trainer.forks import follow_fork
from accel._managed.trainer.logs import Logs
from accel._managed.trainer.micro_batches import MicroBatches
from accel._managed.trainer.progress import Progress
from accel._managed.trainer.recipe import Recipe
from accel._managed.trainer.resuming import Resume, Saving
from accel._managed.trainer.unsaved import Unsaved
from accel._managed.trainer.world import World
from accel._native import library as raw
from accel._state.training import TrainingState


class Loop:
    def __init__(self, trainer: Any, world: World, has_checkpoint: bool) -> None:
        """`has_checkpoint`: the run folder has one, which comes before any of Trainer's folders."""
        self._trainer, self._world, self._has_checkpoint = trainer, world, has_checkpoint
        self._progress = Progress(trainer)

    def _event(self, name: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, name)(
            trainer.args, trainer.state, trainer.control
        )

    def _epoch_event(self, name: str, epoch: int) -> None:
        """Under a seed of its own, since after a resume it may come elsewhere in the loop."""
        seed = seed_of_epoch(self._engine.seed, epoch, name == "on_epoch_end")
        seed_all(seed, HOOKS, self._trainer.args.device)
        self._event(name)

    def _prepare_trainer(self, stock_folder: str | None) -> None:
        trainer, recipe = self._trainer, self._recipe
        recipe.defaults.update(schedule.take_settings(trainer, job.session(), recipe.steps))
        with self._world.hidden():
            trainer._init_training_state(
                recipe.steps, recipe.steps_per_epoch, recipe.epochs, stock_folder, None
            )
            trainer._prepare_for_training(recipe.steps, recipe.loader, None)
        # A resumed run's totals cover all of it, as if it had never been broken.
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        trainer._initial_global_step = trainer._globalstep_last_logged = trainer.state.global_step
        trainer._tr_loss, trainer._total_loss_scalar = (
            torch.zeros((), device=trainer.args.device),
            0.0,
        )
        trainer.model.zero_grad()
        trainer.model.train()

    def _make_engine(self) -> Engine:
        trainer, objects = self._trainer, {"trainer": self._progress}
        if getattr(trainer.args, "sync_ref_model", False) and trainer.ref_model is not None:
            objects["ref_model"] = trainer.ref_model
        by_runtime = isinstance(trainer.lr_scheduler, schedule.RuntimeSchedule)
        state = TrainingState(
            job.session(),
            trainer.model,
            trainer.optimizer.optimizer,  # without Accelerate's wrapper, which would scale it
            schedulers=None if by_runtime else trainer.lr_scheduler,
            steps_schedulers=False,
            objects=objects,
            chains_batch_norm=True,
        )
        return Engine(job.session(), state, weights_gradients=False)

    def _start(self, resume: Resume | None) -> None:
        engine, recipe = self._engine, self._recipe
        flags = raw.DROPS_EXCESS_VALUES
        # A background save holds a copy of the state in the host's memory. A script that trains
        # there has been sized without one.
        if engine.state.device.type == "cpu":
            flags |= raw.SAVES_IN_FOREGROUND
        engine.open(recipe.source.length(), None, recipe.defaults, flags)
        recipe.source.register(engine.state.objects)
        engine.register()
        if resume:
            # In a world of one, Trainer reads the optimizer's state into the host's memory.
            with self._world.hidden() if engine.state.is_sharded else contextlib.nullcontext():
                resume.load(engine, recipe)
        engine.start()
        if resume:
            resume.seek(engine, recipe)
        follow_fork(self._trainer, engine, recipe, self._progress.place)
        best.warn_of_loss(self._trainer)
        self._began = time.time() - self._progress.place.seconds

    def _agree(self) -> None:
        """A callback may ask on one rank alone. This also waits for the rank that saves."""
        trainer = self._trainer
        own = vars(trainer.control), trainer.state.best_model_checkpoint
        everyones = self._saving.wait_and_gather(own)
        for name in vars(trainer.control):
            setattr(trainer.control, name, any(flags[name] for flags, _ in everyones))
        trainer.state.best_model_checkpoint = everyones[0][1]

    def _log_evaluate_and_save(self, epoch: int) -> None:
        trainer, place = self._trainer, self._progress.place
        self._agree()
        if not (
            trainer.control.should_log
            or trainer.control.should_evaluate
            or trainer.control.should_save
        ):
            return
        # An evaluation may lead to a save of the best model.
        if trainer.control.should_save or trainer.control.should_evaluate:
            self._engine.session.call("compare_replicas")
        with self._world.hidden(), replaced(self._saving, is_between_steps=True):
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss, place.gradient_norm, trainer.model_wrapped, None, epoch,
                self._ignored_keys, self._began, learning_rate=place.learning_rate,
            )  # fmt: skip
        self._agree()

    def _end_epoch(self) -> None:
        place = self._progress.place
        if (epoch := place.open_epoch) is None:
            return
        if self._trainer.control.should_epoch_stop:
            place.first_epoch = epoch + 1
        place.open_epoch = None
        self._epoch_event("on_epoch_end", epoch)
        self._log_evaluate_and_save(epoch)

    def _hooks(self) -> None:
        step, trainer = self._engine.step, self._trainer
        self._log_evaluate_and_save(step.epoch)
        control = trainer.control
        if step.ends_epoch or control.should_epoch_stop or control.should_training_stop:
            self._end_epoch()
        self._logs.copy()
        self._unsaved.check()

    def _find_data(self) -> int:
        """Loads the step, and returns its micro-batches: 0 if training ends instead. Collective.

        An epoch may turn out to have ended already: a stream that ends with a whole step shows it
        only now, and a folder of Trainer's may date from just before `on_epoch_end`.
        """
        engine, place = self._engine, self._progress.place
        while True:
            cursor = engine.session.tell()
            if place.open_epoch is not None and (
                place.open_epoch < max(cursor.epoch, place.first_epoch)
                or self._trainer.control.should_epoch_stop
            ):
                self._end_epoch()
                # Outside the hooks, this shows that rank 0 has saved.
                engine.session.call("barrier")
            epoch = max(cursor.epoch, place.first_epoch)
            if self._trainer.control.should_training_stop or epoch >= self._recipe.epochs:
                return 0
            if cursor.epoch < place.first_epoch:
                cursor.epoch, cursor.position = place.first_epoch, 0
                engine.seek(cursor)
            if place.open_epoch is None:
                place.open_epoch, place.epoch_began = epoch, self._progress.moment()
                self._epoch_event("on_epoch_begin", epoch)
            self._batches_before = cursor.position // self._recipe.micro_batch
            if count := self._micro_batches.load():
                return count
            if cursor.position == 0:
                raise UsageError("the training data has too few samples for one batch")
            place.first_epoch = cursor.epoch + 1

    def _gradient_reader(self) -> str:
        """Callbacks can see `.grad` only in these two events."""
        for callback in self._trainer.callback_handler.callbacks:
            for event in ("on_pre_optimizer_step", "on_optimizer_step"):
                function = getattr(getattr(callback, event), "__func__", None)
                if function is not getattr(TrainerCallback, event):
                    return f"{type(callback).__name__}.{event}"
        return ""

    def _update(self) -> None:
        trainer, engine, place = self._trainer, self._engine, self._progress.place
        applies = engine.sync(self._gradient_reader() if engine.state.is_sharded else "")
        self._event("on_pre_optimizer_step")
        if applies:
            engine.apply()
        # Accelerate's wrapper reports the first, and a scheduler warns without the second.
        trainer.optimizer._is_overflow, trainer.optimizer._opt_called = not applies, True
        self._event("on_optimizer_step")
        place.gradient_norm = engine.step.gradient_norm
        place.learning_rate = trainer._get_learning_rate()
        # Trainer steps a scheduler that needs a metric when it evaluates.
        if applies and "metrics" not in inspect.signature(trainer.lr_scheduler.step).parameters:
            trainer.lr_scheduler.step()
        engine.state.model.gradients.drop()

    def _step(self, micro_batches: int) -> None:
        trainer, step = self._trainer, self._engine.step
        trainer.model.train()  # for a rank without a micro-batch too
        self._event("on_step_begin")
        self._micro_batches.run(self._progress.side)
        self._update()
        trainer.state.global_step = step.number
        done = self._batches_before + micro_batches
        trainer.state.epoch = step.epoch + done / self._recipe.batches_per_epoch
        self._progress.place.seconds = time.time() - self._began
        self._event("on_step_end")

    def _begin(self, is_exact_resume: bool) -> None:
        progress, place = self._progress, self._progress.place
        with progress.replaying(progress.moment()) if is_exact_resume else contextlib.nullcontext():
            self._event("on_train_begin")
        if place.open_epoch is not None and place.epoch_began:
            with progress.replaying(place.epoch_began):
                self._epoch_event("on_epoch_begin", place.open_epoch)

    def _train(self) -> None:
        trainer, engine = self._trainer, self._engine
        self._unsaved = Unsaved(trainer)
        if trainer.args.eval_on_start and engine.steps_done == 0:
            trainer._evaluate(None, self._ignored_keys, skip_scheduler=True)
            trainer.model.train()
        self._logs = Logs(trainer)
        engine.run_hooks(self._hooks)
        self._recipe.source.begin_loop()
        while True:
            if trainer.control.should_training_stop:
                engine.finish()
            if not engine.begin_step():
                break
            if micro_batches := self._find_data():
                self._step(micro_batches)
                self._logs.copy()
                engine.run_hooks(self._hooks)
            else:
                engine.finish()
        self._end_epoch()
        self._logs.copy()

    def run(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """It has the arguments of `Trainer._inner_training_loop`."""
        trainer, self._ignored_keys = self._trainer, ignore_keys_for_eval
        if IS_TRIAL:
            trainer.args.output_dir = str(job.session().folder / "output")
        folder = None if self._has_checkpoint else resume_from_checkpoint
        resume = Resume(trainer, folder) if folder else None
        saved = resume.saved if resume else None
        trainer.accelerator.free_memory()
        reference = resume.reference_workers() if resume else None
        recipe = self._recipe = Recipe(trainer, self._world, job.session(), reference)
        self._prepare_trainer(None if saved else folder)
        engine = self._engine = self._make_engine()
        self._micro_batches = MicroBatches(trainer, self._world, engine, recipe)
        saving = self._saving = Saving(trainer, self._world, engine, recipe)
        stock_save = trainer._save_checkpoint
        try:
            self._start(resume)
            with replaced(
                trainer,
                _save_checkpoint=lambda model, trial=None: saving.save(stock_save, model, trial),
                _save_rng_state=saving.save_place,
            ):
                self._begin(engine.steps_done > 0 and (self._has_checkpoint or bool(saved)))
                self._train()
            best.settle(trainer)
        except BaseException as error:
            engine.advise_on(error)
            engine.close()  # at once, so that the others need not wait for this process to end
            raise
        finally:
            recipe.source.close()
        engine.release()  # the run stays open for the script's collective calls
        with self._world.hidden():
            return trainer._finalize_training(None, recipe.samples_in_all, self._began)
