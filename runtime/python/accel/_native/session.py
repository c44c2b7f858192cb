"""The open run, as the package's parts share it."""

import ctypes as c
import functools
import sys
from collections.abc import Callable
from typing import Any

from accel import _library as raw
from accel._errors import UsageError


class Session:
    def __init__(self) -> None:
        self.lib = raw.library()
        self._handle = c.c_void_p()
        self._callbacks: list[object] = []  # the runtime holds only their addresses
        self._raised: BaseException | None = None
        self._declined: BaseException | None = None
        self._last_said = ""
        self.finishing = False  # this rank has asked for it
        self.objects: dict[str, Callable[[], object]] = {}
        # A rescue comes in mid-step, so objects note here what they were at the last one's end.
        self.at_step_end: list[Callable[[], None]] = []
        self.before_save: Callable[[], None] = lambda: None

    @property
    def handle(self) -> c.c_void_p:
        if not self._handle:
            raise UsageError("the run is closed; use it inside `with accel.Run(...) as run`")
        return self._handle

    def open(self, options: raw.Options) -> None:
        self.check(self.lib.accel_open(c.byref(options), c.byref(self._handle)))

    def close(self) -> int:
        handle, self._handle = self._handle, c.c_void_p()
        return int(self.lib.accel_close(handle)) if handle else 0

    def check(self, result: int | None = None) -> int:
        """Raises the run's error, or the exception in a callback that led to it."""
        raised, declined, self._raised, self._declined = self._raised, self._declined, None, None
        if raised:
            raise raised
        status = self.lib.accel_status(self.handle) if result is None else result
        if declined and status < 0 and status != raw.ERROR_PEER:
            raise declined
        return raw.check(status)

    def _decline(self, error: UsageError) -> None:
        """Said at once: a trial raises nothing, and after a rescue the launcher ends this rank."""
        if str(error) != self._last_said:
            print(f"accel: the last step cannot be saved now: {error}", file=sys.stderr, flush=True)
        self._declined, self._last_said = error, str(error)

    def callback(self, kind: Any, function: Callable[..., object], on_error: object) -> Any:
        """An exception cannot cross the runtime, so it waits for the next `check`."""

        @functools.wraps(function)
        def guarded(_context: object, *arguments: object) -> object:
            try:
                return function(*arguments)
            except BaseException as error:
                if kind is raw.Save and isinstance(error, UsageError):
                    self._decline(error)
                else:
                    self._raised = self._raised or error
                return on_error

        self._callbacks.append(kind(guarded))
        return self._callbacks[-1]

    def gather(self, data: bytes) -> list[bytes]:
        start, sizes = c.c_void_p(), c.POINTER(c.c_uint64)()
        self.check(
            self.lib.accel_gather(self.handle, data, len(data), c.byref(start), c.byref(sizes))
        )
        parts, address = [], start.value or 0
        for size in sizes[: self.lib.accel_workers(self.handle)]:
            parts.append(bytes((c.c_char * size).from_address(address)))
            address += size
        return parts
