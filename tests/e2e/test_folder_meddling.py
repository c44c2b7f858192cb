"""The run folder and the files in it are moved, removed or edited while the job runs."""

import json
import os
import re
import shutil
import signal

import pytest

from e2e.saved_runs import Run, resumes
from e2e.scripted import go, pids, script
from harness import json_lines, preloading

WAITS = "note(f'ready.{RANK}', os.getpid()); wait_for('go')"
FAILS_ONCE = f"if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': {WAITS}; os._exit(3)"


def hold_at(run, step, *script, **values):
    job = run.start(f"at=compute:0:{step}:hold", *script, **values)
    job.until(lambda: run.steps_in_metrics() == list(range(1, step)), "the finished steps' lines")
    return job


def move(run):
    moved = Run(run.launch, run.folder, "moved")
    run.path.rename(moved.path)
    return moved


def test_a_restart_goes_on_in_the_moved_folder(run, ctl):
    run.stop_at(4)
    job = run.start("at=compute:0:6:hold", "at=sync:0:6:kill", "at=boundary:0:9:stop", n=1)
    run.await_hold(job, 6, 0)
    moved = move(run)
    assert json.loads(ctl("status", "--json", "moved").finish().out)["state"] == "running"
    assert "is in use by pid" in moved.start().finish(2).err
    run.release(6)
    job.finish()
    assert not run.path.exists()
    assert job.err.count(f"the run folder {run.path} has been moved to {moved.path};") == 1
    assert f"each rank's output is in {moved.path}/logs/attempt-1\n" in job.err
    assert sorted(os.listdir(moved.path / "logs")) == ["attempt-0", "attempt-1", "attempt-2"]
    moved.is_saved_at(9)

    again = run.launch(*re.search(r"to resume, run:\n +\S+ (.*)", job.err)[1].split())
    moved.ends_unbroken(again)
    assert resumes(again) == [9]
    assert not run.path.exists()


def test_logs_that_were_named_inside_the_folder_move_with_it(run):
    flags = ["--run-dir", "run", "--log-dir", "run/output", "--max-restarts", 1]
    job = run.launch(*flags, *script(FAILS_ONCE))
    pids(job, "ready", 1)
    moved = move(run)
    go(job).finish()
    assert sorted(os.listdir(moved.path / "output")) == ["attempt-0", "attempt-1"]
    assert not run.path.exists()


def test_every_machine_follows_the_folder_and_one_says_so(run, meeting):
    arguments = ["--run-dir", run.path, "--max-restarts", 1, *script(FAILS_ONCE)]
    jobs = [meeting.node(2, *arguments, rank=rank) for rank in (0, 1)]
    pids(jobs[0], "ready", 2)
    moved = move(run)
    go(jobs[0])
    assert [job.finish().err.count("has been moved") for job in jobs] == [1, 1]
    assert len(list(moved.path.glob("logs/attempt-1/rank-[01].err"))) == 2
    assert not run.path.exists()


def test_no_attempt_follows_the_removal_of_the_folder(run):
    run.stop_at(4)
    job = run.start("at=compute:0:6:hold", "at=sync:0:6:kill", n=1)
    run.await_hold(job, 6, 0)
    shutil.rmtree(run.path)
    run.release(6)
    job.finish(137)
    assert job.err.count(f"the run folder {run.path} has been removed, with all that") == 1
    assert job.err.endswith(f"cannot be resumed, since its folder {run.path} has been removed\n")
    assert "restart 1" not in job.err
    assert "to resume" not in job.err
    assert not run.path.exists()


SLOW_SERVER = """
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
int mkdir(const char *path, mode_t mode) { usleep(50000); return mkdirat(AT_FDCWD, path, mode); }
"""


def test_a_program_may_remove_the_folder_however_soon_it_is_done_with_it(launch, tmp_path):
    """The launcher has made all its files by then, so it is not in the way and puts none back."""
    env = preloading(SLOW_SERVER, tmp_path / "slow.so")
    job = launch("--run-dir", "run", "rm", "-rv", "run", env=env).finish(0)
    assert "run/logs/attempt-0/rank-0.err" in job.out
    assert not (tmp_path / "run").exists()


def test_without_its_lock_file_a_job_is_still_seen_and_alone(run, ctl):
    run.stop_at(2)
    job = hold_at(run, 6)
    job.send(signal.SIGSTOP)  # so that it cannot put the file back
    (run.path / "accel.lock").unlink()
    assert "is in use by another job" in run.start().finish(2).err
    stopping = ctl("stop", "run")
    stopping.until(lambda: list(run.path.glob("control/*.ask")), "the request")
    job.send(signal.SIGCONT)
    job.says("stopping")
    run.release(6)
    stopping.finish()


