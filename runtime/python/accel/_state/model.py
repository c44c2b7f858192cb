"""The model's parameters and buffers, as the runtime saves them."""

import operator
import warnings
from itertools import chain

import torch
from torch import nn

from accel._errors import UsageError
from accel._native.session import Session
from accel._state.buffers import Buffers
from accel._state.census import Census
from accel._state.gradients import Gradients
from accel._state.memory import Saved
from accel._state.names import plainly

_tables_of = operator.attrgetter("_parameters", "_buffers", "_modules")


class Model:
    def __init__(
        self, session: Session, module: nn.Module, optimized: set[int], chains_batch_norm: bool
    ) -> None:
        self._session, self._module = session, module
        self.gradients = Gradients(session, module)
        self._by_name = dict(plainly(module.named_parameters(remove_duplicate=False)))
        self._ids = {id(parameter) for parameter in self._by_name.values()}
        self.trained: dict[str, Saved] = {}
        self._parameters = [
            self._add(name, parameter, optimized)
            for name, parameter in plainly(module.named_parameters())
        ]
        self.buffers = Buffers(session, module, chains_batch_norm)
        self.saved = [*self._parameters, *self.buffers.saved]
        self._census = self._take_census()

    def _take_census(self) -> Census:
        parts = list(self._module.modules())
        return Census(lambda: list(chain.from_iterable(map(_tables_of, parts))), self._parameters)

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
            self.trained[name] = saved
            self.gradients.add_trained(name, parameter)
        else:
            self.gradients.add_frozen(name, parameter, id(parameter) in optimized)
        return saved

    def refresh(self, finishing: bool) -> bool:
        """True if a tensor may have moved."""
        has_changed = not self._census.holds()
        if has_changed:
            self._find_parameters(finishing)
        for saved in self._parameters if has_changed else self._census.copied:
            saved.refresh()
        self.buffers.refresh(may_have_new=has_changed)
        if has_changed:
            self._census = self._take_census()
        return has_changed

    def _find_parameters(self, finishing: bool) -> None:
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
                warnings.warn(f'"{name}" is new, so it is not saved', stacklevel=8)
            self._by_name[name] = parameter
