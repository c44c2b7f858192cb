"""The model as one module, and the names under which its parts are saved."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from accel._errors import UsageError

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
Part = TypeVar("Part")

# The attributes under which torch.compile and checkpoint_wrapper keep the module that they wrap.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
WRAPPERS = COMPILED, CHECKPOINTED

_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel
# These are known by name, since importing them takes a second.
_SHARDED = {"FullyShardedDataParallel", "FSDPModule", "FlatParameter", "DTensor", "ShardedTensor"}


@functools.cache
def plain_name(name: str) -> str:
    """The name that a part would have without the wrappers around it."""
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def plainly(named: Iterable[tuple[str, Part]]) -> Iterator[tuple[str, Part]]:
    return ((plain_name(name), part) for name, part in named)


class PlainlyNamed:
    """A module whose state has the names that it would have without wrappers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        return dict(plainly(self._module.state_dict().items()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = {plain_name(name): name for name in self._module.state_dict()}
        self._module.load_state_dict(
            {own.get(name, name): each for name, each in plainly(state.items())}
        )


def _refuse_parallel(model: nn.Module) -> None:
    for name, part in plainly((*model.named_modules(), *model.named_parameters())):
        if isinstance(part, _PARALLEL):
            raise UsageError(
                "give accel the plain model: it does what DistributedDataParallel would"
            )
        if sharded := _SHARDED.intersection(kind.__name__ for kind in type(part).__mro__):
            raise UsageError(
                f"{name or 'the model'} is sharded ({min(sharded)}), as by FSDP or tensor "
                "parallelism; accel needs whole parameters on every worker, so give it the "
                "plain model"
            )


def as_one(models: Models) -> nn.Module:
    if isinstance(models, nn.Module):
        _refuse_parallel(models)
        return models
    if isinstance(models, Mapping):
        return nn.ModuleDict({name: as_one(model) for name, model in models.items()})
    return nn.ModuleList([as_one(model) for model in models])
