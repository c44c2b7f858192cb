"""Checkpoints that are changed behind a job's back, and file systems that lack something."""

import os
import resource
import shutil

import pytest

from e2e.saved_runs import FAULTY_DISK, MISHAP, SHARDED, resumes
from e2e.test_resume import flip_a_bit, refusal
from harness import found

HOLD = "at=compute:*:7:hold"


def test_a_link_to_checkpoints_that_are_not_there_does_not_begin_the_run_again(run):
    scratch = run.folder / "scratch"
    scratch.mkdir()
    run.path.mkdir()
    run.checkpoints.symlink_to(scratch)
    run.stop_at(5)
    scratch.rename(run.folder / "unmounted")
    assert f"is a link to {scratch}, which does not exist" in refusal(run, 1)
    (run.folder / "unmounted").rename(scratch)
    run.ends_unbroken(run.start())


@pytest.mark.parametrize(
    ("lacking", "words"), [("fsync", "cannot write"), ("rename", "cannot rename")]
)
def test_a_run_that_could_never_be_saved_takes_no_step(run, lacking, words):
    job = run.start(f"lacks={lacking}", "trace=1", program=FAULTY_DISK).finish(1)
    assert f"the run could not be saved: {words}" in job.err
    assert run.trace_size() == 0
    assert not run.checkpoints.exists()


def test_a_restart_on_such_a_disk_warns_and_goes_on(run):
    wrapper = ["sh", "-c", 'test -e kill-1-5 && exec "$@" lacks=fsync; exec "$@"', "-"]
    job = run.start("at=compute:1:5:kill", HOLD, program=FAULTY_DISK, wrapper=wrapper)
    run.await_hold(job, 7, 0, 1)
    job.says("the run could not be saved: cannot write")


def test_a_finished_run_is_opened_although_nothing_can_be_written(run):
    digest = run.start().finish().digest
    assert run.start("lacks=fsync", program=FAULTY_DISK).finish().digest == digest


def test_a_limit_on_file_size_that_a_part_would_pass_is_found_at_the_start(run, start):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))

    env = {"ACCEL_LAUNCH_RUN_DIR": str(run.path)}
    job = start(MISHAP, "size=10", "teacher=3000000", env=env, preexec_fn=limit).finish(1)
    assert "a checkpoint has a file of 11.4 MiB, but the limit (ulimit -f) is 8" in job.err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_a_disk_that_is_too_small_is_found_at_the_start(run):
    run.checkpoints.mkdir(parents=True)
    mount = f'mount -t tmpfs -o size=1m none {run.checkpoints} && exec "$@"'
    job = run.start("size=300000", n=1, wrapper=["unshare", "-m", "sh", "-c", mount, "-"]).finish(1)
    assert "the run could not be saved: a checkpoint needs 2.3 MiB, but" in job.err


def test_without_symbolic_links_a_run_says_so_once_and_resumes(run):
    job = run.stop_at(9, "lacks=symlink", program=FAULTY_DISK, checkpoint__every_steps=2)
    assert job.err.count("resuming does not need it") == 1
    job = run.start("lacks=symlink", program=FAULTY_DISK)
    run.ends_unbroken(job)
    assert resumes(job) == [9]


def test_without_them_a_checkpoint_whose_replacing_was_cut_short_is_put_back(run):
    run.stop_at(9, "lacks=symlink", program=FAULTY_DISK)
    (run.checkpoints / "step-9").rename(run.checkpoints / "step-9.old-1")
    (run.checkpoints / ".accel-writing-0123456789abcdef").mkdir()
    job = run.start()
    run.ends_unbroken(job)
    assert resumes(job) == [9]


def test_checkpoints_that_are_removed_in_mid_run_are_missed_and_saving_goes_on(run):
    run.stop_at(4)
    job = run.start(HOLD)
    run.await_hold(job, 7, 0, 1)
    shutil.rmtree(run.checkpoints)
    run.release(7)
    run.ends_unbroken(job)
    assert "checkpoints has gone, with every checkpoint in it" in job.err
    assert run.steps() == [26]


def test_a_restart_does_not_begin_again_when_the_jobs_checkpoints_have_gone(run):
    run.stop_at(4)
    job = run.start(HOLD, "at=compute:*:7:kill")
    run.await_hold(job, 7, 0, 1)
    shutil.rmtree(run.checkpoints)
    run.release(7)
    assert "this job had saved step 4, but every checkpoint has gone" in job.finish(1).err
    assert run.steps_in_metrics()[:4] == [1, 2, 3, 4]


