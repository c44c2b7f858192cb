"""The script of `accel-config sbatch` loses nodes, and no person has to step in."""

import os
import re
import signal

import pytest

from cluster.machines import CRASHES, NODES, launcher_on, only_on
from e2e.saved_runs import MISHAP
from harness import LAUNCHER, found, settings, wait_until

BRISK = {"cluster__peer_timeout": 2, "cluster__last_call": 60}


def submit(cluster, nodes, *holds, wrapper=(), **values):
    script = [f"at=boundary:*:{step}:hold" for step in holds]
    command = ["--nodes", nodes, "-n", 1, *wrapper, MISHAP, "log=1", *script]
    return cluster.submit(*command, **BRISK, **values)


def await_hold(cluster, step, workers):
    wait_until(lambda: len(found(cluster.folder, f"hold-*-{step}")) == workers, f"step {step}")


def cut_power(cluster, node, step, workers):
    """Once that many workers have finished the step."""
    await_hold(cluster, step, workers)
    cluster.kill(node)
    cluster.run.release(step)


def await_verdicts(cluster, count):
    wait_until(lambda: len(cluster.run.events("verdict")) >= count, "the verdict")


def said(cluster, kind):
    return "\n".join(event["text"] for event in cluster.run.events(kind))


def resumes(cluster, job):
    return [int(n) for n in re.findall(r"resuming from step (\d+)", cluster.text(f"out-{job}"))]


def ends_unbroken(cluster, verdicts):
    """It goes by the logs, since the job's output ends with its batch host."""
    run = cluster.run
    await_verdicts(cluster, len(verdicts))
    assert [event["status"] for event in run.events("verdict")] == verdicts

    def digests():
        logs = "".join(path.read_text() for path in found(run.path, "logs/*/rank-0.out"))
        return re.findall(r"done steps=.*digest=(\w+)", logs)

    other = run.unbroken()
    assert wait_until(digests, "the digest") == [other.digest]
    assert run.metrics() == other.metrics()


def await_end(cluster, job):
    """Slurm's record. Until Slurm has given up on the dead nodes, it says COMPLETING."""
    wait_until(lambda: cluster.job(job)["JobState"] != "RUNNING", "the job's end")
    cluster.release_nodes(job)
    return cluster.job(job)


@pytest.mark.parametrize("victim", ["n1", "n2"], ids=["batch-host", "other"])
def test_a_job_of_fixed_size_requeues_itself_away_from_a_lost_node(cluster, victim):
    job = submit(cluster, 2, 7)
    cut_power(cluster, victim, 7, 2)
    await_verdicts(cluster, 1)
    cluster.await_job(job, Restarts=1, ExcNodeList=victim)
    # This spares the test the time for which srun waits for a dead node.
    cluster.start_again(job, reboot=["n2" if victim == "n1" else "n1"])
    ends_unbroken(cluster, [1, 0])
    assert f"requeueing Slurm job {job}, away from {victim}" in said(cluster, "note")
    assert await_end(cluster, job)["JobState"] == "COMPLETED"
    assert resumes(cluster, job) == [7]


def test_requeues_are_bounded_and_submitting_again_resumes(cluster):
    job = submit(cluster, 2, 4, 8, slurm__max_requeues=1)
    for step, node in [(4, "n2"), (8, "n3")]:
        await_hold(cluster, step, 2)
        os.kill(launcher_on(node), signal.SIGKILL)
        wait_until(lambda node=node: f"{node}, with rank" in said(cluster, "warning"), "the loss")
        cluster.run.release(step)
        if step == 4:
            cluster.await_job(job, Restarts=1, ExcNodeList=node)
            cluster.start_again(job)
    await_verdicts(cluster, 2)
    record = await_end(cluster, job)
    assert (record["JobState"], record["Restarts"]) == ("FAILED", "1")
    words = f"not requeueing Slurm job {job}, since slurm.max_requeues = 1 .*is used up"
    assert re.search(words, cluster.text(f"out-{job}"))
    again = submit(cluster, 2)
    ends_unbroken(cluster, [1, 1, 0])
    await_end(cluster, again)
    assert resumes(cluster, again) == [cluster.run.events("failure")[-1]["rescued"]]


