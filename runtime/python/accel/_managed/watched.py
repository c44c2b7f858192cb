"""The lowest level: a script that trains as it would without us, while the launcher looks on.

The hooks only read. They tell the launcher of each update, of the time in a DataLoader, and of how
many collective calls this rank has begun: a hang waits for the rank with the fewest.
"""

import atexit
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data.dataloader import _BaseDataLoaderIter

from accel._collectives import collectives_so_far
from accel._errors import SettingsError
from accel._managed import group
from accel._managed.job import Level, is_launched, job
from accel._managed.patching import wrap
from accel._native import library as raw

_SECONDS_BETWEEN_COUNTS = 0.1
_PLAIN = "it trains with neither Trainer nor Accelerate's prepare()"


class _Watcher:
    def __init__(self, why: str) -> None:
        self._session = job.open(raw.WATCH_ONLY)
        if (steps := self._session.setting("training.skip_steps")) != "off":
            raise SettingsError(
                f"training.skip_steps = {steps} does not work in a script that is only watched, "
                f"as this one is, because {why}; leave those batches out in the script"
            )
        self._counted: Callable[[], object] = lambda: None  # the optimizer whose updates are steps
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._count, name="accel-watch", daemon=True)
        self._thread.start()
        atexit.register(self._stop)  # which runs before the run is closed
        wrap(_BaseDataLoaderIter, "__next__", self._load)
        optimizers.register_optimizer_step_post_hook(self._after_update)

    def _count(self) -> None:
        session = self._session
        while not self._ending.wait(_SECONDS_BETWEEN_COUNTS):
            session.lib.accel_watch_collectives(session.handle, collectives_so_far())

    def _stop(self) -> None:
        self._ending.set()
        self._thread.join()

    def enter(self, phase: raw.Phase) -> None:
        """Time in another thread's loader holds nothing up. No error may reach the script."""
        if self._session.is_open and threading.current_thread() is threading.main_thread():
            self._session.lib.accel_enter(self._session.handle, phase)

    def _load(self, load: Callable[[Any], Any], iterator: Any) -> Any:
        self.enter(raw.Phase.DATA)
        try:
            return load(iterator)
        finally:
            self.enter(raw.Phase.COMPUTE)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.enter(raw.Phase.COMPUTE)
        if self._counted() is None:
            self._counted = weakref.ref(optimizer)
        if self._counted() is optimizer and self._session.is_open:
            rate = next((each.get("lr") for each in optimizer.param_groups), None)
            # Reading a rate that is a tensor would wait for its GPU.
            shown = rate if isinstance(rate, float | int) else float("nan")
            self._session.lib.accel_watch_step(self._session.handle, shown)


_watcher: _Watcher | None = None


def watch(why: str) -> None:
    """Leaves the script to its own libraries. All ranks call it, before the script trains."""
    global _watcher
    group.give_back()
    if job.level is None and is_launched() and not job.has_own_run:
        _watcher = _Watcher(why)
        _watcher.enter(raw.Phase.COMPUTE)
    job.announce(Level.WATCHED, why)
    if _watcher and job.session().setting("training.shard") != "off":
        job.say("training.shard does nothing for a script that is only watched")


def _watch_if_undecided() -> None:
    if job.level is None and not job.has_own_run:
        watch(_PLAIN)


def _before_update(*_: object) -> None:
    _watch_if_undecided()
    if _watcher:
        _watcher.enter(raw.Phase.UPDATE)


def _make_ddp(make: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    _watch_if_undecided()
    make(*arguments, **keywords)


def hook_torch(_module: object) -> None:
    optimizers.register_optimizer_step_pre_hook(_before_update)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _make_ddp)
