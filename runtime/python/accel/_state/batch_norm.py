"""BatchNorm's running statistics, as if one process had run a step's micro-batches in turn.

Every micro-batch starts from the step's statistics, so that it can run anywhere. A layer's update
is linear, so the shifts that the micro-batches made can be chained afterwards, in their order.
"""

from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from accel._native.session import Session
from accel._state.names import plainly

# All layers' means and variances end to end, and each layer's count of batches.
Reading = tuple[torch.Tensor, torch.Tensor]
Sent = tuple[NDArray[Any], list[int]]


def batch_norms(module: nn.Module) -> dict[str, Any]:
    """The layers that keep running statistics."""
    return {
        name: part
        for name, part in plainly(module.named_modules())
        if isinstance(part, _BatchNorm) and part.running_mean is not None
    }


def _factors(momentum: float | None, start: int, so_far: int, calls: int) -> tuple[float, float]:
    """On the shift so far, and on that of a micro-batch which called the layer `calls` times."""
    if momentum is not None:
        return (1 - momentum) ** calls, 1
    # Without a momentum the layer keeps a plain average, of `start` batches as the step began.
    return (so_far / (so_far + calls), (start + calls) / (so_far + calls)) if calls else (1, 1)


class RunningStatistics:
    def __init__(self, session: Session, layers: list[Any]) -> None:
        self._session, self._layers = session, layers
        self._sizes = [2 * layer.running_mean.numel() for layer in layers]
        self._own: dict[int, Reading] = {}
        self._moves: list[tuple[Sent, Sent]] = []  # from a start to a micro-batch's end

    def _read(self) -> Reading:
        device = self._layers[0].running_mean.device
        values = [
            each for layer in self._layers for each in (layer.running_mean, layer.running_var)
        ]
        flat = torch.cat([each.to(device) for each in values])
        counts = torch.stack([layer.num_batches_tracked.to(device) for layer in self._layers])
        return flat.to(torch.promote_types(flat.dtype, torch.float32)), counts

    def begin_step(self) -> None:
        self._start, self._own = self._read(), {}

    def forget(self) -> None:
        self._own = {}

    def note(self, micro_batch: int) -> None:
        self._own[micro_batch] = self._read()

    def share(self) -> None:
        """Collective. A rank's start may be its own, if the program has called the model there."""
        start, *own = (
            (values.cpu().numpy(), counts.tolist())
            for values, counts in (self._start, *self._own.values())
        )
        parts = self._session.gather_objects((start, dict(zip(self._own, own, strict=True))))
        self._first_start = parts[0][0]
        moves = {number: (began, end) for began, ends in parts for number, end in ends.items()}
        self._moves = [moves[number] for number in sorted(moves)]

    def apply(self) -> None:
        """From rank 0's start, whose buffers DDP would give to all too."""
        start, start_counts = self._first_start[0].astype(numpy.float64), self._first_start[1]
        shift, counts = numpy.zeros_like(start), list(start_counts)
        for (began, before), (values, after) in self._moves:
            factors = []
            for i, layer in enumerate(self._layers):
                calls = after[i] - before[i]
                factors.append(_factors(layer.momentum, before[i], counts[i], calls))
                counts[i] += calls
            on_earlier, on_this = numpy.repeat(factors, self._sizes, axis=0).T
            shift = on_earlier * shift + on_this * (values - began.astype(numpy.float64))
        results = torch.from_numpy(start + shift).to(self._start[0].device).split(self._sizes)
        for layer, result, count in zip(self._layers, results, counts, strict=True):
            mean, variance = result.chunk(2)
            layer.running_mean.data.copy_(mean)
            layer.running_var.data.copy_(variance.clamp(min=0))  # rounding can take a 0 below it
            layer.num_batches_tracked.fill_(count)
