"""All that a Trainer knows of its run besides tensors, as one object for the runtime to save."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import ExportableState

from accel._errors import SettingsError
from accel._managed.job import job
from accel._managed.trainer import schedule
from accel._managed.trainer.side_metrics import SideMetrics
from accel._state.codec import version_of

# The rest of TrainerState follows from the arguments, or differs between the ranks.
_STATE = (
    "epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric",
    "best_global_step", "best_model_checkpoint",
)  # fmt: skip
_TRAINER = "current_flos", "_total_loss_scalar", "_globalstep_last_logged"


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


@dataclasses.dataclass
class Place:
    """The loop's own variables."""

    open_epoch: int | None = None  # the one that has had on_epoch_begin but no on_epoch_end
    epoch_began: dict[str, Any] | None = None  # the moment before that event
    first_epoch: int = 0  # the earliest that may still be trained on
    gradient_norm: float | None = None
    learning_rate: float | None = None
    seconds: float = 0.0
    has_changed_windows: bool = False  # by a fork, at some step behind us


class Progress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.place, self.side = Place(), SideMetrics(trainer)
        self._history: tuple[Any, int, str] = (None, 0, "")

    def _history_text(self) -> list[str]:
        """This runs after every step, so only the last entry, which may grow, is encoded anew."""
        entries = self._trainer.state.log_history
        known, count, text = self._history
        if known is not entries or count >= len(entries):
            count, text = 0, ""
        for entry in entries[count:-1]:
            text += json.dumps(entry, default=_plain) + "\n"
        self._history = entries, max(len(entries) - 1, 0), text
        return [text, *(json.dumps(entry, default=_plain) for entry in entries[-1:])]

    def _callbacks(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                while name in named:
                    name += "+"
                named[name] = callback
        return named

    def _read_callbacks(self) -> dict[str, Any]:
        return {
            name: each.state().get("attributes", {}) for name, each in self._callbacks().items()
        }

    def _set_callbacks(self, attributes: dict[str, Any]) -> None:
        for name, callback in self._callbacks().items():
            vars(callback).update(attributes.get(name, {}))

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {name: getattr(trainer.state, name) for name in _STATE},
            "trainer": {name: getattr(trainer, name) for name in _TRAINER},
            "history": self._history_text(),
            "loss": trainer._tr_loss,
            "control": vars(trainer.control),
            "callbacks": self._read_callbacks(),
            "place": vars(self.place),
            "side": self.side.state_dict(),
            "schedule": schedule.describe(trainer),
            "steps": trainer.state.max_steps,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        if saved["schedule"] != (now := schedule.describe(trainer)):
            raise SettingsError(
                f"the schedule was {saved['schedule']} and is now {now}, but it cannot change on "
                "resume; restore it, or begin a new run from these weights"
            )
        if saved["steps"] != trainer.state.max_steps:
            saved["control"]["should_training_stop"] = False
            job.say(
                f"the run had {saved['steps']} steps and now has {trainer.state.max_steps}; a "
                "schedule that depends on that number follows the new one from here on"
            )
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["trainer"])
        trainer.state.log_history = list(map(json.loads, "".join(saved["history"]).splitlines()))
        trainer._tr_loss = saved["loss"].to(trainer.args.device)
        self.place = Place(**saved["place"])
        self.side.load_state_dict(saved["side"])
        vars(trainer.control).update(saved["control"])
        self._set_callbacks(saved["callbacks"])

    def moment(self) -> dict[str, Any]:
        """What a callback is likely to look at, for `replaying`."""
        state = self._trainer.state
        clock = {"epoch": state.epoch, "global_step": state.global_step}
        return {"state": clock, "callbacks": copy.deepcopy(self._read_callbacks())}

    def _go_to(self, moment: dict[str, Any]) -> None:
        vars(self._trainer.state).update(moment["state"])
        self._set_callbacks(moment["callbacks"])

    @contextlib.contextmanager
    def replaying(self, moment: dict[str, Any]) -> Iterator[None]:
        """For an event that an unbroken run would not have again, but a new process needs.

        The callbacks see the run as it was at that moment, so they set up what is not saved as they
        did then. Whatever they do to the saved state is undone, since it has been done already.
        """
        trainer = self._trainer
        now, control = self.moment(), dict(vars(trainer.control))
        groups = [dict(group) for group in trainer.optimizer.param_groups]
        versions = [version_of(each) for each in trainer.model.parameters()]
        self._go_to(copy.deepcopy(moment))
        yield
        self._go_to(now)
        vars(trainer.control).update(control)
        for group, before in zip(trainer.optimizer.param_groups, groups, strict=False):
            group.update(before)
        if versions != [version_of(each) for each in trainer.model.parameters()]:
            job.say(
                "a callback changes the weights in on_train_begin or on_epoch_begin, which come "
                "again after a resume, so the result differs from an unbroken run's"
            )
