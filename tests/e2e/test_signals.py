"""Signals sent to the launcher of any program."""

import os
import signal
import subprocess

import pytest

from e2e.scripted import (
    ENDLESS_GRACE,
    go,
    is_blocked_writing,
    notes,
    pids,
    script,
    signals_seen,
    survivors,
)
from harness import process_state

STUBBORN = script("count_signals(signal.SIGINT, signal.SIGTERM); ready()")
SLOW_SAVE = """
    def save(number, _):
        note(f"saving.{RANK}", number)
        time.sleep(%f)
        note(f"saved.{RANK}")
        os._exit(0)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    ready()
"""


@pytest.mark.parametrize(
    ("sent", "passed"),
    [(signal.SIGTERM,) * 2, (signal.SIGINT,) * 2, (signal.SIGHUP, signal.SIGTERM)],
)
def test_a_stop_signal_lets_a_save_finish_within_the_grace(launch, sent, passed):
    job = launch("-n", 2, *ENDLESS_GRACE, *script(SLOW_SAVE % 0.3))
    pids(job, "ready", 2)
    job.send(sent)
    job.finish(128 + sent)
    assert notes(job, "saving", 2) == [str(int(passed))] * 2
    notes(job, "saved", 2)
    assert "root cause" not in job.err
    assert "ran out" not in job.err


def test_a_grace_of_5_s_lets_a_save_of_3_s_finish(launch):
    job = launch("-n", 2, "--grace", 5, *script(SLOW_SAVE % 3))
    pids(job, "ready", 2)
    job.send(signal.SIGTERM)
    notes(job.finish(143), "saved", 2)


def test_a_save_longer_than_the_grace_is_killed_and_that_is_said(launch):
    job = launch("-n", 2, "--grace", 1, *script(SLOW_SAVE % 3600))
    workers = pids(job, "ready", 2)
    job.send(signal.SIGTERM)
    assert "the grace of 1 s ran out, so ranks 0-1 got SIGKILL" in job.finish(143).err
    assert not survivors(workers)


def test_a_program_behind_a_shell_gets_the_stop_and_its_time_to_save(launch):
    job = launch("-n", 2, *ENDLESS_GRACE, "sh", "-c", '"$@"; :', "sh", *script(SLOW_SAVE % 0.5))
    pids(job, "ready", 2)
    job.send(signal.SIGTERM)
    notes(job.finish(143), "saved", 2)


def test_a_second_interrupt_does_not_wait_for_the_grace(launch):
    job = launch("-n", 2, *ENDLESS_GRACE, *STUBBORN)
    workers = pids(job, "ready", 2)
    job.send(signal.SIGINT)
    job.says("press Ctrl-C again")
    # Two that come very close together count as one.
    job.until(lambda: job.send(signal.SIGINT) or not survivors(workers))
    job.finish(130)


def test_a_second_term_is_not_impatience(launch):
    job = launch(*ENDLESS_GRACE, *STUBBORN)
    pids(job, "ready", 1)
    job.send(signal.SIGTERM)
    job.until(lambda: signals_seen(job, 0))
    job.send(signal.SIGTERM)
    go(job).finish(143)
    assert signals_seen(job, 0) == [signal.SIGTERM]
    assert "SIGKILL" not in job.err


def test_a_stopped_worker_is_woken_to_act_on_a_stop(launch):
    job = launch("-n", 2, *ENDLESS_GRACE, *script(SLOW_SAVE % 0))
    sleeper = pids(job, "ready", 2)[0]
    os.kill(sleeper, signal.SIGSTOP)
    job.until(lambda: process_state(sleeper) == "T")
    job.send(signal.SIGINT)
    notes(job.finish(130), "saved", 2)


def test_a_worker_that_is_not_stopped_gets_no_sigcont(launch):
    """It would leave a tracer that is attaching, such as LeakSanitizer, waiting for ever."""
    body = "count_signals(signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2); ready()"
    job = launch(*ENDLESS_GRACE, *script(body))
    pids(job, "ready", 1)
    for number in (signal.SIGTERM, signal.SIGUSR2):
        job.send(number)
        job.until(lambda sent=number: sent in signals_seen(job, 0))
    go(job).finish(143)
    assert signal.SIGCONT not in signals_seen(job, 0)


@pytest.mark.parametrize("wrapper", [(), ("sh", "-c", '"$@"; exit $?', "sh")], ids=["bare", "sh"])
def test_usr1_and_usr2_reach_the_program_but_not_its_wrapper_or_children(launch, wrapper):
    body = "leave_child(); count_signals(signal.SIGUSR1, signal.SIGUSR2); ready()"
    job = launch("-n", 2, *wrapper, *script(body))
    pids(job, "ready", 2)
    sent = []
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        job.send(number)
        sent.append(number)
        job.until(lambda: signals_seen(job, 0) == signals_seen(job, 1) == sent)
    assert len(survivors(pids(job, "child", 2))) == 2
    go(job).finish(0)


def test_under_nohup_a_hangup_ends_neither_launcher_nor_workers(launch):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    job = launch("-n", 2, *script("ready()"), preexec_fn=nohup)
    for pid in [*pids(job, "ready", 2), job.pid]:
        os.kill(pid, signal.SIGHUP)
    assert go(job).finish(0).err == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_job_can_be_stopped_while_nobody_reads_its_output(launch, number):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (write(b"bye\\n"), note("saved.0"), os._exit(0)))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        note("ready.0", os.getpid())
        while True:
            write(b"x" * 4095 + b"\\n")
    """
    job = launch(*ENDLESS_GRACE, *script(body), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with job.process.stdout:
        (writer,) = pids(job, "ready", 1)
        job.until(lambda: is_blocked_writing(writer))
        job.send(number)
        if number == signal.SIGINT:
            job.until(lambda: job.send(number) or not job.running())
        else:
            notes(job, "saved", 1)
        job.finish(128 + number)
    assert not survivors([writer])
