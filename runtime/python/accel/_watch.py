"""Warns of what changes in the micro-batches, of which each worker sees only some."""

import warnings

from torch import nn

from accel._codec import Snapshot, version_of
from accel._session import Session


class Watch:
    def __init__(self, session: Session, module: nn.Module) -> None:
        self._parameters = dict(module.named_parameters())
        self._objects = dict(session.objects)
        self._versions: dict[str, int] = {}
        self._prints: dict[str, object] = {}

    def _prints_now(self) -> dict[str, object]:
        return {name: Snapshot(get(), name).fingerprint() for name, get in self._objects.items()}

    def begin(self) -> None:
        self._versions = {name: version_of(each) for name, each in self._parameters.items()}
        self._prints = self._prints_now()
        for name, again in self._prints_now().items():
            if again != self._prints[name]:  # a clock, which changes by itself
                del self._objects[name]

    def end(self) -> None:
        changed = [
            f'"{name}"'
            for name, version in self._versions.items()
            if version_of(self._parameters[name]) != version
        ]
        changed += [name for name, now in self._prints_now().items() if now != self._prints[name]]
        self._versions, self._objects = {}, {}  # objects cost more to look at, so only once
        if changed:
            self._parameters = {}
            warnings.warn(
                f"{changed[0]} changes in the micro-batches, and each worker sees only its own; "
                "unless it is put back, the result will depend on the workers and on resumes",
                stacklevel=3,
            )
