"""PyTorch on accel's runtime. accel-python(3) is the manual."""

from accel._checkpoint import load
from accel._errors import Error, PeerFailed, SettingsError, UsageError
from accel._launch import launch
from accel._results import Mean, Sum
from accel._run import Run
from accel._state.memory import device
from accel._step import Step

__all__ = [
    "Error",
    "Mean",
    "PeerFailed",
    "Run",
    "SettingsError",
    "Step",
    "Sum",
    "UsageError",
    "device",
    "launch",
    "load",
]
