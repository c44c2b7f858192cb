"""The world of one, in which Trainer does its arithmetic.

While the world is hidden, Trainer and Accelerate believe that one process accumulates all of a
step's micro-batches. They wrap nothing in DDP, split no loader, multiply no loss by the number of
processes, and gather locally. A process keeps its index, so the same one saves and prints.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

_Facts = tuple[int, Any, int]


class World:
    def __init__(self, args: Any) -> None:
        self._args = args
        self.micro_batches: int = args.gradient_accumulation_steps
        self._truth: _Facts | None = None  # while it is hidden

    @property
    def is_hidden(self) -> bool:
        return self._truth is not None

    def _swap(self, facts: _Facts) -> _Facts:
        shared = PartialState._shared_state
        args = self._args
        before = (
            shared["num_processes"],
            shared["distributed_type"],
            args.gradient_accumulation_steps,
        )
        for state in (shared, AcceleratorState._shared_state):
            state.update(num_processes=facts[0], distributed_type=facts[1])
        args.gradient_accumulation_steps = facts[2]
        return before

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        outer = self._truth
        before = self._swap((1, DistributedType.NO, self.micro_batches))
        self._truth = outer or before
        try:
            yield
        finally:
            self._swap(before)
            self._truth = outer

    def shown(self, work: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls what may be the script's own code, which all ranks run alike."""
        if not (truth := self._truth):
            return work(*arguments, **keywords)
        hidden, self._truth = self._swap(truth), None
        try:
            return work(*arguments, **keywords)
        finally:
            self._swap(hidden)
            self._truth = truth
