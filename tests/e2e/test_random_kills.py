"""C programs that recover in place end as if unbroken, wherever the kills fall."""

import operator
import os
import re
import signal
from pathlib import Path

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.kills import MANY_RESTARTS, Killer, kill_count
from e2e.saved_runs import ENDLESS, SHARDED
from harness import children_of

pytestmark = pytest.mark.kills

MODEL = ("size=2000", "pieces=9", "state=bytes", "rounds=1", "evaluate=3")
RECIPE = {"scheduler__kind": "inverse_sqrt", "scheduler__warmup": 20, "training__global_batch": 14}
KINDS = {
    "ranges": {},
    "rounds": {**IN_ROUNDS, "checkpoint__every_steps": 5},
    "sharded": {**IN_ROUNDS, **SHARDED, "checkpoint__every_steps": 7},
}
# Looking at the run folder, visiting it for a worker, reading why one died, and preparing another.
ERRANDS_AT_ONCE = 4


def start(run, *script, **values):
    options = {**RECIPE, **MANY_RESTARTS, **values}
    return run.start(*MODEL, "recovers=1", *script, n=4, training__steps=ENDLESS, **options)


def end_unbroken(run, job, *script):
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    # The length stays, since the hooks log it.
    last, values = run.latest() + 3, {**RECIPE, "training__steps": ENDLESS}
    script = (*MODEL, *script, f"at=boundary:0:{last}:finish")
    job = run.start(*script, **values).finish()
    (run.folder / f"finish-0-{last}").unlink()
    run.ends_unbroken(job, *script, **values)


@pytest.mark.threads
@pytest.mark.parametrize("kind", KINDS)
def test_the_others_keep_their_pids(run, kind):
    job = start(run, "compute=5", **KINDS[kind])
    assert Killer(job, run.path, 0.012).kill(kill_count(10, 30)) >= 0.9
    end_unbroken(run, job)


@pytest.mark.threads
@pytest.mark.parametrize("kind", KINDS)
def test_kills_in_quick_succession_with_next_to_no_computing_change_nothing(run, kind):
    job = start(run, "hooks=1", "best=50", **KINDS[kind])
    killer = Killer(job, run.path, 0.004)
    for _ in range(kill_count(4, 20)):
        killer.kill_several(3)
    end_unbroken(run, job, "hooks=1")


def holdings(pid):
    """Its descriptors, mappings of shared memory and threads, and its own memory in KiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    own, threads = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("RssAnon", "Threads"))
    shared = Path(f"/proc/{pid}/maps").read_text().count("memfd:")
    return len(os.listdir(f"/proc/{pid}/fd")), shared, threads, own


@pytest.mark.heavy
def test_memory_and_descriptors_stay_flat(run):
    job = start(run, "compute=1", **IN_ROUNDS, **SHARDED)
    killer = Killer(job, run.path, 0.003)
    pids = killer.await_training()
    watched = [job.pid, *children_of(job.pid), pids[0], pids[2]]

    def after(recoveries):
        """A thread or a connection may be passing, so each figure is the least of a few."""
        for number in range(recoveries):
            victim = killer.await_training()[1 + number % 2 * 2]
            os.kill(victim, signal.SIGKILL)
            killer.await_training({victim})
        looks = [killer.await_training() and list(map(holdings, watched)) for _ in range(5)]
        return [list(map(min, *each)) for each in zip(*looks, strict=True)]

    early, late = after(20), after(kill_count(30, 200))
    print(f"descriptors, mappings, threads and KiB: {early}, and later {late}")
    for pid, before, now in zip(watched, early, late, strict=True):
        descriptors, mappings, threads, kib = map(operator.sub, now, before)
        assert descriptors == mappings == 0 and kib <= 256
        # The launcher's pool keeps as many threads as have ever had errands at the same time.
        assert threads <= (ERRANDS_AT_ONCE - 1 if pid == job.pid else 0)
    end_unbroken(run, job)
