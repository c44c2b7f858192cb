"""A prepared model. Scripts expect DDP's shape of it, but the runtime does DDP's work."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel._errors import UsageError
from accel._managed import obstacles
from accel._managed.loops.training import Training


class Replica(nn.parallel.DistributedDataParallel):
    """It has `.module`, and `unwrap_model` knows it. Unlike DDP it also passes attributes on."""

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            return getattr(nn.Module.__getattr__(self, "module"), name)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)

    def no_sync(self) -> Any:
        return contextlib.nullcontext()

    __getstate__, __setstate__, train = (
        nn.Module.__getstate__,
        nn.Module.__setstate__,
        nn.Module.train,
    )


def prepare_model(
    training: Training,
    stock: Callable[..., Any],
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    if isinstance(model, Replica) or model in training.sums.modules:
        return model
    prepared = stock(model, device_placement, evaluation_mode=True)
    if evaluation_mode or not any(each.requires_grad for each in model.parameters()):
        return prepared
    if why := obstacles.in_model(model):
        raise UsageError(f"the script cannot be managed, because {why}; run it without --managed")
    training.add_model(model)
    is_distributed = dist.is_available() and dist.is_initialized()
    for tensor in (*model.parameters(), *model.buffers()) if is_distributed else ():  # as DDP does
        whole = tensor.data.contiguous()
        dist.broadcast(whole.view(-1).view(dtype=torch.uint8), 0)
        tensor.data.copy_(whole)
    training.sums.note_buffers()
    return Replica(prepared) if is_distributed else prepared
