"""Copies what Trainer logs into the run's own metrics, from which the report plots it."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

from accel._managed.job import job
from accel._native.library import LONGEST_METRIC_NAME, MOST_METRICS

# A line of the metrics has these already, for its own step rather than as a mean over several.
_OWN = "step", "epoch", "loss", "grad_norm", "learning_rate"
# Times would make the metrics differ from one run to the next.
_TIMES = "_runtime", "_per_second", "_preparation_time"
# The runtime fails a run that exceeds its limits, of which the script knows nothing. A line takes
# values twice: from the step, and from its hooks.
_MOST_NAMES = MOST_METRICS // 2


@contextlib.contextmanager
def copying(trainer: Any) -> Iterator[None]:
    """Takes the numbers that the block adds to Trainer's history, and of each name the last."""
    before = len(trainer.state.log_history)
    yield
    values = {
        name: float(value)
        for entry in trainer.state.log_history[before:]
        for name, value in entry.items()
        if isinstance(value, Real) and name not in _OWN and not str(name).endswith(_TIMES)
    }
    fitting = [name for name in values if 0 < len(str(name).encode()) <= LONGEST_METRIC_NAME]
    if len(fitting[:_MOST_NAMES]) < len(values):
        job.say(
            f"metrics.jsonl leaves out some logged values, since it takes {_MOST_NAMES} at a time, "
            f"with names of up to {LONGEST_METRIC_NAME} bytes; Trainer's history has them all"
        )
    for name in fitting[:_MOST_NAMES]:
        job.session().call("log_value", str(name), values[name])
