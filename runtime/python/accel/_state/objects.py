"""State that is not a tensor of its own."""

import contextlib
import ctypes as c
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from accel._native import library as raw
from accel._native.session import Session
from accel._state.codec import Snapshot, decode


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Objects:
    """A rescue comes in mid-step, so these are saved from snapshots of the last step's end."""

    def __init__(
        self, session: Session, device: torch.device, refuse_changes: Callable[[], None]
    ) -> None:
        """`refuse_changes` raises if the tensors no longer belong with the snapshots."""
        self._session, self._device, self._refuse_changes = session, device, refuse_changes
        self.getters: dict[str, Callable[[], object]] = {}
        self._setters: dict[str, Callable[[Any], object]] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._encoded = b""  # the runtime holds only its address
        self._saving_present = False

    def register(
        self,
        name: str,
        get: Callable[[], object],
        put: Callable[[Any], object],
        *,
        optional: bool = False,
    ) -> None:
        """`optional` is for what older checkpoints lack."""
        session = self._session
        self.getters[name], self._setters[name] = get, put
        self._snapshots[name] = Snapshot(get(), name)  # what cannot be saved is refused now

        def save(data: Any, size: Any) -> bool:
            data[0] = self._encoded = self._to_save(name).encode()
            size[0] = len(self._encoded)
            return True

        def load(data: int, size: int) -> bool:
            put(decode(bytes((c.c_char * size).from_address(data)), self._device))
            return True

        spec = raw.BytesSpec(c.sizeof(raw.BytesSpec), name.encode(), flags=raw.OPTIONAL * optional)
        spec.save = session.callback(raw.Save, save, False)
        spec.load = session.callback(raw.Load, load, False)
        session.lib.accel_state_bytes(session.handle, c.byref(spec))
        session.check()

    def load(self, name: str, state: Any) -> None:
        """For state that comes from elsewhere than the runtime's checkpoint."""
        self._setters[name](state)

    def _to_save(self, name: str) -> Snapshot:
        # A save of the present can be cut short by a failure, and the rescue then asks again.
        if self._saving_present and self._session.lib.accel_status(self._session.handle) >= 0:
            return Snapshot(self.getters[name](), name)
        self._refuse_changes()
        return self._snapshots[name]

    def take_snapshots(self) -> None:
        self._snapshots = {name: Snapshot(get(), name) for name, get in self.getters.items()}

    @contextlib.contextmanager
    def saving_present(self) -> Iterator[None]:
        self._saving_present = True
        try:
            yield
        finally:
            self._saving_present = False