def test_a_sharded_run_saves_into_its_folder_after_that_has_been_moved(run):
    job = run.start("pieces=5", HOLD, n=3, checkpoint__every_steps=10, **SHARDED)
    run.await_hold(job, 7, 0, 1, 2)
    before = run.path
    run.path = before.rename(run.folder / "moved")
    run.checkpoints = run.path / "checkpoints"
    run.release(7)
    run.ends_unbroken(job, "pieces=5")
    assert run.steps() == [10, 20, 26]
    assert not before.exists()


@pytest.mark.parametrize(
    ("values", "victim", "match"),
    [({}, 0, "model.s"), ({}, 0, "manifest.json"), (SHARDED, 2, "optimizer-")],
    ids=["first_part", "manifest", "shard"],
)
def test_a_save_follows_a_folder_that_is_moved_while_it_is_written(run, values, victim, match):
    (run.folder / "faulty").touch()
    script = ["pieces=5", "fault=hold", "on=fsync", f"victim={victim}", f"match={match}"]
    job = run.start(*script, n=3, program=FAULTY_DISK, checkpoint__keep_every=10, **values)
    operations = run.folder / "operations"
    job.until(lambda: operations.exists() and "fsync" in operations.read_text(), "the save")
    # Ranks that are not held could be just between two file operations, so they finish first.
    job.until(lambda: len(found(run.checkpoints, "*/rank-*.receipt")) == victim, "receipts")
    run.path = run.path.rename(run.folder / "moved")
    run.checkpoints = run.path / "checkpoints"
    (run.folder / "faulty").unlink()
    run.ends_unbroken(job, "pieces=5")
    assert run.steps() == [10, 20, 26]


def test_a_run_whose_folder_is_removed_fails_at_its_next_save(run):
    job = run.start(HOLD, "trace=1", n=1, checkpoint__every_steps=10)
    run.await_hold(job, 7, 0)
    shutil.rmtree(run.path)
    run.release(7)
    assert "has been removed" in job.finish(1).err
    assert run.trace_size() <= 10
    assert not run.path.exists()


def test_a_part_that_is_removed_before_the_commit_fails_the_save(run):
    (run.folder / "faulty").touch()
    script = ["pieces=5", "fault=hold", "on=fsync", "victim=2", "at=boundary:0:5:stop"]
    job = run.start(*script, n=3, program=FAULTY_DISK, **SHARDED)
    part = job.until(lambda: found(run.checkpoints, ".*/optimizer-00003.*"), "the part")
    part[0].unlink()
    (run.folder / "faulty").unlink()
    assert "optimizer-00003.safetensors was written, but now: No such file" in job.finish(1).err
    assert run.names() == []


def leave_aside(run, step):
    aside = run.checkpoints / f"aside-attempt-0-step-{step}-rank-1"
    return shutil.copytree(run.checkpoints / f"step-{step}", aside)


def test_a_rescue_that_was_half_removed_goes_without_an_alarm(run):
    run.stop_at(5)
    (leave_aside(run, 5) / "manifest.json").unlink()
    assert "damaged" not in run.stop_at(6).err
    assert run.names() == ["latest", "step-5", "step-6"]


def test_a_damaged_rescue_is_reported_once_and_kept(run):
    run.stop_at(6, checkpoint__every_steps=5)
    aside = leave_aside(run, 6)
    shutil.rmtree(run.checkpoints / "step-6")
    flip_a_bit(aside / "model.safetensors")
    assert "is damaged" in run.stop_at(7).err
    assert "is damaged" not in run.stop_at(8).err
    assert f"{aside.name}.damaged-1" in run.names()


def test_a_late_rescue_is_not_adopted_once_the_metrics_have_been_rewound(run):
    every = {"checkpoint__every_steps": 5, "checkpoint__keep": 9}
    run.stop_at(20, **every)
    late = (run.checkpoints / "step-20").rename(run.folder / "late")
    for step in (10, 15):
        shutil.rmtree(run.checkpoints / f"step-{step}")
    run.start("at=compute:0:6:kill", n=1, supervisor__max_restarts=0).finish(137)
    late.rename(run.checkpoints / "aside-attempt-0-step-20-rank-1")
    job = run.start()
    run.ends_unbroken(job)
    assert "adopted" not in job.err
