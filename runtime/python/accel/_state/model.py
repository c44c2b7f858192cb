"""The model's parameters, and their gradients' way to the runtime and back."""

import warnings

import torch
from torch import nn

from accel._errors import UsageError
from accel._native.session import Session
from accel._state.buffers import Buffers
from accel._state.memory import Saved, view_of
from accel._state.names import plainly


class Trained:
    def __init__(self, parameter: nn.Parameter, saved: Saved) -> None:
        self.parameter, self.handle = parameter, saved.handle
        self._views: dict[int, torch.Tensor] = {}

    def view(self, address: int) -> torch.Tensor:
        if address not in self._views:
            self._views[address] = view_of(address, self.parameter)
        return self._views[address]


class Model:
    def __init__(
        self, session: Session, module: nn.Module, optimized: set[int], chains_batch_norm: bool
    ) -> None:
        self._session, self._module = session, module
        self._trained: list[Trained] = []
        self._frozen: list[tuple[str, nn.Parameter, bool]] = []
        self._by_name = dict(plainly(module.named_parameters(remove_duplicate=False)))
        self._ids = {id(parameter) for parameter in self._by_name.values()}
        self._parameters = [
            self._add(name, parameter, optimized)
            for name, parameter in plainly(module.named_parameters())
        ]
        self.buffers = Buffers(session, module, chains_batch_norm)
        self.saved = [*self._parameters, *self.buffers.saved]

    def _add(self, name: str, parameter: nn.Parameter, optimized: set[int]) -> Saved:
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f'"{name}" has no shape yet; call the model once before the run')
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

    def refresh(self, finishing: bool) -> None:
        for name, parameter in plainly(self._module.named_parameters(remove_duplicate=False)):
            known = name in self._by_name
            renamed = not known and id(parameter) in self._ids
            if renamed or self._by_name.get(name) is parameter:
                continue
            if not finishing:
                raise UsageError(
                    f'"{name}" was added or replaced during the run, so it would be neither '
                    "trained nor saved; change its values in place"
                )
            if not known:
                warnings.warn(f'"{name}" is new, so it is not saved', stacklevel=7)
            self._by_name[name] = parameter
        for saved in self._parameters:
            saved.refresh()
        self.buffers.refresh()

    def has_gradients(self) -> bool:
        return any(trained.parameter.grad is not None for trained in self._trained)

    def drop_gradients(self) -> None:
        for trained in self._trained:
            trained.parameter.grad = None

    def hand_over_gradients(self, factor: float) -> None:
        gradient_of = self._session.lib.accel_gradient
        for trained in self._trained:
            gradient = trained.parameter.grad
            if gradient is not None:
                place = trained.view(gradient_of(trained.handle)).copy_(gradient.to_dense())
                if factor != 1:
                    place.mul_(factor)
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
