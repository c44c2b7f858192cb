"""Copies what Trainer logs into the run's own metrics, from which the report plots it."""

from numbers import Real
from typing import Any

from accel._managed.job import job
from accel._native.library import LONGEST_METRIC_NAME

# A line of the metrics has these already, for its own step rather than as a mean over several.
_OWN = "step", "epoch", "loss", "grad_norm", "learning_rate"
# Trainer's timings would make the metrics differ from one run to the next.
_TIMES = "_runtime", "_per_second", "_preparation_time"


class Logs:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._copied = trainer, len(trainer.state.log_history)

    def copy(self) -> None:
        """Takes the numbers that Trainer's history has gained, and of each name the last."""
        history = self._trainer.state.log_history
        values = {
            str(name): float(value)
            for entry in history[self._copied :]
            for name, value in entry.items()
            if isinstance(value, Real) and name not in _OWN and not str(name).endswith(_TIMES)
        }
        self._copied = len(history)
        for name, value in values.items():
            if 0 < len(name.encode()) <= LONGEST_METRIC_NAME:
                job.session().call("log_value", name, value)
            else:  # The runtime's refusal would fail a script that knows nothing of its limits.
                job.say(f"metrics.jsonl leaves out names of over {LONGEST_METRIC_NAME} bytes")
