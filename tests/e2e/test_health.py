"""Stalls and hangs: who is named, and what does not count.

A timeout that must fire is short. Where one must not, the worker itself outlasts it."""

import os
import re
import signal

import pytest

from e2e.scripted import events, go, pids, script, summary
from harness import TRAIN, process_state, settings, worker

TIMEOUT = ("--hang-timeout", 2)
OUTLAST_S = 2.6


@pytest.mark.parametrize(
    ("act", "state", "frame"),
    [
        ("sleep", "", "sleep_for_ever"),
        ("spin", "", "spin_for_ever"),
        ("stop", "stopped ", "main"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(launch, act, state, frame):
    flags = ("-n", 4, "--run-dir", "run", "--max-restarts", 0, *TIMEOUT)
    job = launch(*flags, worker("unruly"), f"act={act}", "rank=2").finish(124)
    stall = rf'has been {state}in "compute" for [\d.]+ s at step 5; ranks 0-1,3 wait for it'
    text = summary(job)
    assert re.match(rf"root cause: a hang: rank 2 {stall}\n", text)
    assert "a survivor saved step 4" in text
    (failure,) = events(job, "failure")
    assert (failure["cause"], failure["rank"], failure["step"]) == ("hang", 2, 5)
    culprit, *peers = failure["stacks"]
    assert culprit["ranks"] == "2"
    assert re.search(rf"(?m)^{frame} at unruly.c:\d+$", culprit["text"])
    assert [group["ranks"] for group in peers] == ["0-1,3"]
    assert "accel_sync at" in peers[0]["text"]


@pytest.mark.heavy
def test_a_stopped_trainer_is_named_and_the_run_ends_with_the_unbroken_digest(launch):
    # Little data, so that loading it is no hang; many steps, so that the stop falls among them.
    length = settings(training__epochs=50, checkpoint__every_steps=100)
    trainer = (*length, TRAIN, "--samples", 4000, "--hidden", 32)
    unbroken = launch(*trainer).finish(0).digest
    job = launch("-n", 4, "--run-dir", "run", *TIMEOUT, *trainer)
    job.until(lambda: events(job, "checkpoint"))
    os.kill(job.workers()[2], signal.SIGSTOP)
    assert re.match(r"root cause: a hang: rank 2 has been stopped", summary(job.finish(0)))
    assert job.digest == unbroken


def test_a_stall_draws_a_warning_and_no_kill_under_the_default_timeout(launch):
    job = launch("-n", 3, worker("unruly"), "act=wait")
    job.says(r'rank 1 .* in "compute" .* step 5; ranks 0,2 wait for it; at 10 min it counts as a')
    assert "root cause" not in go(job).finish(0).err


def test_declared_long_work_is_no_hang(launch):
    job = launch("-n", 2, *TIMEOUT, worker("unruly"), "act=work", f"ms={OUTLAST_S * 1000:.0f}")
    assert "root cause" not in job.finish(0).err


def test_long_work_that_overruns_its_time_is_a_hang(launch):
    job = launch("-n", 2, "--max-restarts", 0, *TIMEOUT, worker("unruly"), "act=overrun")
    assert summary(job.finish(124)).startswith("root cause: a hang: rank 1 has been")


def test_silence_is_a_hang_only_with_a_timeout(launch):
    patient = launch("-n", 2, *script("ready()"))
    pids(patient, "ready", 2)
    text = summary(launch("-n", 2, *TIMEOUT, worker("bystander"), "hang").finish(124))
    assert text.startswith("root cause: a hang: ranks 0-1 have been silent for ")
    assert re.search(r"stack of ranks 0-1, .*(\n.*)+\n    sleep_for_ever at bystander.c:\d+", text)
    assert go(patient).finish(0).err == ""


def test_a_python_hang_shows_python_s_frames(launch):
    body = """
        def fetch_batch():
            print("fetching")
            time.sleep(3600)
        fetch_batch()
    """
    job = launch("-n", 2, *TIMEOUT, *script(body)).finish(124)
    assert "sent SIGABRT to make Python print its stack" in job.err
    assert re.search(r"stack of ranks 0-1, .*(\n.*)+line 5 in fetch_batch\n", summary(job))


@pytest.mark.parametrize(
    ("flags", "wrapper"),
    [((), ()), (("--hang-timeout", "1h"), ("sh", "-c", '"$@"; exit $?', "sh"))],
    ids=["bare", "behind a shell"],
)
def test_a_stopped_process_is_reported_even_while_the_others_go_on(launch, flags, wrapper):
    body = """
        note(f"ready.{RANK}", os.getpid())
        while not os.path.exists("go"):
            print("step")
            time.sleep(0.02)
    """
    job = launch("-n", 2, *flags, *wrapper, *script(body))
    sleeper = pids(job, "ready", 2)[1]
    os.kill(sleeper, signal.SIGSTOP)
    job.says(r"rank 1 .* is stopped.*; the job waits until it is sent SIGCONT")
    os.kill(sleeper, signal.SIGCONT)
    assert go(job).finish(0).err.count("is stopped") == 1


def test_a_traced_worker_pauses_the_timeout_until_the_tracer_leaves(launch):
    body = f"""
        import ctypes
        libc, traced = ctypes.CDLL(None), os.getpid()
        libc.prctl(0x59616D61, ctypes.c_long(-1))  # PR_SET_PTRACER: anybody
        if os.fork() == 0:
            assert libc.ptrace(0x4206, traced, None, None) == 0  # PTRACE_SEIZE
            time.sleep({OUTLAST_S})
            print("leaving")
            os._exit(0)
        idle()
    """
    assert launch(*TIMEOUT, *script(body)).finish(124).out == "leaving\n"


def test_a_debugger_s_prompt_pauses_the_timeout(launch):
    job = launch(*TIMEOUT, *script(f"write(b'(Pdb) '); time.sleep({OUTLAST_S})"))
    assert "root cause" not in job.finish(0).err


def test_it_no_longer_does_once_training_has_gone_on(run):
    wrapper = ["sh", "-c", 'printf "(Pdb) "; exec "$@"', "sh"]
    script = ["compute=20", "at=compute:0:25:hold"]
    limits = {"supervisor__hang_timeout": 2, "supervisor__max_restarts": 0}
    run.start(*script, n=1, wrapper=wrapper, **limits).finish(124)


def test_time_spent_suspended_is_no_hang(launch):
    # In a group of its own but our session: the kernel would not suspend an orphaned group.
    group = {"start_new_session": False, "preexec_fn": os.setpgrp}
    job = launch(*TIMEOUT, *script("ready(); time.sleep(0.3)"), **group)
    everyone = [*pids(job, "ready", 1), job.pid]
    job.send(signal.SIGTSTP)
    job.until(lambda: all(process_state(pid) == "T" for pid in everyone))
    launch(*TIMEOUT, worker("bystander"), "hang").finish(124)  # so the same timeout has passed
    go(job).send(signal.SIGCONT)
    assert "root cause" not in job.finish(0).err
