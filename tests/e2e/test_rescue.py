"""When a worker fails, a survivor saves the last finished step, and never anything else."""

import os
import signal

import pytest

from e2e.saved_runs import FAULTY_DISK, resumes


@pytest.mark.threads
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    ("point", "saved"), [("compute", 8), ("sync", 8), ("update", 9), ("boundary", 9)]
)
def test_a_kill_in_any_phase_costs_at_most_the_step_in_flight(run, point, saved, rank):
    job = run.start(f"at={point}:{rank}:9:kill", "state=bytes", n=3)
    run.ends_unbroken(job, "state=bytes")
    assert f"a survivor saved step {saved}" in job.err
    assert run.commits() == [(saved, "rescue"), (26, "final")]
    assert resumes(job) == [saved]


@pytest.mark.parametrize(("step", "kind"), [(10, "regular"), (26, "final")])
def test_the_rescue_of_a_save_that_was_due_is_kept_in_its_place(run, step, kind):
    job = run.start(f"at=save:0:{step}:kill", "state=bytes", checkpoint__every_steps=10)
    run.ends_unbroken(job, "state=bytes")
    assert f"a survivor saved step {step}" in job.err
    assert (step, kind) in run.commits()
    assert run.steps() == [10, 20, 26]


def test_a_worker_without_micro_batches_can_rescue(run):
    kills = [f"at=sync:{rank}:9:kill" for rank in range(4)]
    job = run.start("at=sync:*:9:hold", *kills, n=5)
    run.await_hold(job, 9, *range(5))
    run.release(9)
    run.ends_unbroken(job)
    assert run.commits()[0] == (8, "rescue")


def test_a_rescue_holds_the_metrics_that_rank_0_had_not_written(run):
    run.stop_at(4)
    durable = run.metrics()
    (run.folder / "faulty").touch()
    script = ["fault=ENOSPC", "on=write", "match=metrics.jsonl", "at=compute:0:9:kill"]
    job = run.start(*script, program=FAULTY_DISK, supervisor__max_restarts=0)
    job.finish(137)
    assert run.manifest(8)["metrics"]["length"] == len(durable)
    run.ends_unbroken(run.start())


def test_the_step_is_rescued_after_a_hang(run):
    job = run.start("at=compute:1:9:hold", n=3, supervisor__hang_timeout=3)
    run.ends_unbroken(job)
    assert run.events("failure")[0]["cause"] == "hang"
    assert run.commits()[0] == (8, "rescue")


def test_another_survivor_rescues_when_the_rescuer_dies(run):
    kills = ["at=compute:2:9:kill", "at=save:0:9:kill"]
    job = run.start("at=compute:*:9:hold", *kills, "state=bytes", n=3)
    run.await_hold(job, 9, 0, 1, 2)
    run.release(9)
    run.ends_unbroken(job, "state=bytes")
    assert (run.folder / "kill-0-9").exists()
    assert run.commits() == [(8, "rescue"), (26, "final")]


def test_a_survivor_that_is_stuck_does_not_prevent_the_rescue(run):
    job = run.start("at=compute:0:9:hold", "at=compute:1:9:hold", n=3, supervisor__grace=3)
    run.await_hold(job, 9, 0, 1)
    os.kill(job.workers()[1], signal.SIGKILL)
    run.ends_unbroken(job)
    assert "the grace of 3 s ran out, so rank 0 got SIGKILL" in job.err
    assert resumes(job) == [8]


def test_a_survivor_finishes_its_update_before_it_rescues(run):
    job = run.start("at=update:*:9:hold")
    run.await_hold(job, 9, 0, 1)
    os.kill(job.workers()[0], signal.SIGKILL)
    job.says("has failed; waiting")
    assert not run.checkpoints.exists()
    run.release(9)
    run.ends_unbroken(job)
    assert resumes(job) == [9]


