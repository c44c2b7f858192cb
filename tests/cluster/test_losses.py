"""Workers, machines and cables fail, and the weights are still the unbroken run's."""

import os
import re
import signal
from pathlib import Path

from cluster.machines import finish_all
from e2e.saved_runs import ENDLESS, MISHAP, resumes
from harness import LAUNCHER, is_alive, wait_until


def trainer(cluster, node, nodes, *script, n=1, folder=None, **values):
    flags = ["--run-dir", folder or cluster.run.path, "-n", n]
    return cluster.node(node, nodes, *flags, MISHAP, "log=1", "trace=1", *script, **values)


def test_a_death_on_the_second_node_costs_the_step_in_flight(cluster):
    jobs = [trainer(cluster, node, 2, "at=compute:3:9:kill", n=2) for node in ("n1", "n2")]
    cluster.run.ends_unbroken(finish_all(jobs))
    for job in jobs:
        assert re.search(
            r"root cause: rank 3 \(n2, pid \d+\) was killed by SIGKILL at step 9", job.err
        )
        assert resumes(job) == [8]
    assert [event["host"] for event in cluster.run.events("failure")] == ["n2"]
    logs = sorted(path.name for path in cluster.run.path.glob("logs/attempt-1/*.err"))
    assert logs == [f"rank-{rank}.err" for rank in range(4)]


def test_when_node_0_has_no_survivor_another_nodes_rescue_is_adopted(cluster):
    jobs = [trainer(cluster, node, 2, "at=compute:0:9:kill") for node in ("n1", "n2")]
    cluster.run.ends_unbroken(finish_all(jobs))
    assert "adopted step 8" in jobs[0].err
    assert not [name for name in cluster.run.names() if "aside" in name]


def test_a_rescue_on_another_machine_may_outlast_the_grace(cluster):
    run, script = cluster.run, ["state=bytes", "at=compute:0:7:kill", "at=save:1:7:hold"]
    jobs = [trainer(cluster, node, 2, *script, supervisor__grace=1) for node in ("n1", "n2")]
    run.await_hold(jobs[0], 7, 1)
    jobs[0].says("is extended|SIGKILL; --grace")
    run.release(7)
    run.ends_unbroken(finish_all(jobs), "state=bytes")
    assert resumes(jobs[0]) == [6]


def test_a_hang_on_another_machine_is_named_with_its_stack(cluster):
    script = "at=compute:2:5:hold"
    jobs = [
        trainer(cluster, node, 2, script, n=n, supervisor__hang_timeout=5)
        for node, n in (("n1", 1), ("n2", 2))
    ]
    cluster.run.ends_unbroken(finish_all(jobs))
    assert re.search(r"a hang: rank 2 \(n2, .*ranks 0-1 wait for it", jobs[0].err)
    assert re.search(r"stack of rank 2, .*?at mishap\.h:", jobs[0].err, re.S)


def test_three_nodes_then_two_then_three(cluster):
    run = cluster.run
    values = {"cluster__peer_timeout": 4, "training__steps": ENDLESS}
    jobs = [trainer(cluster, node, "2:3", **values) for node in ("n2", "n3", "n1")][::-1]
    first = jobs[0]
    first.says("starting 3 workers")
    run.await_progress(first, 30)

    workers = jobs[1].workers().values()
    cluster.cable("cut", "n3")
    first.says(r"root cause: n3, with rank \d, was lost: nothing was heard from it for 4")
    first.says("starting 2 workers")
    jobs[1].says("n3 has lost node 0")
    wait_until(lambda: not any(is_alive(pid) for pid in workers), "the cut-off workers' end")
    run.await_progress(first, 30)

    cluster.cable("mend", "n3")
    first.says(r"(?s)n3 \(10.77.0.3\) has joined.*starting 3 workers.*resuming from")
    run.await_progress(first, 30)
    jobs[1].send(signal.SIGTERM)
    finish_all(jobs, 143)
    run.is_saved_at(run.latest())
    assert [event["workers"] for event in run.events("start")][-3:] == [3, 2, 3]
    assert run.events("verdict")[0]["restarts"] == 1
    assert not [name for name in run.names() if "aside" in name]


