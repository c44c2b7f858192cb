"""The way into transformers. Only two constructors are wrapped; the rest is done to instances."""

from collections.abc import Callable
from typing import Any

from accel._managed import group
from accel._managed.job import job
from accel._managed.patching import wrap
from accel._managed.trainer import obstacles


def _finish_arguments(finish: Callable[[Any], None], args: Any) -> None:
    """This is where transformers would make Gloo's or NCCL's group."""
    if job.level is None and not job.has_own_run and not obstacles.in_arguments(args):
        group.supply(args.ddp_timeout)
    finish(args)


def _make_trainer(
    make: Callable[..., None], trainer: Any, *arguments: Any, **keywords: Any
) -> None:
    from accel._managed.trainer.manager import Manager

    # Some of TRL's trainers go on to build on the default group in their constructors.
    if job.level is None and obstacles.in_class(type(trainer)):
        group.give_back()
    job.is_building_trainer = True
    try:
        make(trainer, *arguments, **keywords)
    finally:
        job.is_building_trainer = False
    Manager(trainer)


def hook_arguments(module: Any) -> None:
    wrap(module.TrainingArguments, "__post_init__", _finish_arguments)


def hook_trainer(module: Any) -> None:
    wrap(module.Trainer, "__init__", _make_trainer)
