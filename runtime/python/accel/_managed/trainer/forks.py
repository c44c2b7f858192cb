"""A run that `accel-ctl fork` has begun, whose batch or data may differ from its parent's.

Trainer turns epochs into steps, and steps into epochs, as if every step so far had had today's
batch and data. Where that is untrue, only a length in steps means what it says.
"""

import sys
from typing import Any

from accel._engine import Engine
from accel._errors import SettingsError
from accel._managed.trainer.progress import Place
from accel._managed.trainer.recipe import Recipe


def _check_length(engine: Engine, recipe: Recipe) -> None:
    cursor = engine.session.tell()
    left = (recipe.epochs - cursor.epoch) * recipe.steps_per_epoch
    steps = cursor.step + max(left - cursor.position // recipe.global_batch, 0)
    if steps != recipe.steps:
        raise SettingsError(
            "this fork has another batch or other data than its parent, so Trainer would count "
            f"its epochs wrongly; give its length in steps: with training.steps = {steps} or "
            f"max_steps={steps} it ends with the last of its {recipe.epochs} epochs"
        )


def follow_fork(trainer: Any, engine: Engine, recipe: Recipe, place: Place) -> None:
    """At every start, once the run has its place in the data. Collective."""
    session = engine.session
    parents = session.parents("samples"), session.parents("training.global_batch")
    if parents not in ((None, None), (recipe.source.length(), recipe.global_batch)):
        place.has_changed_windows = True
    recipe.source.follow_fork(engine.state.objects)
    if place.has_changed_windows and trainer.args.max_steps <= 0:
        _check_length(engine, recipe)
    elif place.has_changed_windows and not session.is_chosen("training.epochs"):
        recipe.epochs = sys.maxsize
