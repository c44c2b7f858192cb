"""Who takes part in a job of several nodes: spares, resizes, and those that are sent away."""

import json
import signal

import pytest

from e2e.loopback import WITH_OPEN_MPI
from e2e.saved_runs import ENDLESS, MISHAP

pytestmark = pytest.mark.mpi


@pytest.fixture
def node(meeting, run):
    def start(nodes, *words, rank=None, env=None, wrapper=(), **values):
        flags = [WITH_OPEN_MPI, "--run-dir", run.path, *wrapper, MISHAP, "log=1", "trace=1", *words]
        return meeting.node(nodes, *flags, rank=rank, env=env, cluster__last_call="1h", **values)

    return start


def status(ctl):
    return json.loads(ctl("status", "--json", "run").finish().out)


def workers_by_attempt(run):
    return [event["workers"] for event in run.events("start")]


def test_a_node_beyond_the_most_waits_and_then_replaces_one_that_is_lost(run, node, ctl):
    hold = "at=boundary:*:7:hold"
    first, second = (node(2, hold, rank=rank) for rank in (0, 1))
    run.await_hold(first, 7, 0, 1)
    spare, leaver = node(2, hold), node(2, hold)
    first.says("(?s)waits as a spare.*waits as a spare")
    leaver.says("waits as a spare")
    assert len(status(ctl)["spares"]) == 2
    leaver.send(signal.SIGTERM)
    leaver.finish(143)
    second.kill()
    first.says("was lost")
    run.release(7)
    run.ends_unbroken(first)
    spare.finish()
    assert workers_by_attempt(run) == [2, 2]


def test_a_resize_spreads_the_workers_and_parks_machines_that_get_none(run, node, ctl):
    jobs = [node("2:3", "compute=1", rank=rank, training__steps=ENDLESS) for rank in range(3)]
    run.await_progress(jobs[0], 6)
    ctl("resize", 5, "run").finish()
    assert [len(job.workers()) for job in jobs] == [2, 2, 1]
    ctl("resize", 2, "run").finish()
    assert [len(job.workers()) for job in jobs] == [1, 1, 0]
    assert len(status(ctl)["spares"]) == 1
    assert "the job needs 2 machines" in ctl("resize", 1, "run").finish(1).err
    ctl("resize", 3, "run").finish()
    assert [len(job.workers()) for job in jobs] == [1, 1, 1]
    ctl("stop", "run").finish()
    for job in jobs:
        job.finish(143)
    run.is_saved_at(run.latest())
    assert run.events("verdict")[0]["restarts"] == 0


def test_a_coordinator_whose_own_workers_keep_failing_hands_the_job_on(run, node):
    crashes = [f"at=compute:0:{step}:kill" for step in (3, 6, 9)]
    first, second = node("1:2", *crashes, rank=0), node("1:2", *crashes, rank=1)
    assert "has caused 3 failures (cluster.max_failures), and is dropped" in first.finish(1).err
    run.ends_unbroken(second)
    assert workers_by_attempt(run) == [2, 2, 2, 1]
    assert [event["failures"] for event in run.events("drop")] == [3]


def test_a_failing_node_that_the_job_needs_is_named_and_kept(run, node):
    crashes = [f"at=compute:1:{step}:kill" for step in (3, 6, 9, 12)]
    first, second = (node(2, *crashes, rank=rank) for rank in (0, 1))
    run.ends_unbroken(first)
    second.finish()
    assert first.err.count("but the job cannot do without it") == 1


@pytest.mark.parametrize("bad", [0, 1])
def test_a_job_that_resumes_goes_on_without_a_node_that_cannot_start(run, node, bad):
    run.stop_at(5)
    # It waits for the other, which by then has seen the lease and so can succeed node 0.
    broken = ["sh", "-c", 'until [ -e "$0" ]; do :; done; exit 3', "started"]
    sound = ["sh", "-c", 'touch "$0"; exec "$@"', "started"]
    jobs = [node("1:2", rank=rank, wrapper=broken if rank == bad else sound) for rank in (0, 1)]
    assert "the job could not start with" in jobs[bad].finish(1).err
    run.ends_unbroken(jobs[1 - bad])
    assert run.events("verdict")[-1]["restarts"] == 0
