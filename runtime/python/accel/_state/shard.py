"""This worker's part of a sharded optimizer's state.

The optimizer holds state only for the parameters that this worker owns. Its tensors are saved by
their owners. Plain values, such as a count of steps, are saved in one object that any survivor must
be able to write, so every worker keeps the other parameters' too, outside the optimizer.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from accel._errors import UsageError
from accel._native.session import Session
from accel._state.codec import Snapshot, decode, encode
from accel._state.owners import Owners

State = dict[Any, Any]  # of one parameter
# For each parameter and key, the tensor's shape and type, or None for a plain value.
_Layout = dict[str, dict[Any, tuple[torch.Size, torch.dtype] | None]]


def has_own_name(key: object, value: object) -> bool:
    """Whether it is saved as a tensor of the checkpoint's, rather than among the plain values."""
    return isinstance(value, torch.Tensor) and isinstance(key, str) and "." not in key


def all_have_own_names(states: list[Any]) -> bool:
    """A quick look, which may say no in error."""
    if set(map(type, states)) - {dict}:
        return False
    kinds = set(map(type, chain.from_iterable(map(dict.values, states))))
    keys = set(chain.from_iterable(states))
    return kinds <= {torch.Tensor} and all(isinstance(key, str) and "." not in key for key in keys)


def plain_part(state: State) -> State:
    return {key: value for key, value in state.items() if not has_own_name(key, value)}


