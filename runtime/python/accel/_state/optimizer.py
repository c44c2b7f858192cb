"""An optimizer: its rates, and its state, which PyTorch makes only when it is first needed."""

import contextlib
import copy
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from accel._errors import UsageError
from accel._native import library as raw
from accel._native.session import Session
from accel._state.census import Census
from accel._state.memory import TYPES, Saved
from accel._state.modes import Modes
from accel._state.names import plain_name, plainly
from accel._state.objects import Objects
from accel._state.owners import Owners
from accel._state.shard import Shard, all_have_own_names, has_own_name, plain_part
from accel._state.shardable import checking_step, refuse_unshardable

ALTERNATING = (
    "alternating updates, as in a GAN, are not supported: all optimizers step together, once "
    "a step, in step.update(), on one loss for each micro-batch"
)
_requires_grad = operator.attrgetter("requires_grad")


def _differs(value: object, given: object) -> bool:
    if isinstance(value, list | tuple) and isinstance(given, list | tuple):
        return len(value) != len(given) or any(map(_differs, value, given))
    return isinstance(value, torch.Tensor) or (not callable(value) and value != given)


def _refuse_unfit(optimizer: torch.optim.Optimizer, scheduled: bool) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam | torch.optim.LBFGS):
        raise UsageError(
            f"{type(optimizer).__name__} is not supported: a step has one gradient, which is dense"
        )
    if not scheduled and any("initial_lr" in group for group in optimizer.param_groups):
        raise UsageError("the optimizer has a scheduler; give that to the run, as `scheduler`")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UsageError("the optimizer needs a learning rate, since the run sets it")


