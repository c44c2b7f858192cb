"""Tells quickly that no tensor has been added, replaced or moved, as in nearly every step.

A model may have thousands of small tensors, and looking at each in turn would take as long as
training them. So this keeps its loops inside the interpreter's own functions.
"""

import operator
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import Tensor

from accel._state.memory import Saved

_keys, _values = operator.methodcaller("keys"), operator.methodcaller("values")


class Census:
    def __init__(self, find_tables: Callable[[], list[Any]], tensors: Iterable[Saved]) -> None:
        """`find_tables` gives the dicts in which the program keeps the tensors."""
        self._find_tables = find_tables
        self._entries = self._entries_now()
        registered = list(tensors)
        self.copied = [saved for saved in registered if saved.copied]
        self._in_place = [saved.fetch() for saved in registered if not saved.copied]
        self._addresses = self._addresses_now()

    def _entries_now(self) -> list[object]:
        tables = self._find_tables()
        return [
            *chain.from_iterable(map(_keys, tables)),
            *chain.from_iterable(map(_values, tables)),
        ]

    def _addresses_now(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._in_place))

    def holds(self) -> bool:
        """If so, only those that are `copied` need a refresh."""
        entries = self._entries_now()
        return (
            len(entries) == len(self._entries)
            and all(map(operator.is_, entries, self._entries))
            and self._addresses_now() == self._addresses
        )
