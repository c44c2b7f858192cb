"""What a loss's graph shows about the gradients that its backward pass will make."""

from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

# torch.compile's, which runs only the kernels that it has traced.
_TRANSPARENT = "CompiledFunctionBackward"


class Graph:
    """Each leaf's gradient arrives once, at its accumulator, unless one of the graph's functions
    runs another backward pass. Reentrant checkpointing does, for leaves that are not shown.

    Attributes:
        accumulators: By the id of the leaf.
        opaque: The name of a function that might do so, or empty.
    """

    def __init__(self, loss: torch.Tensor) -> None:
        self.accumulators: dict[int, Any] = {}
        self.opaque = ""
        waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        seen = {None, *waiting}
        while waiting:
            node = waiting.pop()
            if isinstance(node, BackwardCFunction):
                if type(node).__name__ != _TRANSPARENT:
                    self.opaque = type(node).__name__.removesuffix("Backward")
                    return
            elif hasattr(node, "variable"):
                self.accumulators[id(node.variable)] = node
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)
