"""Which optimizers and models keep their bits when each worker steps only some parameters."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import torch
from torch.optim import optimizer as optimizers

from accel._errors import UsageError

# A subclass may look at all gradients together, so only these very classes count.
_TORCHS = (
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam",
    "RMSprop", "SGD",
)  # fmt: skip
_TESTED = {getattr(torch.optim, name) for name in _TORCHS if hasattr(torch.optim, name)}
_OF_TRANSFORMERS = "transformers.optimization", "Adafactor"
_DECLARATION = "treats_parameters_apart"


def _is_declared(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, _DECLARATION, False) is True


def _has_other_step(optimizer: torch.optim.Optimizer) -> bool:
    """Every scheduler of PyTorch's puts a wrapper of its own around the class's method."""
    step: object = optimizer.step
    inner = "__wrapped__" if hasattr(step, "_wrapped_by_lr_sched") else "__func__"
    return getattr(step, inner, None) is not type(optimizer).step


def _obstacle(optimizer: torch.optim.Optimizer) -> str:
    kind = type(optimizer)
    if kind not in _TESTED and (kind.__module__, kind.__name__) != _OF_TRANSFORMERS:
        return "accel has not tested that class"
    for hook in (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *optimizers._global_optimizer_pre_hooks.values(),
        *optimizers._global_optimizer_post_hooks.values(),
    ):
        if not str(getattr(hook, "__module__", "")).startswith(("accel.", "torch.profiler.")):
            name = getattr(hook, "__name__", type(hook).__name__)
            return f"its step hook {name} would see only a part of the gradient"
    return "its step method has been replaced" if _has_other_step(optimizer) else ""


def _refuse_shared_epsilon(optimizer: torch.optim.Optimizer) -> None:
    """PyTorch's Adafactor takes a whole group's default from the first parameter that it steps."""
    for group in optimizer.param_groups:
        types = {str(each.dtype) for each in group["params"] if each.requires_grad}
        if group["eps"][0] is None and len(types) > 1:
            raise UsageError(
                "training.shard = optimizer cannot shard this Adafactor: a group mixes "
                f"{' and '.join(sorted(types))}, and its default `eps` follows whichever of them a "
                "worker steps first; give `eps`, or a group for each type"
            )


def refuse_unshardable(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, getattr(torch.optim, "Adafactor", ())):
        _refuse_shared_epsilon(optimizer)
    if not _is_declared(optimizer) and (why := _obstacle(optimizer)):
        kind = type(optimizer)
        raise UsageError(
            f"training.shard = optimizer cannot shard {kind.__module__}.{kind.__name__}: {why}. "
            "If no parameter's update depends on another's gradient, state or value, set "
            f"`{_DECLARATION} = True` on the optimizer or its class; otherwise turn sharding off"
        )


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def refuse_shared_memory(trained: Mapping[str, torch.Tensor]) -> None:
    """The runtime cannot see that a transposed parameter overlaps, since it is given a copy."""
    extents = sorted((*_extent(tensor), name) for name, tensor in trained.items())
    for (_, end, first), (start, _, second) in itertools.pairwise(extents):
        if start < end:
            raise UsageError(
                f'training.shard = optimizer cannot shard "{first}" and "{second}", which overlap '
                "in memory; make them one parameter, or turn sharding off"
            )


def _generators(device: torch.device) -> torch.Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


@contextlib.contextmanager
def checking_step(optimizer: torch.optim.Optimizer, device: torch.device) -> Iterator[None]:
    """A hook may have been added since the start. And a program can easily overlook that stochastic
    rounding, or noise, ties each parameter's update to those before it."""
    refuse_unshardable(optimizer)
    before = _generators(device) if _is_declared(optimizer) else None
    yield
    if before is not None and not before.equal(_generators(device)):
        raise UsageError(
            f"training.shard = optimizer cannot shard {type(optimizer).__name__}: its step draws "
            "random numbers, so a parameter's update depends on which others the worker owns; "
            "turn sharding off"
        )
