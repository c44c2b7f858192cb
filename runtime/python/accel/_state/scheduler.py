"""A learning-rate scheduler of the program's own."""

import inspect
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from accel._errors import SettingsError, UsageError
from accel._state.codec import decode, encode

_METHODS = "step", "state_dict", "load_state_dict"


def _without_functions(value: Any) -> Any:
    """Functions come from the program again, as LambdaLR's own do."""
    if isinstance(value, Mapping):
        return {key: _without_functions(item) for key, item in value.items() if not callable(item)}
    return [_without_functions(item) for item in value] if isinstance(value, list) else value


def _with_counters(saved: Any, live: Any) -> Any:
    """MultiStepLR's milestones are a Counter, which is saved as a plain dict."""
    if isinstance(live, Counter):
        return Counter(saved)
    if isinstance(live, Mapping) and isinstance(saved, Mapping):
        return {key: _with_counters(item, live.get(key)) for key, item in saved.items()}
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        return list(map(_with_counters, saved, live))
    return saved


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Of a state and of the schedulers nested in it. The keys of MultiStepLR's table are data."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        for number, item in enumerate(value):
            yield from _leaves(item, f"{path}[{number}]")
    else:
        yield path, value


def _counts_in(state: Any) -> list[object]:
    return [value for path, value in _leaves(state) if path.endswith("last_epoch")]


class Scheduler:
    def __init__(
        self, scheduler: Any, optimizers: list[torch.optim.Optimizer], stepped: bool
    ) -> None:
        """`stepped`: by the run, rather than by the program."""
        self._scheduler, self._stepped, self._kind = scheduler, stepped, type(scheduler).__name__
        if not all(callable(getattr(scheduler, method, None)) for method in _METHODS):
            raise UsageError(
                f"a {self._kind} is no scheduler, which has step, state_dict and load_state_dict; "
                "a name or a function goes to `schedule`"
            )
        owner = getattr(scheduler, "optimizer", optimizers[0])
        if owner not in optimizers and getattr(owner, "optimizer", None) not in optimizers:
            raise UsageError(f"the {self._kind} belongs to an optimizer that the run does not have")
        needed = [
            name
            for name, parameter in inspect.signature(scheduler.step).parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        ]
        self._takes_loss = needed in (["metrics"], ["metric"])
        if stepped and needed and not self._takes_loss:
            raise UsageError(
                f"{self._kind}.step needs `{needed[0]}`; pass step_scheduler=False, and step it "
                "yourself"
            )

    def refuse_sharding(self) -> None:
        if any(each.__name__ == "AdafactorSchedule" for each in type(self._scheduler).__mro__):
            raise UsageError(
                f"{self._kind} reads the optimizer's state, of which training.shard = optimizer "
                "leaves a worker only a part; use another scheduler, or turn sharding off"
            )

    def begin(self) -> None:
        self._initial = decode(encode(self._state(), f"the {self._kind}"))
        self._counts = self._counts_now()

    def _state(self) -> Any:
        return _without_functions(self._scheduler.state_dict())

    def _counts_now(self) -> list[object]:
        return _counts_in(self._state())

    def warn_if_never_stepped(self) -> None:
        if not self._stepped and self._counts and self._counts_now() == _counts_in(self._initial):
            warnings.warn(
                f"the {self._kind} was never stepped; with step_scheduler=False that is up to the "
                "program",
                stacklevel=4,
            )

    def refuse_other_steps(self) -> None:
        if self._stepped and self._counts != self._counts_now():
            raise UsageError(
                f"the program has stepped its {self._kind}, which step.update() does too; remove "
                "that call, or pass step_scheduler=False"
            )

    def step(self, loss: float) -> None:
        if self._stepped:
            self.refuse_other_steps()
            self._scheduler.step(*[loss] * self._takes_loss)
            self._counts = self._counts_now()

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self._kind, "initial": self._initial, "state": self._state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A scheduler's state holds its arguments, so loading would undo a change in silence."""
        then = {"class": saved["kind"], **dict(_leaves(saved["initial"]))}
        for path, now in [("class", self._kind), *_leaves(self._initial)]:
            if path in then and repr(then[path]) != repr(now):
                raise SettingsError(
                    f"the scheduler's {path} was {then[path]} and is now {now}, but it cannot "
                    "change on resume or differ between ranks; restore it, or choose another "
                    "run folder"
                )
        self._scheduler.load_state_dict(
            _with_counters(saved["state"], self._scheduler.state_dict())
        )
        self._counts = self._counts_now()