def test_a_half_applied_update_is_never_saved(run):
    run.stop_at(4)
    job = run.start("at=update:1:9:kill", "barrier=9", n=3)
    run.ends_unbroken(job)
    assert "an update may be half applied; the last checkpoint is step 4" in job.err
    assert resumes(job) == [4, 4]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("worker", "is per worker"),
        ("worker_bytes", "is per worker"),
        ("forward", "changes in the forward pass"),
    ],
)
def test_state_that_a_survivor_lacks_rules_a_rescue_out_aloud(run, kind, reason):
    job = run.start("at=compute:1:9:kill", f"state={kind}", checkpoint__every_steps=5)
    run.ends_unbroken(job, f"state={kind}", n=2)
    assert f'no rescue, because "extra" {reason}; the last checkpoint is step 5' in job.err
    assert resumes(job) == [5]


def test_with_no_survivor_the_last_commit_is_used_aloud(run):
    run.stop_at(4)
    job = run.start("at=compute:0:9:kill", n=1)
    run.ends_unbroken(job)
    assert "no worker was left to make one; the last checkpoint is step 4" in job.err


def test_the_step_is_rescued_even_if_no_restart_follows(run):
    run.start("at=sync:0:9:kill", supervisor__max_restarts=0).finish(137)
    run.ends_unbroken(job := run.start(n=3))
    assert resumes(job) == [8]


@pytest.mark.parametrize("count", [1, 2])
def test_a_stop_whose_step_outlasts_half_the_grace_is_rescued(run, count):
    """The step has so many slow micro-batches that it would never end within the grace."""
    shape = {"training__micro_batch": 1, "training__global_batch": 10000, "training__steps": 3}
    script = ["samples=10000", "size=4"]
    job = run.start(*script, "at=compute:*:3:crawl", n=count, supervisor__grace=6, **shape)
    job.until(lambda: (run.folder / "crawl-0-3").exists(), "the slow step")
    job.send(signal.SIGTERM)
    job.finish(143)
    assert run.commits() == [(2, "rescue")]
    assert "ran out" not in job.err
    run.ends_unbroken(run.start(*script, **shape), *script, **shape)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_during_the_save_of_a_stop_still_leaves_that_step(run, rank):
    job = run.start("at=boundary:0:6:stop", "at=save:0:6:hold", "state=bytes")
    run.await_hold(job, 6, 0)
    os.kill(job.workers()[rank], signal.SIGKILL)
    run.release(6)
    job.finish(None)
    assert run.steps() == [6]
    assert len(run.events("start")) == 1
    run.ends_unbroken(run.start("state=bytes"), "state=bytes")


def test_state_that_was_changed_after_the_boundary_is_not_rescued(run):
    """Rank 1 is held until rank 0 has meddled, since an earlier death leaves a state to rescue."""
    script = ["at=compute:0:9:meddle", "at=sync:*:9:hold", "at=sync:1:9:kill"]
    job = run.start(*script, checkpoint__every_steps=5)
    run.await_hold(job, 9, 0, 1)
    run.release(9)
    run.ends_unbroken(job)
    assert 'no rescue, because "weights" has changed since accel_next_step' in job.err
    assert resumes(job) == [5]


def test_crashes_do_not_put_off_the_save_by_the_clock(run):
    """Each rescue counts for at least a second."""
    kills = [f"at=compute:1:{step}:kill" for step in (3, 6, 9, 12)]
    run.ends_unbroken(run.start(*kills, checkpoint__every_time=3))
    assert "regular" in [kind for _, kind in run.commits()]


def test_a_crash_while_saving_for_a_stop_is_reported_as_one(run):
    job = run.start("at=compute:0:6:hold", "at=save:0:6:crash", "state=bytes", n=1)
    run.await_hold(job, 6, 0)
    job.send(signal.SIGTERM)
    job.says("stopping")
    run.release(6)
    assert "was killed by SIGSEGV" in job.finish(139).err
