"""The copy that a background save needs takes memory only while a save is near."""

import signal
from pathlib import Path

import pytest

from e2e.saved_runs import ENDLESS

FLOATS = 1_000_000
# Two workers with one micro-batch each keep two gradients in the arena. A staged copy is one more.
GRADIENTS, STAGED = 2.5 * 4 * FLOATS, 3 * 4 * FLOATS


def start(run, *script, **values):
    batches = {"training__micro_batch": 1, "training__global_batch": 2, "training__steps": ENDLESS}
    job = run.start(f"size={FLOATS}", "at=compute:*:3:hold", *script, **batches, **values)
    run.await_hold(job, 3, 0, 1)
    files = Path(f"/proc/{job.workers()[0]}/fd").iterdir()
    arena = next(path for path in files if "accel-arena" in str(path.resolve()))
    return job, lambda: 512 * arena.stat().st_blocks


@pytest.mark.threads
def test_it_is_made_ready_ahead_of_a_save_that_is_due(run):
    job, used = start(run, checkpoint__every_steps=3)
    job.until(lambda: used() >= STAGED, "the memory")
    assert run.commits() == []


@pytest.mark.heavy
def test_it_is_not_taken_for_a_distant_save_and_is_given_back_after_one(run):
    job, used = start(run, "compute=100")
    assert used() < GRADIENTS
    job.send(signal.SIGUSR1)
    run.release(3)
    job.until(run.commits, "the save")
    assert used() >= STAGED
    job.until(lambda: used() < GRADIENTS, "the memory's return")
