"""Warns of habits that do no harm in one process, but give a wrong result in a run.

Most concern the micro-batches, of which each worker sees only some.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.nn.utils import clip_grad

from accel._collectives import collectives_so_far
from accel._state.codec import Snapshot
from accel._state.marks import Versions
from accel._state.names import plainly


class Watch:
    def __init__(self, module: nn.Module, objects: Mapping[str, Callable[[], object]]) -> None:
        parameters = dict(plainly(module.named_parameters()))
        self._names, self._versions = list(parameters), Versions(list(parameters.values()))
        self._objects = dict(objects)
        self._has_begun = False
        self._prints: dict[str, object] = {}
        self._collectives: int | None = 0  # None once it has warned
        # clip_grad_norm_ looks this up at each call, however the program has imported it.
        self._total_norm = vars(clip_grad).get("_get_total_norm")
        if self._total_norm:
            vars(clip_grad)["_get_total_norm"] = self._watched_total_norm

    def close(self) -> None:
        if self._total_norm:
            vars(clip_grad)["_get_total_norm"] = self._total_norm
        self._total_norm = None

    def _watched_total_norm(self, gradients: Any, *arguments: Any, **keywords: Any) -> Any:
        assert self._total_norm
        if isinstance(gradients, list) and not gradients:
            warnings.warn(
                "clip_grad_norm_ found no gradient, and so clips nothing: give the run "
                "`clip_norm`, or call it between step.sync() and step.update()",
                stacklevel=4,
            )
        return self._total_norm(gradients, *arguments, **keywords)

    def _prints_now(self) -> dict[str, object]:
        return {name: Snapshot(get(), name).fingerprint() for name, get in self._objects.items()}

    def begin(self) -> None:
        if self._collectives is not None:
            self._collectives = collectives_so_far()
        self._versions.note()
        self._has_begun = True
        self._prints = self._prints_now()
        for name, again in self._prints_now().items():
            if again != self._prints[name]:  # a clock, which changes by itself
                del self._objects[name]

    def check_collectives(self) -> None:
        """After each micro-batch, since the next may wait for ever for a worker that has fewer."""
        if self._collectives is not None and self._collectives != collectives_so_far():
            self._collectives = None
            warnings.warn(
                "a torch.distributed collective (such as all_reduce, or SyncBatchNorm's) was "
                "called among the micro-batches. The result will depend on the workers, and the "
                "run will hang if they have unequal numbers of micro-batches. Call it outside "
                "`for batch in step`, or from a Trainer's callback; step.log_mean() averages a "
                "metric without one",
                stacklevel=4,
            )

    def end(self) -> None:
        index = self._versions.first_changed() if self._has_begun else None
        changed = [] if index is None else [f'"{self._names[index]}"']
        changed += [name for name, now in self._prints_now().items() if now != self._prints[name]]
        self._has_begun, self._objects = False, {}  # objects cost more to look at, so only once
        if changed:
            self._versions = Versions([])
            warnings.warn(
                f"{changed[0]} changes in the micro-batches, and each worker sees only its own; "
                "unless it is put back, the result will depend on the workers and on resumes",
                stacklevel=4,
            )
