"""Tells whether the tensors that the runtime reads in place are still those of a step's end."""

from collections.abc import Iterable

import torch

from accel._errors import UsageError
from accel._state.codec import bytes_of, version_of
from accel._state.memory import Saved


class Marks:
    def __init__(self, tensors: Iterable[Saved], samples: bool) -> None:
        """A write through `.data` leaves a tensor's version as it is. The runtime would see that
        on the host, but it does not look at a GPU. `samples` notes an element of each tensor."""
        in_place = [saved for saved in tensors if not saved.copied]
        self._versions = [
            (saved.name, saved.memory, version_of(saved.memory)) for saved in in_place
        ]
        self._elements: dict[object, list[torch.Tensor]] = {}
        for saved in in_place if samples else ():
            self._elements.setdefault((saved.middle.device, saved.middle.dtype), []).append(
                saved.middle
            )
        self._samples = [torch.cat(alike) for alike in self._elements.values()]

    def refuse_changes(self) -> None:
        for name, memory, version in self._versions:
            if version_of(memory) != version:
                raise UsageError(f'"{name}" has changed since the step\'s end')
        for sample, alike in zip(self._samples, self._elements.values(), strict=True):
            if bytes_of(sample) != bytes_of(torch.cat(alike)):
                raise UsageError("a hook has changed the model's or an optimizer's tensors")
