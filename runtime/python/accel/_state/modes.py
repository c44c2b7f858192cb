"""The modules that the program has switched with train() or eval() during the run."""

from torch import nn

from accel._state.names import plainly


class Modes:
    def __init__(self, module: nn.Module) -> None:
        self._parts = dict(plainly(module.named_modules()))
        self._given: dict[str, bool] = {}
        self._changed: dict[str, bool] = {}

    def state_dict(self) -> dict[str, bool]:
        return self._changed

    def load_state_dict(self, changed: dict[str, bool]) -> None:
        self._changed = dict(plainly(changed.items()))

    def begin_loop(self) -> None:
        """Not sooner, since a program may call train() between `with` and its loop."""
        if self._given:
            return
        self._given = {name: part.training for name, part in self._parts.items()}
        for name, training in self._changed.items():
            if name in self._parts:
                self._parts[name].training = training

    def note(self) -> None:
        self._changed = {
            name: part.training
            for name, part in self._parts.items()
            if part.training != self._given[name]
        }