def test_a_job_of_fixed_size_waits_for_a_lost_node_to_be_replaced(cluster):
    script = "at=boundary:*:7:hold"
    first, second = (trainer(cluster, node, 2, script) for node in ("n1", "n2"))
    cluster.run.await_hold(first, 7, 0, 1)
    second.kill()
    first.says("n2, with rank 1, was lost: its connection closed")
    cluster.run.release(7)
    first.says(r"(?s)restart 1.*waiting for node rank 1 \(1 of 2 are here\)")
    cluster.run.ends_unbroken(finish_all([first, trainer(cluster, "n3", 2, script)]))
    assert resumes(first) == [7]


def test_nodes_that_are_stopped_after_losing_the_coordinator_leave_a_rescue_aside(cluster):
    run, script = cluster.run, "at=boundary:*:7:hold"
    jobs = [trainer(cluster, node, "2:3", script) for node in ("n1", "n2", "n3")]
    run.await_hold(jobs[0], 7, 0, 1, 2)
    jobs[0].kill()
    for job in jobs[1:]:
        job.says("has lost node 0")
        job.send(signal.SIGTERM)
    run.release(7)
    for job in jobs[1:]:
        assert "left step 7 aside" in job.finish(1).err
    assert run.names() == [f"aside-attempt-0-step-7-rank-{rank}" for rank in (1, 2)]
    again = run.start(script)
    run.ends_unbroken(again)
    assert resumes(again) == [7]


def test_a_cut_off_node_cannot_publish_over_a_later_attempt(cluster):
    """Its launcher is frozen, so that it writes only after the others have moved on."""
    run, script = cluster.run, "at=boundary:*:7:hold"
    values = {"cluster__peer_timeout": 3, "checkpoint__keep": 1}
    second = trainer(cluster, "n2", "1:2", script, **values)
    first = trainer(cluster, "n1", "1:2", script, **values)
    run.await_hold(first, 7, 0, 1)
    second.send(signal.SIGSTOP)
    first.says("n2, with rank 1, was lost")
    run.release(7)
    first.finish()
    before = run.contents()

    second.send(signal.SIGCONT)
    assert "left step 7 aside" in second.finish(1).err
    assert {path: data for path, data in run.contents().items() if path in before} == before
    again = run.start(script)
    run.ends_unbroken(again)
    assert "already finished" in again.err
    assert not [name for name in run.names() if "aside" in name]


def test_without_a_shared_folder_node_0_sends_the_checkpoint_out(cluster):
    folder = f"/run/node/run-{cluster.port}"
    script = ["at=compute:1:5:kill", "at=boundary:0:11:stop", "state=bytes"]
    for _ in range(2):
        jobs = [trainer(cluster, node, 2, *script, folder=folder) for node in ("n1", "n2")]
        first = finish_all(jobs)
    assert resumes(first) == [11]
    assert first.digest == cluster.run.unbroken("state=bytes").digest
    assert cluster.on("n2", "ls", folder).finish().out == "logs\n"


def test_under_srun_a_lost_task_ends_the_job_at_once_with_its_step_saved(cluster):
    run, script = cluster.run, "at=boundary:*:7:hold"
    wrapper = ["sh", "-c", 'echo $$ >launcher-$SLURM_PROCID; exec "$@"', "-"]
    job = cluster.head(
        "srun", "-N2", *wrapper, LAUNCHER, "--run-dir", run.path, MISHAP, "log=1", script
    )
    run.await_hold(job, 7, 0, 1)
    os.kill(int(cluster.text("launcher-1")), signal.SIGKILL)
    job.says("was lost")
    run.release(7)
    assert "--nodes MIN:MAX lets a job go on with fewer" in job.finish(137).err
    run.is_saved_at(7)


def test_an_elastic_slurm_job_that_does_without_a_task_exits_0(cluster):
    run = cluster.run
    flags = ["--nodes", "2:3", "--run-dir", run.path]
    wrapper = ["sh", "-c", 'echo $PPID >keeper-$RANK; exec "$@"', "-"]
    trainer = [*wrapper, MISHAP, "log=1", "at=boundary:*:7:hold"]
    job = cluster.head("salloc", "-N3", "--no-kill", LAUNCHER, *flags, *trainer)
    run.await_hold(job, 7, 0, 1, 2)
    status = Path(f"/proc/{int(cluster.text('keeper-2'))}/status").read_text()
    os.kill(int(re.search(r"PPid:\s*(\d+)", status)[1]), signal.SIGKILL)
    job.says("was lost")
    run.release(7)
    run.ends_unbroken(job)
