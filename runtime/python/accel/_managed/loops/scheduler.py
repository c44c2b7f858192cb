"""A prepared scheduler, which ticks as often on any number of workers.

Accelerate steps it once for each process in every update, and many scripts multiply their totals to
match. So the rule stays, with the reference number of workers, unless `scheduler.unit` is `steps`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from accel._errors import SettingsError
from accel._managed.job import job
from accel._managed.loops.training import Training
from accel._managed.patching import wrap

_TOTAL = "num_training_steps"  # as transformers and diffusers call it


def _length(scheduler: Any) -> int | None:
    """Of a schedule that is not meant to go on: a cosine would climb again."""
    for function in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(function, functools.partial):
            return function.keywords.get(_TOTAL)
        if inspect.isfunction(function):
            return inspect.getclosurevars(function).nonlocals.get(_TOTAL)
    return getattr(scheduler, "total_steps", None)


def _warn_of_end(end: int, ticks: int, holds: bool) -> None:
    then = "the rate stays at its last value" if holds else "its rate climbs again"
    cure = (
        f"it ticks {ticks} times an update, once for each of training.reference_workers, as in "
        "Accelerate; to tick once an update, use --set scheduler.unit=steps"
        if ticks > 1
        else "give it the run's number of updates as its total"
    )
    job.say(f"the scheduler has run past its end at {end} ticks, and {then}: {cure}")


def pace(prepared: Any, training: Training) -> Any:
    session, inner = training.session, prepared.scheduler
    unit = session.setting("scheduler.unit") if session.is_chosen("scheduler.unit") else None
    if unit == "samples":
        raise SettingsError("in an Accelerate loop, scheduler.unit is steps or worker_steps")
    end = _length(inner)

    def step(stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        follows_update = prepared.step_with_optimizer and prepared.gradient_state.sync_gradients
        if not follows_update or any(each.step_was_skipped for each in prepared.optimizers):
            stock(*arguments, **keywords)
            return
        ticks = 1 if unit == "steps" else training.reference
        # PyTorch's cosine may be meant to go up and down, unless the ticks have hurried it.
        last = end or (getattr(inner, "T_max", None) if ticks > 1 else None)
        if last and inner.last_epoch >= last:
            _warn_of_end(last, ticks, holds=bool(end))
        for _ in range(ticks):
            if not end or inner.last_epoch < end:
                inner.step(*arguments, **keywords)

    if "step" not in vars(prepared):
        wrap(prepared, "step", step)
    return prepared
