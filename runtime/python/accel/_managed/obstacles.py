"""What keeps a script from being more than watched, whichever library it trains with.

Each function gives the reason, in words that follow "because", or None.
"""

import importlib
import os
import re
from collections.abc import Iterable

import torch
from torch import nn

from accel._errors import UsageError
from accel._managed.job import is_launched
from accel._state.names import as_one

# The oldest and newest release lines. tests/torch/managed runs on both ends.
TESTED = {
    "accelerate": ((1, 12), (1, 16)),
    "transformers": ((5, 3), (5, 27)),
    "trl": ((1, 0), (1, 20)),
}

_SHARDING_VARIABLES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism_config",
}


def untested(*libraries: str) -> str | None:
    for library in libraries:
        version = importlib.import_module(library).__version__
        oldest, newest = TESTED[library]
        if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
            tested = "{}.{} to {}.{}".format(*oldest, *newest)
            return f"{library} {version} is untested (accel knows {tested})"
    return None


def missing(owner: object, label: str, names: Iterable[str]) -> str | None:
    """Of the private names that a hook relies on."""
    name = next((name for name in names if not hasattr(owner, name)), None)
    return name and f"this {label} has no {name}, which accel relies on"


def in_environment() -> str | None:
    if not is_launched() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return "its workers were not started by accel-launch"
    for variable, what in _SHARDING_VARIABLES.items():
        if os.environ.get(variable, "").lower() == "true":
            return f"it uses {what}"
    return None


def in_model(model: nn.Module) -> str | None:
    try:
        as_one(model)
    except UsageError:
        return "its model is already wrapped or sharded, as by DDP, FSDP or tensor parallelism"
    if any(isinstance(part, nn.SyncBatchNorm) for part in model.modules()):
        return "its model's SyncBatchNorm needs the other workers' batches"
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or any(each.type not in ("cpu", "cuda") for each in devices):
        return f"its model lies on {' and '.join(sorted(map(str, devices)))}"
    for name, parameter in model.named_parameters():
        if parameter.is_complex() or (parameter.dtype == torch.float64 and parameter.requires_grad):
            return f'its parameter "{name}" is {parameter.dtype}, and accel sums in float32'
    return None
