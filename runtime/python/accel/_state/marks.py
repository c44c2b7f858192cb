"""Tells whether the tensors that the runtime reads in place are still those of a step's end."""

import operator
from collections.abc import Iterable, Sequence

import torch

from accel._errors import UsageError
from accel._state.codec import bytes_of
from accel._state.memory import Saved

_version = operator.attrgetter("_version")


class Versions:
    """PyTorch's counts of the changes in place, for many tensors at once."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._indices = [index for index, each in enumerate(tensors) if not each.is_inference()]
        self._tensors = [tensors[index] for index in self._indices]
        self.note()

    def note(self) -> None:
        self._noted = list(map(_version, self._tensors))

    def first_changed(self) -> int | None:
        now = list(map(_version, self._tensors))
        if now == self._noted:
            return None
        return self._indices[list(map(operator.eq, now, self._noted)).index(False)]


class Marks:
    def __init__(self, tensors: Iterable[Saved]) -> None:
        """It serves until one of them is moved, or another is registered."""
        self._in_place = [saved for saved in tensors if not saved.copied]
        self._names = [saved.name for saved in self._in_place]
        self._versions = Versions([saved.memory for saved in self._in_place])
        self._samples: list[tuple[torch.Tensor, list[torch.Tensor]]] = []

    def renew(self, samples: bool) -> None:
        """A write through `.data` leaves a tensor's version as it is. The runtime would see that
        on the host, but it does not look at a GPU. `samples` notes an element of each tensor."""
        self._versions.note()
        elements: dict[object, list[torch.Tensor]] = {}
        for saved in self._in_place if samples else ():
            elements.setdefault((saved.middle.device, saved.middle.dtype), []).append(saved.middle)
        self._samples = [(torch.cat(alike), alike) for alike in elements.values()]

    def refuse_changes(self) -> None:
        if (changed := self._versions.first_changed()) is not None:
            raise UsageError(f'"{self._names[changed]}" has changed since the step\'s end')
        for sample, alike in self._samples:
            if bytes_of(sample) != bytes_of(torch.cat(alike)):
                raise UsageError("a hook has changed the model's or an optimizer's tensors")
