"""Calls a function once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[ModuleType], object]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        loader: Any = spec and spec.loader
        if not loader:
            return spec
        execute = loader.exec_module

        # Libraries also look for each other without importing, so only this ends the wait.
        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            if tell := self.waiting.pop(module.__name__, None):
                tell(module)

        loader.exec_module = execute_and_tell
        return spec


_finder = _Finder()


def after_import(name: str, tell: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        tell(sys.modules[name])
        return
    if not _finder.waiting and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting[name] = tell
