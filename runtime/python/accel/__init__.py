"""PyTorch on accel's runtime. accel-python(3) is the manual."""

import importlib
from typing import TYPE_CHECKING

from accel._errors import Error, PeerFailed, SettingsError, UsageError
from accel._managed import manage

if TYPE_CHECKING:
    from accel._checkpoint import load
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
    "manage",
]

# These load on first use. Under --managed this package is imported before the script, which may
# set variables that PyTorch reads as it is imported.
_HOMES = {
    "Mean": "_results",
    "Run": "_run",
    "Step": "_step",
    "Sum": "_results",
    "device": "_state.memory",
    "launch": "_launch",
    "load": "_checkpoint",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'accel' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"accel.{_HOMES[name]}"), name)
        return globals()[name]
