"""Managed scripts: ones that were written for Trainer, Accelerate or plain PyTorch, not for accel.

Nothing here imports those libraries. Each gets its hooks when the script imports it.
"""

import functools
import importlib
import os
import sys

from accel._errors import UsageError
from accel._managed.imports import after_import

# A library's module, and the function that hooks it.
_HOOKS = {
    "torch": ("watched", "hook_torch"),
    "accelerate": ("loops.hooks", "hook_accelerate"),
    "transformers.training_args": ("trainer.hooks", "hook_arguments"),
    "transformers.trainer": ("trainer.hooks", "hook_trainer"),
}


def _hook(module: str, function: str, library: object) -> None:
    getattr(importlib.import_module(f"accel._managed.{module}"), function)(library)


@functools.cache
def _install() -> None:
    state = sys.modules.get("accelerate.state")
    if state and state.PartialState._shared_state:
        raise UsageError("call accel.manage() before making TrainingArguments or an Accelerator")
    for library, hook in _HOOKS.items():
        after_import(library, functools.partial(_hook, *hook))
    if os.environ.get("ACCEL_LINK"):
        importlib.import_module("accel._native.frames").offer_frames()


def manage() -> None:
    """Runs this script on accel's runtime, as `accel-launch --managed` does.

    A script with transformers' Trainer gets the same weights on any number of workers and after any
    crash. An Accelerate loop gets right accumulation, exact sums and exact `save_state`. Any other
    PyTorch script is watched. accel-managed(7) says what each is promised.

    Call it before making TrainingArguments or an Accelerator. A second call does nothing.

    Raises:
        UsageError: If it comes too late.
    """
    _install()
