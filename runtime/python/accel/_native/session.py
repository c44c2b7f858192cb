"""The open run, as the package's parts share it."""

import contextlib
import ctypes as c
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from accel._errors import Error, UsageError
from accel._native import library as raw
from accel._native.frames import offer_frames


def say(text: str) -> None:
    print(f"accel: {text}", file=sys.stderr, flush=True)


class Session:
    # A process has one open run. One that has not started gives way to the next.
    _unstarted: ClassVar["Session | None"] = None
    current: ClassVar["Session | None"] = None  # the last to have been opened

    def __init__(self) -> None:
        self.lib = raw.library()
        self._handle = c.c_void_p()
        self._callbacks: list[object] = []  # the runtime holds only their addresses
        self._raised: BaseException | None = None
        self._declined: BaseException | None = None
        self._last_said = ""
        self._folder = Path()

    @property
    def handle(self) -> c.c_void_p:
        if not self._handle:
            raise UsageError("the run is closed; use it inside `with accel.Run(...) as run`")
        return self._handle

    @property
    def is_open(self) -> bool:
        return bool(self._handle)

    @property
    def rank(self) -> int:
        return int(self.lib.accel_rank(self.handle))

    @property
    def workers(self) -> int:
        return int(self.lib.accel_workers(self.handle))

    @property
    def folder(self) -> Path:
        """Where the run folder is now, or was at the close."""
        if self.is_open:
            self._folder = Path(os.fsdecode(self.lib.accel_find_run_dir(self.handle)))
        return self._folder

    def open(self, options: raw.Options) -> None:
        """Before the start it may be called again, with other options."""
        earlier, Session.current = Session._unstarted, self
        offer_frames()
        if self.is_open:
            self.call("reopen", c.byref(options))
        elif earlier and os.environ.get("ACCEL_LINK"):  # the launcher lets a worker join only once
            earlier._folder = earlier.folder
            self._handle, earlier._handle = earlier._handle, c.c_void_p()
            self.call("reopen", c.byref(options))
        else:
            if earlier:
                earlier.close()
            self.check(self.lib.accel_open(c.byref(options), c.byref(self._handle)))
        Session._unstarted = self

    def start(self) -> None:
        Session._unstarted = None
        self.call("start")

    def close(self) -> int:
        if Session._unstarted is self:
            Session._unstarted = None
        self._folder = self.folder
        handle, self._handle = self._handle, c.c_void_p()
        return int(self.lib.accel_close(handle)) if handle else 0

    def call(self, name: str, *arguments: object) -> None:
        """For the functions that take the run and return an accel_result."""
        encoded = [each.encode() if isinstance(each, str) else each for each in arguments]
        self.check(getattr(self.lib, f"accel_{name}")(self.handle, *encoded))

    def setting(self, name: str) -> str:
        """Empty if it has no value."""
        return str((self.lib.accel_setting(self.handle, name.encode()) or b"").decode())

    def is_chosen(self, name: str) -> bool:
        """Whether the setting is the user's, rather than a default."""
        return bool(self.lib.accel_is_chosen(self.handle, name.encode()))

    def parents(self, name: str) -> int | None:
        """At a fork's start, the parent's value of a setting or of "samples"; otherwise None."""
        text = self.lib.accel_parents(self.handle, name.encode())
        return int(text) if text else None

    def enter(self, phase: int) -> int:
        """Counts the time from now on towards a phase, and returns the one that it leaves."""
        return self.check(self.lib.accel_enter(self.handle, phase))

    @contextlib.contextmanager
    def timing(self, phase: raw.Phase) -> Iterator[None]:
        interrupted = self.enter(phase)
        try:
            yield
        finally:
            self.lib.accel_enter(self._handle, interrupted)

    def tell(self) -> raw.Cursor:
        cursor = raw.Cursor()
        self.call("tell", c.byref(cursor))
        return cursor

    def check(self, result: int | None = None) -> int:
        """Raises the run's error, or the exception in a callback that led to it."""
        raised, declined, self._raised, self._declined = self._raised, self._declined, None, None
        if raised:
            raise raised
        status = self.lib.accel_status(self.handle) if result is None else result
        if declined and status == raw.ERROR_CHECKPOINT:
            raise declined
        return raw.check(status)

    def _decline(self, error: UsageError) -> None:
        """Said at once: a trial raises nothing, and after a rescue the launcher ends this rank."""
        if str(error) != self._last_said:
            say(f"the last step cannot be saved now: {error}")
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
                    # The runtime's own error can only name the object that was refused.
                    if kind is raw.Load and isinstance(error, Error) and self.rank == 0:
                        self.lib.accel_say(self.handle, str(error).encode(errors="replace"))
                    self._raised = self._raised or error
                return on_error

        self._callbacks.append(kind(guarded))
        return self._callbacks[-1]

    def group(self) -> raw.GroupFacts:
        """Who took part in the last collective call. A lost rank is absent until it is replaced."""
        facts = raw.GroupFacts()
        self.lib.accel_describe_group(self.handle, c.byref(facts))
        return facts

    def gather(self, data: bytes, *, from_all: bool = False) -> list[bytes]:
        """Has a part for each worker that is present. `from_all` ends the attempt if one is not,
        and has the survivors of a later loss wait for the replacement."""
        start, sizes = c.c_void_p(), c.POINTER(c.c_uint64)()
        name = "gather" if from_all else "gather_present"
        self.call(name, data, len(data), c.byref(start), c.byref(sizes))
        parts, address = [], start.value or 0
        for size in sizes[: self.group().count]:
            parts.append(bytes((c.c_char * size).from_address(address)))
            address += size
        return parts

    def gather_objects(self, value: Any, *, from_all: bool = False) -> list[Any]:
        return [pickle.loads(part) for part in self.gather(pickle.dumps(value), from_all=from_all)]
