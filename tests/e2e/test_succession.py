"""Node 0 is lost, and another launcher takes its place through the lease in the run folder."""

import json
import re
import signal

import pytest

from e2e.loopback import WITH_OPEN_MPI
from e2e.saved_runs import ENDLESS, MISHAP, resumes
from e2e.scripted import script
from harness import preloading

pytestmark = pytest.mark.mpi

HOLD = "at=boundary:*:7:hold"


@pytest.fixture
def node(meeting, run):
    """node(nodes, rank, *script) starts one launcher of a job in the shared run folder."""

    def start(nodes, rank, *words, folder=None, env=None, **values):
        flags = [WITH_OPEN_MPI, "--run-dir", folder or run.path, "-n", 1, MISHAP, "log=1", *words]
        values = {"cluster__peer_timeout": 3, "cluster__last_call": "1h", **values}
        return meeting.node(nodes, *flags, rank=rank, env=env, **values)

    return start


def held(run, node, nodes, count, *words, **values):
    """That many launchers, whose workers all wait after step 7."""
    jobs = [node(nodes, rank, HOLD, *words, **values) for rank in range(count)]
    run.await_hold(jobs[0], 7, *range(count))
    return jobs


def lose_first(run, jobs):
    jobs[0].kill()
    for job in jobs[1:]:
        job.says("has lost node 0")
    run.release(7)


def successor_among(jobs):
    (job,) = [job for job in jobs if "done steps" in job.finish().out and "[rank 0]" in job.out]
    return job


def test_a_successor_resumes_from_the_step_that_the_survivors_rescued(run, node):
    jobs = held(run, node, "2:3", 3, hooks__on_end="cat >>ends")
    lose_first(run, jobs)
    successor = successor_among(jobs[1:])
    run.ends_unbroken(successor)
    assert resumes(successor) == [7]
    assert [(event["attempt"], event["workers"]) for event in run.events("start")] == [
        (0, 3),
        (1, 2),
    ]
    assert [event["term"] for event in run.events("takeover")] == [2]
    assert [event["cause"] for event in run.events("failure")] == ["node"]
    assert json.loads((run.folder / "ends").read_text())["restarts"] == 1
    assert json.loads((run.path / "coordinator.3").read_text())["state"] == "ended"


def test_a_job_of_fixed_size_waits_for_node_0_to_be_started_again(run, node):
    jobs = held(run, node, 2, 2)
    lose_first(run, jobs)
    jobs[1].says(r"(?s)takes over as node 0.*waiting for node rank 0")
    node(2, 0, HOLD).finish()
    run.ends_unbroken(jobs[1])


def test_the_restart_budget_passes_to_the_successor(run, node):
    kills = ["at=compute:0:3:kill", "at=compute:0:9:kill"]
    jobs = held(run, node, "1:2", 2, *kills, supervisor__max_restarts=2)
    lease = run.path / "coordinator.1"
    jobs[0].until(lambda: '"restarts":1' in lease.read_text(), "the next heartbeat")
    lose_first(run, jobs)
    assert re.search(r"(?s)takes over.*restart 2 of 2.*is used up", jobs[1].finish(137).err)


def test_a_frozen_coordinator_is_replaced_and_then_publishes_nothing(run, node):
    jobs = held(run, node, "1:2", 2)
    jobs[0].send(signal.SIGSTOP)
    jobs[1].says("has lost node 0")
    run.release(7)
    run.ends_unbroken(jobs[1])
    before = run.contents(), (run.path / "events.jsonl").read_bytes()
    jobs[0].send(signal.SIGCONT)
    assert "the job has ended, with status 0, without" in jobs[0].finish(1).err
    assert (run.contents(), (run.path / "events.jsonl").read_bytes()) == before


