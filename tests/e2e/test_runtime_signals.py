"""Signals to a job that uses the runtime: by whatever route, all ranks save the same step."""

import contextlib
import os
import random
import re
import signal

import pytest

from e2e.saved_runs import ENDLESS, MISHAP
from harness import children_of, process_state, wait_until

WRAPPERS = {
    "waits": ["sh", "-c", '"$@"; exit $?', "sh"],
    "pipes": ["sh", "-c", '"$@" | cat', "sh"],
}


@pytest.fixture
def alone(run, start):
    """alone(*script) starts the trainer with no launcher."""
    return lambda *script: start(
        MISHAP,
        "log=1",
        *script,
        env={"ACCEL_LAUNCH_RUN_DIR": str(run.path)},
    )


def stopped_at(job):
    """The step at which each rank says that it stopped."""
    return [int(step) for step in re.findall(r"stopped at step (\d+)", job.out)]


def held_at_5(run, *script, **options):
    job = run.start("at=compute:*:5:hold", *script, **options)
    run.await_hold(job, 5, 0, 1)
    return job


def deliver(pid, number):
    """Returns once the process has taken the signal, so that the next cannot merge with it."""
    os.kill(pid, number)

    def pending():
        with open(f"/proc/{pid}/status") as status:
            return int(re.search(r"ShdPnd:\s*(\w+)", status.read())[1], 16) >> (number - 1) & 1

    wait_until(lambda: process_state(pid) == "Z" or not pending(), "the signal's delivery")


@pytest.mark.threads
@pytest.mark.parametrize("seed", range(6))
def test_a_stop_signal_to_one_rank_at_a_random_moment_makes_all_save_the_same_step(run, seed):
    chance = random.Random(seed)
    number = [signal.SIGTERM, signal.SIGINT][seed % 2]
    job = run.start("trace=1", n=3, training__steps=ENDLESS, checkpoint__every_steps=7)
    run.await_progress(job, chance.randint(1, 100))
    os.kill(job.workers()[seed % 3], number)
    job.finish(128 + number)
    step = run.latest()
    assert stopped_at(job) == [step] * 3
    assert run.commits()[-1] == (step, "stop")
    assert f"step {step} is saved; to resume" in job.err
    assert not run.events("failure")
    run.is_saved_at(step)


@pytest.mark.threads
def test_term_many_times_and_by_every_route_is_one_orderly_stop(run):
    job = run.start("trace=1", n=3, training__steps=ENDLESS)
    run.await_progress(job, 10)
    # By descriptor, since the workers end, and their numbers are freed, in the midst of this.
    handles = [os.pidfd_open(pid) for pid in [*job.workers().values(), *children_of(job.pid)]]
    while job.running():
        os.killpg(job.pid, signal.SIGTERM)
        for handle in handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGTERM)
    for handle in handles:
        os.close(handle)
    job.finish(143)
    assert run.commits() == [(run.latest(), "stop")]
    assert stopped_at(job) == [run.latest()] * 3
    run.is_saved_at(run.latest())


def test_term_during_the_stop_save_does_not_cut_it_short(run):
    job = run.start("state=bytes", "at=save:0:6:hold", "at=boundary:0:6:stop")
    run.await_hold(job, 6, 0)
    for pid in [*job.workers().values(), job.pid] * 3:
        deliver(pid, signal.SIGTERM)
    run.release(6)
    job.finish(143)
    assert run.commits() == [(6, "stop")]


@pytest.mark.threads
@pytest.mark.parametrize("ranks", [[1], [0, 1]])
def test_usr1_to_workers_saves_once_and_training_goes_on(run, ranks):
    job = held_at_5(run)
    for rank in ranks * 2:
        deliver(job.workers()[rank], signal.SIGUSR1)
    run.release(5)
    run.ends_unbroken(job)
    assert run.commits() == [(5, "regular"), (26, "final")]


@pytest.mark.threads
def test_each_usr1_to_the_launcher_saves_and_training_goes_on(run):
    job = run.start("trace=1", n=3, training__steps=ENDLESS)
    for _ in range(3):
        run.await_progress(job, 10)
        reached = run.trace_size() // 3
        job.send(signal.SIGUSR1)
        job.until(lambda at=reached: any(step >= at for step, _ in run.commits()), "the save")
    job.send(signal.SIGTERM)
    job.finish(143)
    assert not run.events("failure")
    run.is_saved_at(run.latest())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_programs_own_handler_is_left_alone_and_the_job_still_saves_and_stops(run, number):
    job = held_at_5(run, "handlers=1")
    job.send(number)
    job.until(lambda: job.out.count("own handler") == 2, "both handlers")
    run.release(5)
    job.finish(128 + number)
    assert run.commits() == [(5, "stop")]
    run.ends_unbroken(run.start())


def test_the_programs_own_usr1_handler_is_left_alone_and_the_job_still_saves(run):
    job = held_at_5(run, "handlers=1")
    job.send(signal.SIGUSR1)
    job.until(lambda: job.out.count("own handler") == 2, "both handlers")
    run.release(5)
    run.ends_unbroken(job)
    assert run.commits() == [(5, "regular"), (26, "final")]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trainer_behind_a_shell_saves_on_usr1_and_on_term(run, wrapper):
    job = run.start("trace=1", wrapper=WRAPPERS[wrapper], training__steps=ENDLESS)
    run.await_progress(job, 10)
    job.send(signal.SIGUSR1)
    job.until(run.commits, "the save")
    run.await_progress(job, 10)
    job.send(signal.SIGTERM)
    job.finish(143)
    assert run.commits()[-1] == (run.latest(), "stop")
    assert not run.events("failure")
    run.is_saved_at(run.latest())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trainer_behind_a_shell_is_rescued(run, wrapper):
    job = run.start("at=compute:0:9:kill", wrapper=WRAPPERS[wrapper])
    run.ends_unbroken(job)
    assert run.commits() == [(8, "rescue"), (26, "final")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_with_no_launcher_a_stop_signal_saves_and_says_how_to_resume(run, alone, number):
    job = alone("at=compute:0:5:hold")
    run.await_hold(job, 5, 0)
    for _ in range(3 if number == signal.SIGTERM else 1):
        deliver(job.pid, number)
    run.release(5)
    job.finish(128 + number)
    assert "stopped and saved at step 5; to resume" in job.err
    run.ends_unbroken(run.start(n=3))


def test_with_no_launcher_usr1_saves_and_training_goes_on(run, alone):
    job = alone("at=compute:0:5:hold")
    run.await_hold(job, 5, 0)
    deliver(job.pid, signal.SIGUSR1)
    run.release(5)
    run.ends_unbroken(job)
    assert run.steps() == [5, 26]


def test_with_no_launcher_a_second_ctrl_c_ends_the_process(run, alone):
    job = alone("at=compute:0:5:hold")
    run.await_hold(job, 5, 0)
    deliver(job.pid, signal.SIGINT)
    job.send(signal.SIGINT)
    job.finish(-signal.SIGINT)


@pytest.mark.heavy  # not by cost: sanitized trainers do not link the shared runtime
def test_usr1_before_the_run_is_open_kills_nothing(run):
    job = run.start("at=open:0:0:hold", n=1)
    run.await_hold(job, 0, 0)
    os.kill(job.workers()[0], signal.SIGUSR1)
    run.release(0)
    run.ends_unbroken(job)
