"""What a loss's graph shows about the gradients that its backward pass will make."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

# torch.compile's, which runs only the kernels that it has traced.
_TRANSPARENT = "CompiledFunctionBackward"


class Graph:
    """Each leaf's gradient arrives once, at its accumulator, unless a function written in Python
    runs another backward pass. Reentrant checkpointing does, for leaves that are not shown. So an
    arrival is final only once all such functions have run, as a fused loss has at the very start.

    Attributes:
        accumulators: By the id of the leaf.
        obstacle: The name of a function that had yet to run when a gradient arrived, or empty.
    """

    def __init__(self, loss: torch.Tensor) -> None:
        self.accumulators: dict[int, Any] = {}
        self.obstacle = ""
        self._opaque: dict[Any, str] = {}  # those that have yet to run
        waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        seen = {None, *waiting}
        while waiting:
            node = waiting.pop()
            if isinstance(node, BackwardCFunction):
                if type(node).__name__ != _TRANSPARENT:
                    self._opaque[node] = type(node).__name__.removesuffix("Backward")
            elif hasattr(node, "variable"):
                self.accumulators[id(node.variable)] = node
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)

    def _has_run(self, node: Any, *_: object) -> None:
        self._opaque.pop(node, None)

    def _has_arrived(self, on_final: Callable[[], None], *_: object) -> None:
        self.obstacle = self.obstacle or next(iter(self._opaque.values()), "")
        if not self.obstacle:
            on_final()

    @contextlib.contextmanager
    def watching(self, on_final: dict[int, Callable[[], None]]) -> Iterator[None]:
        """For the backward pass. `on_final` is by the id of the leaf."""
        hooks = [
            each.register_hook(functools.partial(self._has_run, each)) for each in self._opaque
        ]
        hooks += [
            accumulator.register_hook(functools.partial(self._has_arrived, on_final[leaf]))
            for leaf, accumulator in self.accumulators.items()
            if leaf in on_final
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
