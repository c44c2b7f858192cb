"""Saving a run into one of Trainer's folders, and starting a new run folder from one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accel._engine import Engine
from accel._errors import SettingsError, UsageError
from accel._managed.job import job
from accel._managed.trainer import folders, schedule
from accel._managed.trainer.recipe import Recipe
from accel._managed.trainer.world import World
from accel._native import library as raw

# Trainer's own files hold the model, the optimizer and the scheduler.
_OBJECTS = "state.", "accel/sampler", "accel/stream"
_CURSOR = [field[0] for field in raw.Cursor._fields_]
# A run folder remembers these settings or checks them, but a new one knows only the command.
_MAY_CHANGE = (
    "training.last_window", "training.clip_norm", "training.reduction", "training.non_finite",
    "training.skip_steps", "scheduler.learning_rate", "scheduler.total",
)  # fmt: skip
_SETTINGS = (
    "training.shuffle", "training.loss_scale", *schedule.SETTINGS, "scheduler.reference_batch",
    *_MAY_CHANGE,
)  # fmt: skip
# Trainer writes from one process, while the others wait.
_SECONDS_FOR_A_SAVE = 600


class Saving:
    def __init__(self, trainer: Any, world: World, engine: Engine, recipe: Recipe) -> None:
        self._trainer, self._world, self._engine, self._recipe = trainer, world, engine, recipe
        self.is_between_steps = False

    def wait_and_gather(self, value: object) -> list[Any]:
        """Every rank's `value`, once none is saving. Collective.

        A callback may have made one rank save alone. That rank gives None here when it needs the
        others' parts of a sharded optimizer.
        """
        (optimizer,) = self._engine.state.optimizers
        while None in (everyones := self._engine.session.gather_objects(value)):
            assert optimizer.shard
            with optimizer.shard.gathered(keeps=False):
                pass
        return everyones

    @contextlib.contextmanager
    def _whole_optimizer(self) -> Iterator[None]:
        args, (optimizer,) = self._trainer.args, self._engine.state.optimizers
        if not optimizer.shard or args.save_only_model:
            yield
            return
        # The script's own code sees the true world, and the other ranks may be anywhere then.
        if not (self.is_between_steps and self._world.is_hidden):
            raise UsageError(
                "the script calls _save_checkpoint itself, where the other workers cannot send "
                "their parts of the optimizer's state (training.shard = optimizer); set "
                "control.should_save = True in a callback instead"
            )
        self._engine.session.gather_objects(None)
        with optimizer.shard.gathered(keeps=args.should_save):
            yield

    def save(self, stock: Callable[..., None], model: Any, trial: Any) -> None:
        """Around `_save_checkpoint`. A script may call that on one rank, so nothing here waits,
        unless the optimizer is sharded."""
        trainer, session = self._trainer, self._engine.session
        if scaler := trainer.accelerator.scaler:  # for stock Trainer, since the runtime scales
            scaler.load_state_dict({**scaler.state_dict(), "scale": session.tell().loss_scale})
        session.call("long_work", _SECONDS_FOR_A_SAVE)
        with session.timing(raw.Phase.CHECKPOINT), self._whole_optimizer():
            if trainer.args.should_save:
                name = f"checkpoint-{trainer.state.global_step}"
                folders.begin_writing(Path(trainer._get_output_dir(trial), name))
            stock(model, trial)
        session.call("long_work", 0)
        self._engine.save()

    def save_place(self, folder: str) -> None:
        """In place of `_save_rng_state`: the generators follow from the place in the data."""
        engine, session = self._engine, self._engine.session
        # Trainer's own method makes the folder on every rank, and `on_save` may rely on that.
        Path(folder).mkdir(parents=True, exist_ok=True)
        if not (self._trainer.args.should_save and self.is_between_steps):
            return
        cursor, getters = session.tell(), engine.state.objects.getters
        content = {
            "cursor": {name: getattr(cursor, name) for name in _CURSOR},
            "reference_workers": int(session.setting("training.reference_workers")),
            "recipe": self._recipe.describe(engine.seed),
            "settings": {name: session.setting(name) for name in _SETTINGS},
            "objects": {name: get() for name, get in getters.items() if name.startswith(_OBJECTS)},
            "tensors": folders.sample_tensors(self._trainer.model),
            "suspect": session.lib.accel_suspicion(session.handle).decode(errors="replace"),
        }
        folders.write(Path(folder), content)


class Resume:
    """Trainer has loaded the folder's weights by now."""

    def __init__(self, trainer: Any, folder: str) -> None:
        self._trainer, self.folder = trainer, folder
        self.saved = folders.read(Path(folder))

    def reference_workers(self) -> int | None:
        """The folder's, unless the script's accumulation now makes up for other workers."""
        if not self.saved:
            return None
        workers = job.session().workers
        batches = self._trainer.args.gradient_accumulation_steps * workers
        is_made_up = batches == self.saved["recipe"]["the micro-batches in a step"]
        return workers if is_made_up else int(self.saved["reference_workers"])

    def _check_settings(self, saved: dict[str, str]) -> None:
        """Once the runtime has resolved them. A change counts only if the user has asked for it."""
        session = job.session()
        for name, then in saved.items():
            if (now := session.setting(name)) == then:
                continue
            change = f"{name} was {then or 'not set'} and is now {now or 'not set'}"
            if name not in _MAY_CHANGE:
                raise SettingsError(
                    f"cannot resume from {self.folder}: {change}; restore that, or load the "
                    "weights and begin a new run"
                )
            if not session.is_chosen(name):
                raise SettingsError(
                    f"cannot resume from {self.folder}: {change}; choose one with --set {name}=..."
                )
            job.say(f"changed since {self.folder}: {change}")

    def _check(self, saved: dict[str, Any], recipe: Recipe, seed: int) -> None:
        for what, now in recipe.describe(seed).items():
            if saved["recipe"][what] != now:
                raise SettingsError(
                    f"cannot resume from {self.folder}: {what} was {saved['recipe'][what]} and is "
                    f"now {now}; restore that, or load the weights and begin a new run"
                )
        found = folders.sample_tensors(self._trainer.model)
        if name := next(
            (name for name in found if found[name] != saved["tensors"].get(name)), None
        ):
            job.say(
                f'"{name}" is not what it was when {self.folder} was written, so this resume is '
                "not exact; Trainer's folders leave out an adapter's base model"
            )

    def load(self, engine: Engine, recipe: Recipe) -> None:
        """Between the engine's `register` and its `start`."""
        trainer = self._trainer
        if self.saved:
            self._check(self.saved, recipe, engine.seed)
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
        trainer._load_optimizer_and_scheduler(self.folder)
        trainer._load_scaler(self.folder)
        if not engine.state.schedulers:  # the runtime's schedule starts from the peaks
            for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        for name, state in self.saved["objects"].items() if self.saved else ():
            if name not in engine.state.objects.getters:
                raise SettingsError(f"{self.folder} was written with another sampler or trainer")
            engine.state.objects.load(name, state)
        engine.state.note_step_end(finishing=False)

    def _estimate_cursor(self, cursor: raw.Cursor, recipe: Recipe) -> raw.Cursor:
        trainer = self._trainer
        cursor.step = cursor.updates = step = trainer.state.global_step
        cursor.epoch, steps = divmod(step, recipe.steps_per_epoch)
        cursor.position = 0 if trainer.args.ignore_data_skip else steps * recipe.global_batch
        cursor.samples_applied = step * recipe.global_batch
        if trainer.accelerator.scaler:
            cursor.loss_scale = trainer.accelerator.scaler.get_scale()
        lost = ["the order of the data", "the random numbers", "the running loss"]
        if not Path(self.folder, "optimizer.pt").exists():
            lost = ["the optimizer", "the schedule", *lost]
        job.say(
            f"resuming from step {step} of {self.folder}, which has no record of a managed run: "
            f"{', '.join(lost[:-1])} and {lost[-1]} cannot be restored, so this epoch may repeat "
            "some samples and miss others"
        )
        return cursor

    def seek(self, engine: Engine, recipe: Recipe) -> None:
        """Once the engine has started."""
        if self.saved:
            self._check_settings(self.saved.get("settings", {}))
            engine.seek(raw.Cursor(**self.saved["cursor"]))
            job.say(f"resuming exactly from step {engine.steps_done} of {self.folder}")
            if why := self.saved.get("suspect"):
                text = f"{self.folder} is from a suspect run: {why}"
                engine.session.lib.accel_suspect(engine.session.handle, os.fsencode(text))
        else:
            engine.seek(self._estimate_cursor(engine.session.tell(), recipe))
