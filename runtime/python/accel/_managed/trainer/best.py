"""The folder that `load_best_model_at_end` will load, which Trainer remembers only by its path.

After a rewind or a fork, another course of the run may have removed that folder or written it
again. Trainer would then end with the last model, or with weights that this run never had.
"""

import json
from pathlib import Path
from typing import Any

from accel._errors import SettingsError
from accel._managed.job import job
from accel._managed.trainer import folders


def _figures(history: list[dict[str, Any]], metric: str) -> dict[tuple[int, str], str]:
    """The first of each at a step. As text, so that a NaN equals itself."""
    return {
        (entry.get("step", 0), name): json.dumps(float(value))
        for entry in reversed(history)
        for name, value in entry.items()
        if name.endswith(("loss", metric)) and isinstance(value, int | float)
    }


def _find_fault(trainer: Any) -> str:
    folder = trainer.state.best_model_checkpoint
    # A callback may name a folder of its own, of which nothing more is known.
    if not folder or (Path(folder).is_dir() and not Path(folder).name.startswith("checkpoint-")):
        return ""
    if (history := folders.read_history(folder)) is None:
        return f"the best model so far was in {folder}, which is gone"
    metric = trainer.args.metric_for_best_model or "loss"
    ours, theirs = _figures(trainer.state.log_history, metric), _figures(history, metric)
    if any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys()):
        return f"the best model so far was in {folder}, which another run has written again"
    return ""


def _fault(trainer: Any) -> str:
    """Rank 0 decides, since only it is sure to see the folders. Collective."""
    session = job.session()
    return str(session.gather_objects(_find_fault(trainer) if session.rank == 0 else "")[0])


def warn_of_loss(trainer: Any) -> None:
    """At a start this is no error: the steps to come may make a better model."""
    if trainer.args.load_best_model_at_end and (fault := _fault(trainer)):
        job.say(f"{fault}; unless a later one is better, load_best_model_at_end will be refused")


def settle(trainer: Any) -> None:
    """Before Trainer ends the training, when it loads that folder and may delete all the others."""
    if not (fault := _fault(trainer)):
        return
    if trainer.args.load_best_model_at_end:
        raise SettingsError(
            f"{fault}, so load_best_model_at_end cannot load it; the last step is saved, so put "
            "that folder back and start again, or start without load_best_model_at_end"
        )
    trainer.state.best_model_checkpoint = None
