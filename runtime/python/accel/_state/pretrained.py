"""The config.json with which transformers loads a checkpoint's folder."""

import functools
import json
import warnings
from typing import Any

import torch
from torch import nn

from accel._state.names import COMPILED


def config_of(module: nn.Module) -> str:
    """Empty unless it is a model of transformers'. An adapter's names would not be understood."""
    model: Any = getattr(module, COMPILED, module)
    bases = {(each.__module__, each.__name__) for each in type(model).__mro__}
    if ("transformers.modeling_utils", "PreTrainedModel") not in bases or any(
        type(part).__module__.startswith("peft.") for part in model.modules()
    ):
        return ""
    try:
        config = json.loads(model.config.to_json_string())
    except (TypeError, ValueError) as error:
        warnings.warn(f"the checkpoints will have no config.json: {error}", stacklevel=2)
        return ""
    config["architectures"] = [type(model).__name__]
    # from_pretrained rounds the weights to this type, and the config's own may be out of date.
    if types := {each.dtype for each in model.parameters() if each.is_floating_point()}:
        widest = str(functools.reduce(torch.promote_types, types)).removeprefix("torch.")
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = widest
    return json.dumps(config, indent=2, sort_keys=True) + "\n"
