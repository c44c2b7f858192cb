"""Takes one Trainer over, for as long as nothing stands in the way of the promise."""

import inspect
from collections.abc import Callable
from typing import Any

from accel._errors import UsageError
from accel._managed import group
from accel._managed.job import Level, job
from accel._managed.patching import replaced, wrap
from accel._managed.trainer import folders, obstacles
from accel._managed.trainer.evaluation import Evaluation
from accel._managed.trainer.loop import Loop
from accel._managed.trainer.world import World
from accel._managed.watched import watch


class Manager:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._world = trainer, World(trainer.args)
        self._is_training = False
        wrap(trainer, "train", self._train)
        if obstacles.in_class(type(trainer)):
            return
        self._evaluation = Evaluation(trainer, self._world)
        wrap(trainer, "evaluation_loop", self._evaluate)
        wrap(trainer.callback_handler, "call_event", self._world.shown)
        for name in ("log", "_evaluate", "save_model"):
            wrap(trainer, name, self._world.shown)

    def _obstacle(self) -> str | None:
        if job.has_own_run or job.level in (Level.LOOP, Level.WATCHED):
            return "it has trained in another way before Trainer.train()"
        return obstacles.in_trainer(self._trainer)

    def _evaluate(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._is_training and self._obstacle():
            return stock(*arguments, **keywords)
        return self._evaluation.run(stock, *arguments, **keywords)

    def _train(self, train: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if job.level is Level.LOOP:
            raise UsageError(
                "the script has called an Accelerator's prepare(), so it is managed as a loop of "
                "its own; Trainer prepares its model itself, so leave that call out"
            )
        if job.level is Level.TRAINER:
            raise UsageError(
                "a managed script can train once, since a run folder holds one run, and this is a "
                "second train(); put each stage in a script of its own, or run without --managed"
            )
        call = inspect.signature(train).bind(*arguments, **keywords)
        given = {**call.arguments, **call.kwargs}
        searches = given.get("trial") is not None
        if why := "it searches for hyperparameters" if searches else self._obstacle():
            watch(why)
            return train(*arguments, **keywords)

        session, trainer = job.open(0), self._trainer
        job.announce(Level.TRAINER, f"it trains with {type(trainer).__name__}")
        if group.is_scripts_own() and session.workers > 1:
            job.say(
                "the script made its process group before its TrainingArguments, so a failure "
                "during its own collective calls goes back to the last checkpoint"
            )
        resumes = bool(session.lib.accel_recall(session.handle))
        session.check()
        name = "resume_from_checkpoint"
        if asked := given.get(name):
            folder = None if resumes else folders.choose(session, asked, trainer.args.output_dir)
            if resumes:
                job.say(f"the run folder has a checkpoint, so {name} is passed over")
            if name in call.arguments:
                call.arguments[name] = folder
                arguments, keywords = call.args, call.kwargs
            else:
                keywords[name] = folder

        self._is_training = True
        try:
            with replaced(trainer, _inner_training_loop=Loop(trainer, self._world, resumes).run):
                return train(*arguments, **keywords)
        finally:
            self._is_training = False
