"""Accelerate's gathers, without fillers. The ranks' parts may differ in their first dimension."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import operations

from accel._managed.loops.training import Training


def _from_all(training: Training, own: Any) -> list[Any]:
    holds_filler = training.in_hand is not None and training.in_hand.samples == 0
    parts = training.session.gather_objects([] if holds_filler else [own])
    training.note_gather(left_any_out=not all(parts))
    return [each for part in parts for each in part]


def install(training: Training) -> None:
    def gather_tensor(tensor: torch.Tensor) -> torch.Tensor:
        own = torch.atleast_1d(tensor.detach().to("cpu", copy=True))
        return torch.cat(_from_all(training, own)).to(tensor.device)

    def gather_objects(objects: Any) -> list[Any]:
        return [each for part in _from_all(training, objects) for each in part]

    # These two are behind both the Accelerator's methods and the functions of accelerate.utils.
    operations._gpu_gather = lambda tensors: operations.recursively_apply(
        gather_tensor, tensors, error_on_other_type=True
    )
    operations._gpu_gather_object = gather_objects


def for_metrics(
    training: Training, stock: Callable[..., Any], input_data: Any, *rest: Any, **more: Any
) -> Any:
    """Scripts repeat a loss by the batch size, and expect that cut to a short last batch."""
    turn = training.in_hand
    if turn and turn.of and 0 < turn.samples < (size := turn.of.deck.parts.size):
        input_data = operations.recursively_apply(
            lambda each: each[: turn.samples] if each.shape[:1] == (size,) else each, input_data
        )
    return stock(input_data, *rest, **more)
