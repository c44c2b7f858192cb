"""State that is not a tensor of its own."""

import ctypes as c
from collections.abc import Callable
from typing import Any, Protocol

from accel import _library as raw
from accel._codec import Snapshot, decode
from accel._session import Session


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def register_object(
    session: Session, name: str, get: Callable[[], object], put: Callable[[Any], object]
) -> None:
    snapshot, encoded = Snapshot(get(), name), b""  # what cannot be saved is refused now

    def take_snapshot() -> None:
        nonlocal snapshot
        snapshot = Snapshot(get(), name)

    def save(data: Any, size: Any) -> bool:
        nonlocal encoded
        session.before_save()
        data[0] = encoded = snapshot.encode()
        size[0] = len(encoded)
        return True

    def load(data: int, size: int) -> bool:
        put(decode(bytes((c.c_char * size).from_address(data))))
        take_snapshot()
        return True

    session.at_step_end.append(take_snapshot)
    session.objects[name] = get
    spec = raw.BytesSpec(c.sizeof(raw.BytesSpec), name.encode())
    spec.save, spec.load = (
        session.callback(raw.Save, save, False),
        session.callback(raw.Load, load, False),
    )
    session.lib.accel_state_bytes(session.handle, c.byref(spec))
    session.check()