def test_a_job_of_fixed_size_requeues_itself_away_from_a_node_that_keeps_crashing(cluster):
    job = submit(cluster, 2, wrapper=only_on("n2", *CRASHES))
    await_verdicts(cluster, 1)
    cluster.await_job(job, Restarts=1, ExcNodeList="n2")
    cluster.start_again(job)
    ends_unbroken(cluster, [1, 0])
    assert [event["host"] for event in cluster.run.events("failure")] == ["n2"] * 3
    assert await_end(cluster, job)["JobState"] == "COMPLETED"
    assert "giving up on n2 (10.77.0.2), which keeps causing" in cluster.text(f"out-{job}")


def test_an_elastic_job_outlives_its_batch_host_and_then_frees_its_nodes(cluster):
    job = submit(cluster, "2:3", 7)
    cut_power(cluster, "n1", 7, 3)
    ends_unbroken(cluster, [0])
    assert len(cluster.run.events("takeover")) == 1
    assert [event["workers"] for event in cluster.run.events("start")] == [3, 2]
    record = await_end(cluster, job)
    assert (record["JobState"], record["Restarts"]) == ("CANCELLED", "0")


def test_every_node_dies_in_turn_and_the_coordinator_twice(cluster):
    run = cluster.run
    job = submit(cluster, "2:3", 3, 6, 9, supervisor__grace=1, checkpoint__every_steps=1)
    cut_power(cluster, "n1", 3, 3)
    await_hold(cluster, 6, 2)
    (second,) = (event["host"] for event in run.events("takeover"))
    (third,) = set(NODES) - {"n1", second}
    cut_power(cluster, second, 6, 2)
    await_verdicts(cluster, 1)
    cluster.start_again(job, reboot=["n1", second])
    cut_power(cluster, third, 9, 3)
    ends_unbroken(cluster, [1, 0])
    assert [event["host"] for event in run.events("takeover")] == [second, third]
    # A step that had been lost would have been committed a second time.
    steps = [step for step, _ in run.commits()]
    assert steps == sorted(set(steps))
    assert said(cluster, "note").count("resuming from step") == 3
    cluster.mark_down(third)
    assert await_end(cluster, job)["JobState"] == "COMPLETED"


@pytest.mark.parametrize("nodes", [2, 1])
def test_a_spare_takes_a_lost_nodes_place(cluster, nodes):
    job = submit(cluster, nodes, 7, slurm__spares=1, checkpoint__every_steps=2)
    await_hold(cluster, 7, nodes)
    spare = wait_until(lambda: re.search(r"(n\d) .* as a spare", said(cluster, "note")), "a spare")
    victim = "n1" if nodes == 1 else "n2" if spare[1] == "n3" else "n3"
    cut_power(cluster, victim, 7, nodes)
    ends_unbroken(cluster, [0])
    assert [event["workers"] for event in cluster.run.events("start")] == [nodes, nodes]
    if victim != "n1":
        cluster.mark_down(victim)
    record = await_end(cluster, job)
    assert record["Restarts"] == "0"
    assert record["JobState"] == ("CANCELLED" if victim == "n1" else "COMPLETED")


@pytest.mark.parametrize(("nodes", "count"), [(2, 2), ("2:3", 3)], ids=["fixed", "elastic"])
def test_a_job_with_no_run_folder_does_not_idle_without_its_batch_host(cluster, nodes, count):
    command = ["--nodes", nodes, "-n", 1, *settings(**BRISK), "sh", "-c", "echo >>up; sleep 1000"]
    job = cluster.sbatch(f"-N{count} --no-kill", LAUNCHER, *command)
    wait_until(lambda: cluster.text("up") == "\n" * count, "the workers")
    cluster.kill("n1")
    cluster.await_job(job, Restarts=1)
    # The requeue stops the other survivor, which must not then cancel the job.
    cluster.release_nodes(job)
    record = cluster.job(job)
    assert record["JobState"] != "CANCELLED"
    assert record["ExcNodeList"] == ("n1" if count < len(NODES) else "(null)")
