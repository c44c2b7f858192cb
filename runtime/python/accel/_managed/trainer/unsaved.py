"""Names what the script's callbacks and its Trainer subclass remember, but no checkpoint holds."""

from collections.abc import Sized
from typing import Any

from transformers.trainer_callback import ExportableState

from accel._managed.job import job

_LIBRARIES = "transformers.", "trl.", "peft."
# Trainer's and TRL's own, which are saved or do not matter.
_KNOWN = {
    "current_flos", "_total_loss_scalar", "_globalstep_last_logged", "_total_train_tokens",
    "current_gradient_accumulation_steps", "model_preparation_time", "_signature_columns",
    "_gen_kwargs", "_eval_dataloaders", "push_in_progress",
}  # fmt: skip


def _marks(owner: object) -> dict[str, object]:
    return {
        name: len(value)
        if isinstance(value, list | dict | set) and isinstance(value, Sized)
        else repr(value)
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, bool | int | float | list | dict | set | None) and name not in _KNOWN
    }


class Unsaved:
    def __init__(self, trainer: Any) -> None:
        self._watched = [
            (each, _marks(each))
            for each in (trainer, *trainer.callback_handler.callbacks)
            if not isinstance(each, ExportableState)
            and not type(each).__module__.startswith(_LIBRARIES)
        ]

    def check(self) -> None:
        for owner, before in list(self._watched):
            changed = [name for name, mark in _marks(owner).items() if before.get(name) != mark]
            if changed:
                self._watched = [each for each in self._watched if each[0] is not owner]
                job.say(
                    f"{type(owner).__name__}.{changed[0]} changes, but is not saved and starts "
                    "afresh after a failure; if it steers the training, keep it in a callback that "
                    "is an ExportableState"
                )