class Optimizer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        prefix: str,
        model: nn.Module,
        first_group: int,
        scheduled: bool,
    ) -> None:
        """With `scheduled` the rates are the program's, and so part of what is saved."""
        _refuse_unfit(optimizer, scheduled)
        self._scheduled = scheduled
        self.optimizer, self._prefix, self._first_group = optimizer, prefix, first_group
        names = {id(parameter): name for name, parameter in plainly(model.named_parameters())}
        self._parameters: dict[str, tuple[nn.Parameter, dict[str, Any]]] = {}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise UsageError(
                        f"the optimizer has a parameter of shape {list(parameter.shape)} that "
                        "is in none of the models"
                    )
                self._parameters[names[id(parameter)]] = parameter, group
        self.base_rates = [
            float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups
        ]
        self._rates = self.base_rates
        self._saved: dict[tuple[str, str], Saved] = {}
        self._census: Census | None = None
        self._stepping = False
        self.shard: Shard | None = None

    def parameter_ids(self) -> set[int]:
        return {id(parameter) for parameter, _ in self._parameters.values()}

    def attach(
        self, session: Session, objects: Objects, modes: Modes, owners: Owners, peak: float
    ) -> None:
        """Collective, if the run is sharded."""
        self._session, self._modes, self._owners = session, modes, owners
        if owners.is_asked_for:
            refuse_unshardable(self.optimizer)
        if owners.is_sharded:
            parameters = {name: each for name, (each, _) in self._parameters.items()}
            self.shard = Shard(session, self.optimizer, parameters, owners)
        for number, rate in enumerate(self.base_rates, self._first_group):
            session.call("group_factor", number, rate / peak if peak else 1)
        self._given = [
            {
                key: copy.copy(value) if isinstance(value, list | dict) else value
                for key, value in group.items()
                if key != "params"
            }
            for group in self.optimizer.param_groups
        ]
        self._trained = {
            name: each for name, (each, _) in self._parameters.items() if each.requires_grad
        }
        objects.register(self._prefix, self._plain_state, self._load_plain_state)
        self._hook = self.optimizer.register_step_pre_hook(self._refuse_other_steps)

    def detach(self) -> None:
        if hasattr(self, "_hook"):
            self._hook.remove()
            if self.shard:
                self.shard.detach()
            if not self._scheduled:
                self._set_rates(self.base_rates)

    def _refuse_other_steps(self, *_: object) -> None:
        if not self._stepping:
            raise UsageError(f"optimizer.step() was called by the program; {ALTERNATING}")

    def _plain_state(self) -> dict[str, Any]:
        """Of the groups' values, only those that have changed: the rest are the program's."""
        states: dict[str, dict[Any, Any]] = {}
        foreign = self.shard.foreign_plain if self.shard else {}
        is_usual = not foreign and all_have_own_names(list(self.optimizer.state.values()))
        for name, (parameter, _) in () if is_usual else self._parameters.items():
            if plain := foreign.get(name) or plain_part(self.optimizer.state.get(parameter, {})):
                states[name] = plain
        left_out = ("params",) if self._scheduled else ("params", "lr")
        groups = [
            {
                key: value
                for key, value in group.items()
                if key not in left_out and _differs(value, given.get(key))
            }
            for group, given in zip(self.optimizer.param_groups, self._given, strict=False)
        ]
        trains_all = all(map(_requires_grad, self._trained.values()))
        frozen = (
            []
            if trains_all
            else [name for name, each in self._trained.items() if not each.requires_grad]
        )
        has_own = set(map(type, self.optimizer.state)) - {nn.Parameter}
        own = {
            key: value
            for key, value in (self.optimizer.state.items() if has_own else ())
            if not isinstance(key, torch.Tensor)
        }
        return {"states": states, "groups": groups, "frozen": frozen, "own": own}

    def _load_plain_state(self, plain: dict[str, Any]) -> None:
        for name, state in plainly(plain["states"].items()):
            self.optimizer.state[self._parameters[name][0]].update(state)
        if self.shard:
            self.shard.drop_foreign()
        for group, values in zip(self.optimizer.param_groups, plain["groups"], strict=False):
            group.update(values)
        for name in plain["frozen"]:
            self._parameters[plain_name(name)][0].requires_grad_(False)
        if "modes" in plain:  # where older releases kept them
            self._modes.load_state_dict(plain["modes"])
        self.optimizer.state.update(plain.get("own", {}))

    def _register(self, name: str, key: str) -> None:
        parameter, optimizer = self._parameters[name][0], self.optimizer
        self._saved[name, key] = Saved(
            self._session,
            f"{self._prefix}.{name}.{key}",
            lambda: optimizer.state[parameter][key],
            in_model=False,
            state_of=self._owners.trained.get(name),
        )

    def adopt(self, spec: raw.TensorSpec) -> None:
        """Makes room for a saved tensor, if it is this optimizer's and this worker's."""
        prefix, _, rest = spec.name.decode().partition(".")
        name, _, key = rest.rpartition(".")
        if prefix != self._prefix or name not in self._parameters or name in self._owners.foreign:
            return
        parameter, group = self._parameters[name]
        shape, dtype = tuple(spec.shape[: spec.dimensions]), TYPES[spec.type]
        on_host = key == "step" and not (group.get("capturable") or group.get("fused"))
        if shape == parameter.shape and not on_host:
            tensor = torch.empty_like(parameter, dtype=dtype)
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu" if on_host else parameter.device)
        self.optimizer.state[parameter][key] = tensor
        self._register(name, key)

    def _tables(self) -> list[Any]:
        state = self.optimizer.state
        return [state, *[each for each in state.values() if isinstance(each, dict)]]

    def refresh(self) -> bool:
        """True if a tensor may have moved, or is new."""
        if self.shard:
            self.shard.refuse_unshared_changes()
        if self._census and self._census.holds():
            for saved in self._census.copied:
                saved.refresh()
            return False
        if self.shard:
            self.shard.drop_foreign()
        for (name, key), saved in self._saved.items():
            if key not in self.optimizer.state.get(self._parameters[name][0], ()):
                raise UsageError(f'"{saved.name}" was removed; to reset it, fill it with zeros')
            saved.refresh()
        for name, (parameter, _) in self._parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if (name, key) not in self._saved and has_own_name(key, value):
                    self._register(name, key)
        self._census = Census(self._tables, self._saved.values())
        return True

    @property
    def saved(self) -> Iterable[Saved]:
        return self._saved.values()

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate
        self._rates = self.rates()

    def take_rates(self) -> None:
        """From the runtime's schedule, unless the program has a scheduler."""
        if len(self.optimizer.param_groups) != len(self.base_rates):
            raise UsageError("the optimizer's groups were changed; add them before the run begins")
        if self._scheduled:
            return
        if self.rates() != self._rates:
            raise UsageError(
                "the optimizer's rates were changed, but the run sets the rate; give it "
                "`schedule`, or your own `scheduler`"
            )
        lib, handle = self._session.lib, self._session.handle
        groups = range(self._first_group, self._first_group + len(self._rates))
        self._set_rates([lib.accel_learning_rate(handle, group) for group in groups])

    def step(self, device: torch.device) -> None:
        self._stepping, may_shard = True, self._owners.is_asked_for
        try:
            with checking_step(self.optimizer, device) if may_shard else contextlib.nullcontext():
                self.optimizer.step()
        finally:
            self._stepping = False