def test_a_follower_that_was_frozen_does_not_depose_a_healthy_coordinator(run, node):
    jobs = held(run, node, "1:2", 2, "at=boundary:0:9:hold")
    jobs[1].send(signal.SIGSTOP)
    jobs[0].says("was lost")
    run.release(7)
    run.await_hold(jobs[0], 9, 0)
    jobs[1].send(signal.SIGCONT)
    jobs[0].says("has joined")
    run.release(9)
    run.ends_unbroken(jobs[0])
    jobs[1].finish()
    assert not run.events("takeover")


def test_without_a_shared_folder_node_0_is_not_replaced(run, node):
    jobs = [node("1:2", rank, HOLD, folder=f"run-{rank}") for rank in (0, 1)]
    run.await_hold(jobs[0], 7, 0, 1)
    lose_first(run, jobs)
    assert "node 0 has gone" in jobs[1].finish(1).err


def test_without_hard_links_the_job_runs_and_says_that_it_has_no_lease(run, node, tmp_path):
    source = "#include <errno.h>\nint linkat(void) { errno = EPERM; return -1; }"
    env = preloading(source, tmp_path / "no_links.so")
    jobs = [node(2, rank, env=env) for rank in (0, 1)]
    run.ends_unbroken(jobs[0])
    assert "node 0 cannot be replaced" in jobs[0].err


def test_another_job_cannot_take_the_folder_of_one_that_lives(run, node, meeting):
    jobs = held(run, node, 2, 2)
    alone = run.start()
    other = meeting.node(2, "--run-dir", run.path, *script(""), rank=0, port=meeting.reserve_port())
    for job in (alone, other):
        assert "is in use by pid" in job.finish(2).err
    run.release(7)
    run.ends_unbroken(jobs[0])


# A successor's copy of a record, which it syncs, waits until the file "copy-on" exists.
SLOW_COPY = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int fsync(int fd) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    while (readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".accel-copy") &&
           access("copy-on", F_OK) < 0)
        usleep(1000);
    return ((int (*)(int))dlsym(RTLD_NEXT, "fsync"))(fd);
}
"""


def test_a_slow_takeover_keeps_its_lease_for_longer_than_any_rival_would_wait(run, node, tmp_path):
    env = preloading(SLOW_COPY, tmp_path / "slow_copy.so")
    jobs = held(run, node, "2:3", 3, env=env, cluster__peer_timeout=2)
    lose_first(run, jobs)
    lease = run.path / "coordinator.2"

    def beat():
        return int(re.search(r'"beat":(\d+)', lease.read_text())[1]) if lease.exists() else None

    first = jobs[1].until(lambda: [beat()] if lease.exists() else None, "the claim")[0]
    jobs[1].until(lambda: beat() > first + 14, "3.5 s of heartbeats")
    (tmp_path / "copy-on").touch()
    run.ends_unbroken(successor_among(jobs[1:]))
    assert [event["term"] for event in run.events("takeover")] == [2]


def test_a_successor_knows_that_the_folder_has_been_moved(run, node):
    jobs = held(run, node, "1:2", 2, "at=boundary:0:9:stop")
    run.path.rename(run.folder / "moved")
    lease = run.folder / "moved/coordinator.1"
    jobs[0].until(lambda: '"folder_moved":true' in lease.read_text(), "the next heartbeat")
    lose_first(run, jobs)
    assert re.search(
        r"step 9 is saved; to resume, run:\n.*--run-dir \S*moved", jobs[1].finish().err
    )


def test_between_two_coordinators_the_folder_is_in_use_and_a_stop_is_kept(run, node, ctl):
    jobs = held(run, node, "1:2", 2, "compute=1", training__steps=ENDLESS)
    jobs[0].kill()
    jobs[1].says("has lost node 0")
    assert "a job is running in run" in ctl("rewind", "run", 1).finish(None).err
    assert "is replacing its node 0" in run.start().finish(2).err
    stop = ctl("stop", "run")
    stop.until(lambda: list(run.path.glob("control/*.ask")), "the request")
    run.release(7)
    jobs[1].finish(143)
    assert "ended with status 143" in stop.finish().out
    run.stop_at(run.latest() + 1, training__steps=ENDLESS)
