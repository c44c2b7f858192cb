"""Names what the script's callbacks and its Trainer subclass remember, but no checkpoint holds."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from accel._managed.job import job
from accel._state.codec import bytes_of

_LIBRARIES = "transformers.", "trl.", "peft.", "accelerate.", "torch.", "datasets."
# Trainer's and TRL's own, which are saved or do not matter.
_KNOWN = {
    "current_flos", "_total_loss_scalar", "_globalstep_last_logged", "_total_train_tokens",
    "current_gradient_accumulation_steps", "model_preparation_time", "_signature_columns",
    "_gen_kwargs", "_eval_dataloaders", "push_in_progress", "_tr_loss", "ref_model", "model",
    "model_wrapped", "train_dataset", "eval_dataset",
}  # fmt: skip
# This runs after every step, so it looks at a little of each attribute.
_DEPTH, _TENSORS, _ELEMENTS = 2, 4, 16


def _is_scripts(value: object) -> bool:
    return not type(value).__module__.startswith(_LIBRARIES)


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    """Such as an average of the weights, which may be a module, a dict or an object with either."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from reversed(list(value.parameters()))  # the first layers are often frozen
    elif depth > 0 and _is_scripts(value) and not isinstance(value, Trainer):
        inner = getattr(value, "__dict__", value)
        inner = list(inner.values()) if isinstance(inner, dict) else inner
        for each in inner[-_TENSORS * 4 :] if isinstance(inner, list | tuple) else ():
            yield from _tensors_in(each, depth - 1)


class Unsaved:
    def __init__(self, trainer: Any) -> None:
        self._saved = {
            each.data_ptr()
            for each in trainer.model.state_dict().values()
            if isinstance(each, torch.Tensor)
        }
        self._watched = [
            (each, self._marks(each))
            for each in (trainer, *trainer.callback_handler.callbacks)
            if _is_scripts(each) and not isinstance(each, ExportableState)
        ]

    def _mark(self, value: object) -> object:
        if isinstance(value, bool | int | float):
            return repr(value)
        own = (each for each in _tensors_in(value, _DEPTH) if each.data_ptr() not in self._saved)
        samples = [
            bytes_of(each.detach().flatten()[:_ELEMENTS])
            for each in itertools.islice(own, _TENSORS)
            if each.numel()
        ]
        return (len(value) if isinstance(value, list | dict | set) else 0, samples)

    def _marks(self, owner: object) -> dict[str, object]:
        attributes = getattr(owner, "__dict__", {})
        return {name: self._mark(each) for name, each in attributes.items() if name not in _KNOWN}

    def check(self) -> None:
        for owner, before in list(self._watched):
            marks = self._marks(owner)
            if name := next(
                (name for name in marks if before.get(name, (0, [])) != marks[name]), None
            ):
                self._watched = [each for each in self._watched if each[0] is not owner]
                job.say(
                    f"{type(owner).__name__}.{name} changes, but is not saved and starts afresh "
                    "after a failure or a stop; if the result depends on it, keep it in the "
                    "attributes of an ExportableState callback, or as buffers of the model"
                )
