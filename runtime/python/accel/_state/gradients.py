"""The gradients' way from `.grad` to the runtime, and the mean's way back."""

import array
import functools
import operator
from collections.abc import Callable, Sequence
from itertools import repeat

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from accel._errors import UsageError
from accel._native.session import Session
from accel._state.graph import Graph
from accel._state.mean import Mean
from accel._state.memory import TYPES

_CODES = {dtype: TYPES.index(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)}
_grad = operator.attrgetter("grad")
_RANGES = "set training.dealing = ranges"


def _readable(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """The runtime reads by the address alone, but PyTorch has tensors that are negated only by a
    flag, and zeros with no memory."""
    if gradient is None or (
        gradient.is_contiguous()
        and gradient.dtype in _CODES
        and not gradient.is_neg()
        and gradient.data_ptr()
    ):
        return gradient
    plain = torch.empty(gradient.shape, dtype=torch.float32, device=gradient.device)
    return plain.copy_(gradient.to_dense())


class Gradients:
    def __init__(self, session: Session, module: nn.Module) -> None:
        self._session, self._module = session, module
        self._names: list[str] = []
        self._trained: list[nn.Parameter] = []
        self._frozen: list[tuple[str, nn.Parameter, bool]] = []
        self._early: set[int] = set()  # the open micro-batch's that have been handed over
        self._lent: dict[int, torch.Tensor] = {}  # those of them that the runtime has yet to read
        self._was_cut_short = self._has_told_of_copy = False
        self._hooks_before_forward = self._elements = 0

    def add_trained(self, name: str, parameter: nn.Parameter) -> None:
        """In the order of their registration."""
        self._names.append(name)
        self._trained.append(parameter)
        self._elements += parameter.numel()

    def add_frozen(self, name: str, parameter: nn.Parameter, optimized: bool) -> None:
        self._frozen.append((name, parameter, optimized and parameter.numel() > 0))

    def start(self) -> None:
        """Starts the run, which takes the memory for the gradients. Collective."""
        on_gpu = bool(self._trained) and self._trained[0].is_cuda
        if on_gpu:
            torch.cuda.empty_cache()  # to the runtime, PyTorch's cached blocks are not free memory
        self._stream = torch.cuda.current_stream(self._trained[0].device) if on_gpu else None
        self._session.start()
        self.mean = Mean(self._session, self._trained)
        if self._session.group().number == 0:  # a replacement has no gradients yet
            self.mean.lay_out()

    def prepare(self) -> None:
        """Before each try at a step. After a loss the runtime takes its memory anew."""
        session = self._session
        if self._stream and session.group().number != self.mean.group:
            torch.cuda.empty_cache()
        session.call("prepare_step")
        self._lent.clear()  # a loss may have left some unread
        if session.group().number != self.mean.group:
            self.mean.lay_out()

    def exist(self) -> bool:
        return any(map(operator.is_not, map(_grad, self._trained), repeat(None)))

    def drop(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def _give(self, first: int, gradients: Sequence[torch.Tensor | None], factor: float) -> None:
        """They are copied on the program's stream, so they may be freed once that is queued."""
        session = self._session
        addresses = array.array("Q", [0 if each is None else each.data_ptr() for each in gradients])
        types = bytes([0 if each is None else _CODES[each.dtype] for each in gradients])
        first_read = session.lib.accel_hand_over(
            session.handle, first, len(gradients), addresses.buffer_info()[0], types, factor
        )
        session.check(first_read)
        for index in [index for index in self._lent if index >= first_read]:
            del self._lent[index]

    def _give_one(self, index: int, factor: float) -> None:
        parameter = self._trained[index]
        if (gradient := _readable(parameter.grad)) is not None:
            self._lent[index], parameter.grad = gradient, None
        self._early.add(index)
        self._give(index, [self._lent.get(index)], factor)

    def _on_arrival(self, index: int, factor: float, unreachable: list[int]) -> None:
        # One that was made on another stream is safe to read only once the backward pass has ended.
        on_own_stream = (
            self._stream is None or torch.cuda.current_stream(self._stream.device) == self._stream
        )
        if on_own_stream and index not in self._early:
            while unreachable:  # or all that lie before them would wait for them
                self._give_one(unreachable.pop(), factor)
            self._give_one(index, factor)
            self._tell_if_many_wait()

    def _forward_has_added_hooks(self) -> bool:
        """The graph does not show its hooks, but PyTorch numbers all that are ever added. Those
        for a module's forward pass are harmless, and transformers adds some as it goes."""
        added = set(range(self._hooks_before_forward, RemovableHandle.next_id))
        for part in self._module.modules() if added else ():
            added.difference_update(part._forward_hooks, part._forward_pre_hooks)
        return bool(added)

    def _why_late(self, graph: Graph) -> str:
        leaves = [*self._trained, *(each.variable for each in graph.accumulators.values())]
        if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in leaves):
            return "a hook on a parameter may read them"
        if self._forward_has_added_hooks():
            return "the forward pass has added a hook, which may read them"
        return "an earlier backward pass has left some" if self.exist() else ""

    def _tell_of_copy(self, text: str) -> None:
        if not self._has_told_of_copy and self._session.rank == 0:
            self._session.lib.accel_say(self._session.handle, text.encode())
        self._has_told_of_copy = True

    def _tell_if_many_wait(self) -> None:
        """Two neighbours often arrive in the wrong order, which costs next to nothing."""
        if self._has_told_of_copy or len(self._lent) <= 2:
            return
        if sum(map(torch.numel, self._lent.values())) > self._elements / 4:
            awaited = self._names[max(set(range(len(self._trained))) - self._early)]
            self._tell_of_copy(
                f'other gradients wait for that of "{awaited}", so a worker holds up to one more '
                "copy of them; define the model's layers in the order in which they are used"
            )

    def begin_forward(self) -> None:
        self._hooks_before_forward = RemovableHandle.next_id

    def backward(self, loss: torch.Tensor, factor: float) -> None:
        """Runs the micro-batch's last backward pass. Where it can, it hands each gradient over,
        times `factor`, as soon as that has arrived. `hand_over` must follow in any case."""
        self.refuse_unfinished_pass()
        graph = Graph(loss) if self.mean.is_summed_in_rounds and loss.grad_fn else None
        reason = self._why_late(graph) if graph else ""
        if not graph or reason:
            loss.backward()
        else:
            self._backward_handing_over(loss, factor, graph)
            if graph.obstacle == "CheckpointFunction":
                reason = "its checkpointing is reentrant (use_reentrant=False is not)"
            elif graph.obstacle:
                reason = f"{graph.obstacle} might run a backward pass of its own"
        if reason:
            self._tell_of_copy(
                "the gradients leave only after the backward pass, so a worker holds one more "
                f"copy of them, because {reason}"
            )

    def _backward_handing_over(self, loss: torch.Tensor, factor: float, graph: Graph) -> None:
        indices = {id(parameter): index for index, parameter in enumerate(self._trained)}
        unreachable = [index for leaf, index in indices.items() if leaf not in graph.accumulators]
        on_final: dict[int, Callable[[], None]] = {
            leaf: functools.partial(self._on_arrival, index, factor, unreachable)
            for leaf, index in indices.items()
        }
        try:
            with graph.watching(on_final):
                loss.backward()
        except BaseException:
            self._was_cut_short = bool(self._early)
            self.begin_forward()  # of another try, for which our own hooks do not count
            raise

    def refuse_unfinished_pass(self) -> None:
        if self._was_cut_short:
            raise UsageError(
                "a backward pass has failed after some of its gradients had left, so its "
                "micro-batch can be neither repeated nor skipped; to go on after such a failure, "
                + _RANGES
            )

    def _hand_over_rest(self, factor: float) -> None:
        for index in reversed(range(len(self._trained))):
            if index not in self._early:
                self._give_one(index, factor)
            elif self._trained[index].grad is not None:
                raise UsageError(
                    f'"{self._names[index]}" got another gradient after its first had left, from a '
                    f"backward pass that the loss's graph did not show; {_RANGES}"
                )
        self._early.clear()

    def hand_over(self, factor: float) -> None:
        """Gives the runtime what `.grad` holds, times `factor`, and clears that."""
        if self.mean.is_summed_in_rounds:
            self._hand_over_rest(factor)
        else:
            self._give(0, list(map(_readable, map(_grad, self._trained))), factor)
            self.drop()
        for name, parameter, optimized in self._frozen:
            if parameter.grad is not None and optimized:
                raise UsageError(
                    f'"{name}" was frozen when the run began; unfreeze it before that, or resume'
                )
            parameter.grad = None
