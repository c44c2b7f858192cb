"""The model's parameters, and their gradients' way to the runtime and back."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from accel._buffers import Buffers
from accel._codec import version_of
from accel._errors import UsageError
from accel._memory import Saved, view_of
from accel._objects import register_object
from accel._session import Session

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def as_one(models: Models) -> nn.Module:
    """With the names that its `state_dict` has when it is not compiled."""
    if isinstance(models, nn.Module):
        if any(isinstance(part, _PARALLEL) for part in models.modules()):
            raise UsageError(
                "give accel the plain model: it does what DistributedDataParallel would"
            )
        return getattr(models, "_orig_mod", models)
    if isinstance(models, Mapping):
        return nn.ModuleDict({name: as_one(model) for name, model in models.items()})
    return nn.ModuleList([as_one(model) for model in models])


class Trained:
    def __init__(self, parameter: nn.Parameter, saved: Saved) -> None:
        self.parameter, self.handle = parameter, saved.handle
        self._views: dict[int, torch.Tensor] = {}

    def view(self, address: int) -> torch.Tensor:
        if address not in self._views:
            self._views[address] = view_of(address, self.parameter)
        return self._views[address]


class Model:
    def __init__(self, session: Session, module: nn.Module, optimized: set[int]) -> None:
        self._session, self.module = session, module
        self._trained: list[Trained] = []
        self._frozen: list[tuple[str, nn.Parameter, bool]] = []
        self._by_name = dict(module.named_parameters(remove_duplicate=False))
        self._ids = {id(parameter) for parameter in self._by_name.values()}
        self._parameters = [self._add(*named, optimized) for named in module.named_parameters()]
        self.buffers = Buffers(session, module)
        self._versions: list[int] = []
        session.before_save = self._refuse_changes
        for name, part in module.named_modules():
            if type(part).get_extra_state is not nn.Module.get_extra_state:
                register_object(
                    session, f"extra_state.{name}", part.get_extra_state, part.set_extra_state
                )

    def _add(self, name: str, parameter: nn.Parameter, optimized: set[int]) -> Saved:
        trained = parameter.requires_grad and id(parameter) in optimized and parameter.numel() > 0
        if trained and parameter.dtype == torch.float64:
            raise UsageError(f'"{name}" is float64, but gradients are summed in float32')
        saved = Saved(
            self._session, name, lambda: self._by_name[name], in_model=True, trained=trained
        )
        if trained:
            self._trained.append(Trained(parameter, saved))
        else:
            self._frozen.append(
                (name, parameter, id(parameter) in optimized and parameter.numel() > 0)
            )
        return saved

    def refresh(self) -> None:
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            known = name in self._by_name
            renamed = not known and id(parameter) in self._ids
            if renamed or self._by_name.get(name) is parameter:
                continue
            if not self._session.finishing:
                raise UsageError(
                    f'"{name}" was added or replaced during the run, so it would be neither '
                    "trained nor saved; change its values in place"
                )
            if not known:
                warnings.warn(f'"{name}" is new, so it is not saved', stacklevel=4)
            self._by_name[name] = parameter
        for saved in self._parameters:
            saved.refresh()
        self.buffers.refresh()

    def note_versions(self) -> None:
        self._versions = [version_of(saved.memory) for saved in self._parameters]

    def _refuse_changes(self) -> None:
        for saved, version in zip(self._parameters, self._versions, strict=False):
            if version_of(saved.memory) != version:
                raise UsageError(f'"{saved.name}" has changed since the step\'s end')

    def restore(self) -> None:
        for saved in (*self._parameters, *self.buffers.saved):
            saved.restore()

    def refuse_stray_gradients(self) -> None:
        for trained in self._trained:
            if trained.parameter.grad is not None:
                raise UsageError(
                    "a backward pass outside a micro-batch would count once for each worker; "
                    "add its term to the loss of step.backward()"
                )

    def drop_gradients(self) -> None:
        for trained in self._trained:
            trained.parameter.grad = None

    def hand_over_gradients(self) -> None:
        gradient_of = self._session.lib.accel_gradient
        for trained in self._trained:
            gradient = trained.parameter.grad
            if gradient is not None:
                trained.view(gradient_of(trained.handle)).copy_(gradient.to_dense())
                trained.parameter.grad = None
        for name, parameter, optimized in self._frozen:
            if parameter.grad is not None and optimized:
                raise UsageError(
                    f'"{name}" was frozen when the run began; unfreeze it before that, or resume'
                )
            parameter.grad = None

    def take_means(self) -> None:
        """Parameters that no rank has used get none, so the optimizer passes over them."""
        lib = self._session.lib
        for trained in self._trained:
            if lib.accel_has_gradient(trained.handle):
                # A copy, since the program may keep it for longer than the runtime its memory.
                mean = trained.view(lib.accel_mean_gradient(trained.handle))
                trained.parameter.grad = torch.empty_like(trained.parameter).copy_(mean)
        self.buffers.take_first_outcome()