class Shard:
    def __init__(
        self,
        session: Session,
        optimizer: torch.optim.Optimizer,
        parameters: Mapping[str, nn.Parameter],
        owners: Owners,
    ) -> None:
        """Collective, and before the run's start. The optimizer is never whole again."""
        self._session, self._optimizer = session, optimizer
        self._parameters = {
            name: each for name, each in parameters.items() if name in owners.divided
        }
        self._foreign = {name: each for name, each in parameters.items() if name in owners.foreign}
        self._owned = [name for name in self._parameters if name not in self._foreign]
        self.foreign_plain: dict[str, State] = {}
        self._shared: object = None  # a fingerprint of the plain values that were last sent
        self._is_whole = False
        self._take_rank_zeros()
        self.drop_foreign()
        self._load_hook = optimizer.register_load_state_dict_pre_hook(self._load_only_owned)
        optimizer.register_state_dict_pre_hook(lambda _: self._refuse_part("state_dict()"))
        vars(optimizer)["__getstate__"] = self._to_pickle

    def detach(self) -> None:
        self._load_hook.remove()
        self._optimizer.register_step_pre_hook(lambda *_: self._refuse_part("step() after the run"))

    def _refuse_part(self, call: str) -> None:
        if not self._is_whole:
            raise UsageError(
                f"the optimizer's {call} would have only this worker's part of its state, because "
                "of training.shard = optimizer; the run's checkpoints hold all of it, and the run "
                "can be resumed with training.shard = off"
            )

    def _to_pickle(self) -> dict[str, Any]:
        self._refuse_part("copy or pickle")
        return type(self._optimizer).__getstate__(self._optimizer)

    def _state(self, name: str) -> State:
        """Indexing would add an entry."""
        state: State = self._optimizer.state.get(self._parameters[name], {})
        return state

    def _layout(self, names: Iterable[str]) -> _Layout:
        return {
            name: {
                key: (value.shape, value.dtype) if has_own_name(key, value) else None
                for key, value in state.items()
            }
            for name in names
            if (state := self._state(name))
        }

    def _broadcast(self, layout: _Layout, root: int) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Gives the root's tensors one at a time, in the host's memory. Collective."""
        for name, entries in layout.items():
            for key, form in entries.items():
                if not form:
                    continue
                if self._session.rank == root:
                    tensor = self._state(name)[key].detach().cpu().contiguous()
                else:
                    tensor = torch.empty(form[0], dtype=form[1], device="cpu")
                self._session.call("broadcast_present", tensor.data_ptr(), tensor.nbytes, root)
                yield name, key, tensor

    def _take_rank_zeros(self) -> None:
        """A run starts from rank 0's values, but the runtime knows only those that it owns."""
        layouts = self._session.gather_objects(self._layout(self._parameters))
        for rank, layout in enumerate(layouts):
            if layout != layouts[0]:
                raise UsageError(
                    f"the optimizer's state has other tensors on rank {rank} than on rank 0; load "
                    "it on all ranks before the run"
                )
        if len(layouts) == 1:  # a replacement, which gets its state when it joins
            return
        for name, key, tensor in self._broadcast(layouts[0], 0):
            if name not in self._foreign and self._session.rank != 0:
                self._state(name)[key].detach().copy_(tensor)

    def drop_foreign(self) -> None:
        """Some optimizers make their state in their constructors, and a program may add some."""
        for name, parameter in self._foreign.items():
            if plain := plain_part(self._optimizer.state.pop(parameter, {})):
                self.foreign_plain.setdefault(name, {}).update(plain)

    def _load_only_owned(self, _: object, saved: dict[str, Any]) -> dict[str, Any]:
        """Before PyTorch moves the state to the parameters' device, where it might not fit."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        if len(numbers) != len(parameters):
            return saved  # for PyTorch to refuse
        by_id = dict(zip(map(id, parameters), numbers, strict=True))
        state = dict(saved["state"])
        self.foreign_plain = {
            name: plain_part(state.pop(by_id[id(each)], {})) for name, each in self._foreign.items()
        }
        self._shared = None
        return {**saved, "state": state}

    def _owned_plain(self) -> dict[str, State]:
        if all_have_own_names(list(self._optimizer.state.values())):
            return {}
        return {name: plain for name in self._owned if (plain := plain_part(self._state(name)))}

    def share_plain(self) -> None:
        """After the optimizer's step. Every owner sends, since any may be absent. Collective."""
        owned = self._owned_plain()
        self._shared = Snapshot(owned, "the optimizer").fingerprint()
        parts = self._session.gather(encode(owned, "the optimizer") if owned else b"")
        self.foreign_plain = {
            name: plain
            for part in filter(None, parts)
            for name, plain in decode(part).items()
            if name in self._foreign
        }

    def refuse_unshared_changes(self) -> None:
        """The other workers would save the values from before the change."""
        if self._shared not in (None, Snapshot(self._owned_plain(), "the optimizer").fingerprint()):
            raise UsageError(
                "a value in the optimizer's state that is no tensor was changed outside its "
                "step(); with training.shard = optimizer the other workers cannot know of that"
            )

    def _senders(self) -> Iterator[tuple[int, _Layout]]:
        """Ranks, and what each sends: a parameter falls to its lowest owner that is present."""
        sent: set[str] = set()
        own = self._session.rank, self._layout(self._owned)
        for rank, layout in self._session.gather_objects(own):
            yield rank, {name: entries for name, entries in layout.items() if name not in sent}
            sent.update(layout)

    def _gather(self, keeps: bool) -> dict[torch.Tensor, State]:
        gathered = {}
        for root, layout in self._senders():
            for name in layout.keys() & self._foreign.keys() if keeps else ():
                gathered[name] = {**layout[name], **self.foreign_plain.get(name, {})}
            for name, key, tensor in self._broadcast(layout, root):
                if name not in gathered:
                    continue
                parameter = self._parameters[name]
                if tensor.shape == parameter.shape and not parameter.is_contiguous():
                    like = torch.empty_like(parameter, dtype=tensor.dtype, device="cpu")
                    gathered[name][key] = like.copy_(tensor)  # as the optimizer has laid it out
                else:
                    gathered[name][key] = tensor
        return {self._parameters[name]: state for name, state in gathered.items()}

    def _gather_despite_losses(self, keeps: bool) -> dict[torch.Tensor, State]:
        """A loss meanwhile spoils the tensors, and the surviving owners then send them again."""
        session = self._session
        while True:
            group = session.group().number
            gathered = self._gather(keeps)
            if not any(session.gather_objects(session.group().number != group)):
                return gathered
            gathered.clear()  # or the next try would need the memory twice

    @contextlib.contextmanager
    def gathered(self, keeps: bool) -> Iterator[None]:
        """Collective. On the ranks that `keeps` it, `state_dict()` is whole meanwhile, with the
        other workers' tensors in the host's memory."""
        optimizer, part = self._optimizer, self._optimizer.state
        whole: dict[Any, State] = {**self._gather_despite_losses(keeps), **part}
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        ordered = {each: whole[each] for each in parameters if each in whole}
        optimizer.state, self._is_whole = defaultdict(dict, {**ordered, **whole}), keeps
        try:
            yield
        finally:
            optimizer.state, self._is_whole = part, False
