"""All that a run saves, kept ready for a save that may come at any moment."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from accel._errors import Error, UsageError
from accel._native.session import Session
from accel._state.marks import Marks
from accel._state.memory import Saved
from accel._state.model import Model
from accel._state.modes import Modes
from accel._state.names import WRAPPERS, PlainlyNamed, plainly
from accel._state.objects import Objects, Stateful
from accel._state.optimizer import Optimizer
from accel._state.owners import Owners
from accel._state.pretrained import config_of
from accel._state.scheduler import Scheduler

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def _numbered(prefix: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Sequence) and not isinstance(given, str):
        return {f"{prefix}{number}": each for number, each in enumerate(given)}
    return {} if given is None else {prefix: given}


class TrainingState:
    def __init__(
        self,
        session: Session,
        module: nn.Module,
        optimizers: Optimizers,
        *,
        schedulers: Any,
        steps_schedulers: bool,
        objects: Mapping[str, Stateful],
        chains_batch_norm: bool,
    ) -> None:
        self._session, self.module, self._chains_batch_norm = session, module, chains_batch_norm
        self.device = next(
            (p.device for p in module.parameters() if p.is_cuda), torch.device("cpu")
        )
        given = _numbered("optimizer", optimizers)
        self.schedulers = {
            name: Scheduler(each, list(given.values()), steps_schedulers)
            for name, each in _numbered("accel/scheduler", schedulers).items()
        }
        self.optimizers: list[Optimizer] = []
        for prefix, each in given.items():
            groups = sum(len(earlier.base_rates) for earlier in self.optimizers)
            self.optimizers.append(Optimizer(each, prefix, module, groups, bool(self.schedulers)))
        self.peak = next(
            (rate for each in self.optimizers for rate in each.base_rates if rate), 0.0
        )
        self._own = {
            f"state.{name}": PlainlyNamed(each) if isinstance(each, nn.Module) else each
            for name, each in objects.items()
        }
        # An average of the model's weights is evaluated too, and is often kept among the objects.
        self.modules = nn.ModuleList(
            [module, *(each for each in objects.values() if isinstance(each, nn.Module))]
        )
        self.objects = Objects(session, self.device, self._refuse_changes)
        self._marks, self._marks_are_outdated = Marks(()), True
        self.is_sharded = False
        self._spoiled = ""  # a tensor whose value from the step's end is gone

    def adopt(self, spec: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.adopt(spec.contents)

    def register(self) -> None:
        session, objects = self._session, self.objects
        for wrapper in WRAPPERS:  # older releases left these in the names of submodules
            session.call("ignore_in_names", wrapper)
        optimized = {each for optimizer in self.optimizers for each in optimizer.parameter_ids()}
        self.model = Model(session, self.module, optimized, self._chains_batch_norm)
        self._owners = Owners(session, self.model.trained)
        self.is_sharded = self._owners.is_sharded
        if config := config_of(self.module):
            session.call("describe_model", config)
        for name, part in plainly(self.module.named_modules()):
            if type(part).get_extra_state is not nn.Module.get_extra_state:
                objects.register(f"extra_state.{name}", part.get_extra_state, part.set_extra_state)
        # These load before the optimizers, whose state holds them in an older checkpoint.
        self.modes = modes = Modes(self.module)
        objects.register("accel/modes", modes.state_dict, modes.load_state_dict, optional=True)
        for optimizer in self.optimizers:
            optimizer.attach(session, objects, modes, self._owners, self.peak)
        for scheduler in self.schedulers.values():
            if self._owners.is_asked_for:
                scheduler.refuse_sharding()
            scheduler.begin()
        others: dict[str, Stateful] = {**self.schedulers, **self._own}
        for name, each in others.items():
            objects.register(name, each.state_dict, each.load_state_dict)

    def _tensors(self) -> Iterator[Saved]:
        yield from self.model.saved
        for optimizer in self.optimizers:
            yield from optimizer.saved

    def restore(self) -> None:
        """Once the runtime has loaded a checkpoint, or rank 0's values."""
        for saved in self._tensors():
            saved.restore()
        self.objects.take_snapshots()

    def _refresh_tensors(self, finishing: bool) -> None:
        self._marks_are_outdated |= self.model.refresh(finishing)
        for optimizer in self.optimizers:
            self._marks_are_outdated |= optimizer.refresh()

    def share_update(self, finishing: bool) -> None:
        """In a sharded run, once the owners have stepped. Collective."""
        for optimizer in self.optimizers:
            if optimizer.shard:
                optimizer.shard.share_plain()
        self._marks_are_outdated |= self.model.refresh(finishing)
        foreign = [self._owners.trained[name] for name in self._owners.foreign]
        # PyTorch does not see the runtime's writes, and both autograd and the marks must know.
        for saved in foreign:
            torch.autograd.graph.increment_version(saved.memory)
        self._session.call("share_update")
        for saved in foreign:
            saved.restore()

    def note_step_end(self, finishing: bool) -> None:
        """Makes the program's present state the one that a save or a rescue writes."""
        self._refresh_tensors(finishing)
        for scheduler in self.schedulers.values():
            scheduler.refuse_other_steps()
        self.objects.take_snapshots()
        self._spoiled = ""

    def mark(self, samples: bool) -> None:
        """A rescue is declined if a tensor changes from here on. `samples` looks more closely."""
        if self._marks_are_outdated:
            self._marks, self._marks_are_outdated = Marks(self._tensors()), False
        self._marks.renew(samples)

    def _refuse_changes(self) -> None:
        if self._spoiled:
            raise UsageError(f'"{self._spoiled}" has changed since the step\'s end')
        self._marks.refuse_changes()

    def save_as(self, name: str, after_update: bool, finishing: bool) -> None:
        """Collective. Writes the present state, which need not be that of the step's end."""
        session = self._session
        stale = next((saved.name for saved in self._tensors() if saved.is_stale()), "")
        if after_update:
            self._spoiled = self._spoiled or stale
            self._refresh_tensors(finishing)
        elif stale:
            raise UsageError(
                f'"{stale}" has changed since the last update; save the checkpoint "{name}" in a '
                "hook, or after step.update()"
            )
        with self.objects.saving_present():
            written = session.lib.accel_save_as(session.handle, name.encode())
        session.check()
        if not written:
            raise Error(session.lib.accel_error().decode(errors="replace"))

    def release(self) -> None:
        for optimizer in self.optimizers:
            optimizer.detach()
