"""Nodes that keep crashing, newcomers that do not fit, and coordinators that have been replaced."""

import re
import signal

import pytest

from cluster.machines import CRASHES, NODES, finish_all, only_on
from e2e.saved_runs import ENDLESS, MISHAP


def trainer(cluster, node, nodes, *script, wrapper=(), **values):
    command = ["--run-dir", cluster.run.path, "-n", 1, *wrapper, MISHAP, "log=1", *script]
    return cluster.node(node, nodes, *command, **values)


def verdicts(run):
    return [(event["status"], event["restarts"]) for event in run.events("verdict")]


@pytest.mark.parametrize("bad", ["n1", "n3"], ids=["coordinator", "other"])
def test_a_node_that_crashes_in_every_attempt_is_dropped_and_named(cluster, bad):
    run, wrapper = cluster.run, only_on(bad, *CRASHES)
    jobs = {node: trainer(cluster, node, "2:3", wrapper=wrapper) for node in NODES}
    assert re.search(f"{bad} .*has caused 3 failures .*is dropped", jobs.pop(bad).finish(1).err)
    finish_all(list(jobs.values()))
    run.ends_unbroken(next(job for job in jobs.values() if "digest" in job.out))
    assert [(event["host"], event["failures"]) for event in run.events("drop")] == [(bad, 3)]
    assert [event["workers"] for event in run.events("start")] == [3, 3, 3, 2]
    assert verdicts(run) == [(0, 3)]


def test_newcomers_that_cannot_start_are_sent_away_at_no_cost(cluster):
    run, script = cluster.run, ["trace=1", "compute=1"]
    values = {"training__steps": ENDLESS, "supervisor__max_restarts": 0, "cluster__last_call": 0}
    reader = ["sh", "-c", 'cat "$0" && exec "$@"']
    (cluster.folder / "data").touch()

    def join(node, file, *more):
        return trainer(cluster, node, "2:3", *script, *more, wrapper=[*reader, file], **values)

    jobs = [join("n1", "data"), join("n2", "data")]
    for arguments, why in [(["missing"], "No such file"), (["data", "samples=99"], "samples")]:
        run.await_progress(jobs[0], 10)
        newcomer = join("n3", *arguments).finish(1)
        assert why in newcomer.err
        assert "the newcomer n3 (10.77.0.3), which is sent away" in newcomer.err
    run.await_progress(jobs[0], 10)
    jobs[0].send(signal.SIGTERM)
    finish_all(jobs, 143)
    run.is_saved_at(run.latest())
    assert [event["workers"] for event in run.events("start")] == [2, 3, 2, 3, 2]
    assert verdicts(run) == [(143, 0)]


def test_a_newcomer_waits_as_a_spare_if_each_worker_has_state(cluster, ctl):
    run, script = cluster.run, ["state=worker", "at=boundary:*:7:hold"]
    jobs = [trainer(cluster, node, "2:3", *script, cluster__last_call=0) for node in ("n1", "n2")]
    run.await_hold(jobs[0], 7, 0, 1)
    # The coordinator learns of the state from a health sample, and a status takes a fresh one.
    ctl("status", run.path).finish()
    jobs.append(trainer(cluster, "n3", "2:3", *script, cluster__last_call=0))
    jobs[0].says("n3 .* waits as a spare; the program has state for each worker")
    run.release(7)
    run.ends_unbroken(finish_all(jobs), "state=worker", n=2)
    assert len(run.events("start")) == 1
    assert verdicts(run) == [(0, 0)]


def test_a_newcomer_that_comes_before_the_workers_show_their_state_ends_up_a_spare(cluster):
    run, loaded = cluster.run, cluster.folder / "loaded"
    loading = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; exec "$@"', loaded]

    def join(node):
        return trainer(cluster, node, "2:3", "state=worker", wrapper=loading, cluster__last_call=0)

    jobs = [join("n1"), join("n2")]
    jobs[0].says("starting 2 workers")
    jobs.append(join("n3"))
    jobs[0].says("n3 .* has joined")
    loaded.touch()
    run.ends_unbroken(finish_all(jobs), "state=worker", n=2)
    assert re.search("n3 .* waits as a spare; the program has state for each worker", jobs[0].err)
    assert [event["workers"] for event in run.events("start")] == [2, 2]
    assert verdicts(run) == [(0, 0)]


def succeed(cluster, jobs):
    """Waits for the others to finish the run without n1, and returns all that they have left."""
    run = cluster.run
    finish_all(jobs)
    run.ends_unbroken(next(job for job in jobs if "digest" in job.out), "state=bytes")
    assert len(run.events("takeover")) == 1
    assert verdicts(run) == [(0, 1)]
    return published(run)


def published(run):
    """A rescue that is left aside counts for nothing until a coordinator adopts it."""
    files = {path: data for path, data in run.contents().items() if "aside" not in str(path)}
    return files, run.latest(), (run.path / "events.jsonl").read_text()


def test_a_coordinator_that_is_cut_off_is_replaced(cluster):
    run, script = cluster.run, ["state=bytes", "at=boundary:*:7:hold"]
    values = {"cluster__peer_timeout": 2, "cluster__last_call": 60}
    former, *others = (trainer(cluster, node, "2:3", *script, **values) for node in NODES)
    run.await_hold(former, 7, 0, 1, 2)
    cluster.cable("cut", "n1")
    run.release(7)
    before = succeed(cluster, others)
    assert "the job has ended, with status 0, without n1" in former.finish(1).err
    assert published(run) == before


def test_a_coordinator_that_wakes_in_the_middle_of_a_save_publishes_nothing(cluster):
    run, script = cluster.run, ["state=bytes", "at=save:0:6:hold"]
    values = {"cluster__peer_timeout": 2, "cluster__last_call": 60, "checkpoint__every_steps": 3}
    former, *others = (trainer(cluster, node, "2:3", *script, **values) for node in NODES)
    run.await_hold(former, 6, 0)
    former.send(signal.SIGSTOP)
    before = succeed(cluster, others)
    run.release(6)
    former.send(signal.SIGCONT)
    assert "the job has ended, with status 0, without n1" in former.finish(1).err
    assert published(run) == before
