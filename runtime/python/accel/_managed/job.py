"""This process's place in the job: which level of management it has, and its one open run."""

import atexit
import ctypes as c
import enum
import os
import sys

from accel._native import library as raw
from accel._native.session import Session, say

# A run of accel-launch --verify must not replace or prune the script's real checkpoints.
IS_TRIAL = "ACCEL_TRIAL" in os.environ


class Level(enum.Enum):
    TRAINER = "the whole promise"
    LOOP = "exact sums and save_state, but no rescue"
    WATCHED = "only watched"


def is_launched() -> bool:
    return bool(os.environ.get("ACCEL_LINK"))


class Job:
    def __init__(self) -> None:
        self.level: Level | None = None
        self.is_building_trainer = False
        self._session: Session | None = None
        self._said: set[str] = set()

    @property
    def has_own_run(self) -> bool:
        """Whether the script uses accel.Run, and so needs no managing."""
        return Session.current is not self._session

    def session(self) -> Session:
        """Joins the job if this is the first call."""
        return Session.current or self.open(0)

    def open(self, flags: int) -> Session:
        """Joins the job, or changes the flags of a run that has not started."""
        if not self._session:
            self._session = Session()
            atexit.register(self.close)
            # The script's own subprocesses are not workers.
            os.environ.pop("ACCEL_PYTHON_HOOK", None)
        self._session.open(raw.Options(c.sizeof(raw.Options), raw.STREAM, flags=flags))
        return self._session

    def close(self) -> None:
        if self._session and self._session.is_open:
            if hasattr(sys, "last_value"):  # after an exception, closing must not wait for others
                self._session.lib.accel_abandon(self._session.handle)
            self._session.close()

    def say(self, text: str) -> None:
        """Once, and for all ranks."""
        if text in self._said or os.environ.get("RANK", "0") != "0":
            return
        self._said.add(text)
        session = Session.current
        if session and session.is_open:
            session.lib.accel_say(session.handle, text.encode(errors="replace"))
        else:
            say(text)

    def announce(self, level: Level, why: str) -> None:
        self.level = level
        self.say(f"managed: {level.value}, because {why}")


job = Job()
