"""No deadline of the launcher's kills a save that is moving, and a long one shows its progress."""

import re
import signal

import pytest

from e2e.saved_runs import FAULTY_DISK, resumes

# Rank 0 stays in the callback that saves a state of bytes, until step 6 is released.
HELD_SAVE = ("state=bytes", "at=save:0:6:hold")
EXTENDED = r"the grace of 0.3 s is extended while a save goes on; a second Ctrl-C, or SIGQUIT, cuts"


def stop_in_a_held_save(run, number=signal.SIGTERM, **values):
    values = {"checkpoint__every_steps": 6, "supervisor__grace": 0.3, **values}
    job = run.start(*HELD_SAVE, **values)
    run.await_hold(job, 6, 0)
    job.send(number)
    return job


def test_accel_ctl_stop_waits_for_a_save_that_outlasts_the_grace(run, ctl):
    (run.folder / "faulty").touch()
    script = ["fault=hold", "on=fsync", "at=compute:0:6:hold"]
    job = run.start(*script, program=FAULTY_DISK, supervisor__grace=2)
    run.await_hold(job, 6, 0)
    stopping = ctl("stop", "run")
    job.says("stopping")
    run.release(6)
    job.says("the grace of 2 s is extended")
    (run.folder / "faulty").unlink()
    stopping.finish()
    assert job.finish(143).err.count("is extended") == 1
    assert "SIGKILL" not in job.err
    run.is_saved_at(run.latest())


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGQUIT])
def test_a_second_interrupt_or_a_quit_cuts_the_save_short(run, second):
    job = stop_in_a_held_save(run, signal.SIGINT)
    job.says(EXTENDED)
    job.send(second)
    job.finish(130)
    assert run.commits() == []


def test_a_save_that_stands_still_is_killed_and_that_is_said(run):
    job = stop_in_a_held_save(run, supervisor__hang_timeout=3).finish(143)
    assert re.search(EXTENDED, job.err)
    assert "a save stood still for over 3 s, so ranks 0-1 got SIGKILL" in job.err
    assert "ran out" not in job.err


def test_a_rescue_may_outlast_the_grace(run):
    (run.folder / "faulty").touch()
    script = ["fault=hold", "on=fsync", "at=compute:1:6:kill"]
    job = run.start(*script, program=FAULTY_DISK, supervisor__grace=1)
    job.says("the grace of 1 s is extended")
    (run.folder / "faulty").unlink()
    run.ends_unbroken(job)
    assert resumes(job) == [5]


def test_a_worker_that_has_written_its_rescue_is_no_longer_spared(run):
    """It is held as it closes its run, with its link open and still in the phase of its save."""
    (run.folder / "faulty").touch()
    script = ["handlers=1", "fault=hold", "on=close", "match=accel-arena", "at=compute:1:7:kill"]
    job = run.start(*script, program=FAULTY_DISK, supervisor__grace=1)
    run.ends_unbroken(job)
    assert "the grace of 1 s ran out, so rank 0 got SIGKILL" in job.err
    assert resumes(job) == [6]


def test_a_long_save_shows_its_progress(run):
    (run.folder / "faulty").touch()
    script = ["fault=hold", "on=write", "size=400000", "at=boundary:0:2:stop"]
    job = run.start(*script, program=FAULTY_DISK, supervisor__grace=1)
    job.says(r"(?m)^accel-launch: saving: [\d.]+ \w*B of 3.1 MiB$")
    (run.folder / "faulty").unlink()
    job.finish()
    assert run.commits() == [(2, "stop")]
