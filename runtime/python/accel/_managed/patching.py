"""Putting a function around one of a library's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls of `owner.name` become `around(the original, *their arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    setattr(owner, name, wrapped)


@contextlib.contextmanager
def replaced(instance: Any, **attributes: object) -> Iterator[None]:
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