def test_the_launcher_puts_its_files_back(run, ctl):
    job = hold_at(run, 6)
    shutil.rmtree(run.path / "control")
    for name in ("accel.lock", "events.jsonl", "timings.jsonl"):
        (run.path / name).unlink()
    job.says("events.jsonl has been removed or replaced")
    job.says("timings.jsonl has been removed or replaced")
    assert f"is in use by pid {job.pid} " in run.start().finish(2).err
    assert json.loads(ctl("status", "--json", "run").finish().out)["step"] == 5
    run.release(6)
    run.ends_unbroken(job)
    assert [event["status"] for event in run.events("verdict")] == [0]
    assert json_lines(run.path / "timings.jsonl")[-1]["last"]


def remove(path, _):
    path.unlink()
    return b""


def empty(path, _):
    os.truncate(path, 0)
    return b""


def cut_in_a_line(path, lines):
    os.truncate(path, len(lines[0]) + 4)
    return lines[0] + lines[1][:4] + b"\n"


def save_from_an_editor(path, lines):
    """It has dropped the first line, and the newline at the end."""
    path.with_name("draft").write_bytes(b"".join(lines[1:]).rstrip())
    path.with_name("draft").replace(path)
    return b"".join(lines[1:])


def test_a_line_that_somebody_appends_repeats_no_step(run):
    """The steps are written four times a second but synced once, so most are still pending."""
    lines = run.unbroken().metrics().splitlines(keepends=True)
    job = run.start("at=compute:0:6:hold", "at=boundary:0:9:stop")
    run.await_hold(job, 6, 0)
    job.until(lambda: run.metrics() == b"".join(lines[:5]), "five lines")
    with (run.path / "metrics.jsonl").open("ab") as metrics:
        metrics.write(b"a note\n")
    run.release(6)
    job.finish()
    assert "metrics.jsonl" not in run.start().finish().err
    assert run.metrics() == b"".join([*lines[:5], b"a note\n", *lines[5:]])


@pytest.mark.threads
@pytest.mark.parametrize("meddle", [remove, empty, cut_in_a_line, save_from_an_editor])
def test_metrics_go_on_in_the_file_that_is_there_and_a_resume_keeps_it(run, meddle):
    lines = run.unbroken().metrics().splitlines(keepends=True)
    run.stop_at(5)  # so that these five lines are no longer held in memory
    job = run.start("at=compute:0:6:hold", "at=boundary:0:9:stop")
    run.await_hold(job, 6, 0)
    left = meddle(run.path / "metrics.jsonl", lines[:5])
    run.release(6)
    assert len(re.findall(r"metrics.jsonl has been .* after step 5\n", job.finish().err)) == 1
    assert run.metrics() == left + b"".join(lines[5:9])
    assert "metrics.jsonl" not in run.start().finish().err
    assert run.metrics() == left + b"".join(lines[5:])


@pytest.mark.parametrize("meddle", [remove, empty])
def test_tensorboard_gets_a_new_file(run, meddle):
    job = hold_at(run, 6, metrics__tensorboard="on")
    (first,) = (run.path / "tensorboard").iterdir()
    job.until(lambda: first.read_bytes().count(b"grad_norm") == 5, "the finished steps' events")
    meddle(first, None)
    run.release(6)
    assert "the steps after 5 go to a new one" in job.finish().err
    (second,) = [path for path in first.parent.iterdir() if path.stat().st_size]
    assert second.read_bytes().count(b"grad_norm") == 21


def test_a_run_that_begins_again_says_so(run):
    assert "begins again" not in run.stop_at(5).err
    shutil.rmtree(run.checkpoints)
    said = "no checkpoint was found there, so the run begins again at step 1"
    assert said in run.start().finish().err


def start_slowly_under_slurm(run, ctl):
    """In a batch job whose scontrol only leaves the file "requeued"."""
    scontrol = run.folder / "scontrol"
    scontrol.write_text("#!/bin/sh\ntouch requeued\n")
    scontrol.chmod(0o755)
    env = {"SLURM_JOB_ID": "5", "PATH": f"{run.folder}:{os.environ['PATH']}"}
    job = run.launch("--run-dir", run.path, "-n", 1, "sleep", 600, env=env)
    # A signal is passed on only once the launcher has learnt the worker's pid.
    job.until(lambda: re.search(r'"pid":[1-9]', ctl("status", "--json", "run").finish(None).out))
    return job


def test_a_job_that_is_to_resume_is_known_without_the_link_to_its_checkpoint(run, ctl):
    """Slurm's warning kills a program that has yet to open its run, which is then requeued."""
    run.stop_at(4)
    (run.checkpoints / "latest").unlink()
    job = start_slowly_under_slurm(run, ctl)
    job.send(signal.SIGUSR1)
    job.finish(75)
    assert (run.folder / "requeued").exists()


def test_a_job_whose_folder_has_moved_is_not_requeued_to_begin_again(run, ctl):
    run.stop_at(4)
    job = start_slowly_under_slurm(run, ctl)
    moved = move(run)
    job.send(signal.SIGUSR1)
    assert f"submit it with --run-dir {moved.path}\n" in job.finish(75).err
    assert not (run.folder / "requeued").exists()
