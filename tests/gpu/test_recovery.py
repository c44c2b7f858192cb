"""Recovery in place on GPUs, of one machine and of several."""

import re
import signal

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.kills import MANY_RESTARTS, Killer, kill_count
from e2e.saved_runs import ENDLESS, SHARDED, resumes
from gpu.rig import MIRROR

RECOVERS = (MIRROR, "gpu=1", "recovers=1")
# Without this the stand-in's abort waits for ever for a peer that has died.
LETS_GO = {"STANDIN_ABORT_RETURNS": "1"}


def start(machines, counts, *script, env=None, **values):
    variables = {number: {**LETS_GO, **(env or {})} for number in range(len(counts))}
    return machines(counts, *RECOVERS, *script, env=variables, **values)


def ends_in_place(rig, jobs):
    for job in jobs[1:]:
        job.finish()
    rig.ends_unbroken(jobs[0])
    assert len(rig.events("rejoin")) == 1 and not resumes(jobs[0]), jobs[0].err


@pytest.mark.parametrize("values", [{}, IN_ROUNDS, {**IN_ROUNDS, **SHARDED}], ids=range(3))
@pytest.mark.parametrize(
    ("counts", "rank"), [((3,), 1), ((3,), 0), ((2, 1), 2), ((1, 2), 0), ((2, 1, 2), 3)]
)
def test_a_death_inside_the_exchange_takes_one_replacement(rig, machines, counts, rank, values):
    call = 60 if values else 14  # some steps into the run
    fault = {"STANDIN_FAULT": f"ncclGroupEnd:{rank}:{call}:die"}
    ends_in_place(rig, start(machines, counts, env=fault, **values))


def test_all_machines_save_together_again_after_a_save_in_an_absence(rig, machines):
    ends_in_place(rig, start(machines, (2, 2), "kill_in_batch=3", **SHARDED))


def test_the_survivors_wait_if_a_step_would_not_fit_on_fewer_gpus(rig, machines):
    """Two workers have a deeper stack of partial sums than four."""
    script, values = "size=1000000", {"training__global_batch": 4, "training__steps": 5}
    (refused,) = start(machines, (4,), script, env={"STANDIN_FREE_BYTES": "1"}, **values)
    needed = re.search(r"need (\d+) bytes", refused.finish(1).err)[1]
    (job,) = start(machines, (4,), script, "kill=3", env={"STANDIN_FREE_BYTES": needed}, **values)
    rig.ends_unbroken(job, script, **values)
    assert "wait in step 3 for the replacement, because a step does not fit in memory" in job.err
    assert not resumes(job)


def test_an_nccl_that_does_not_let_go_leads_to_a_rescue_and_a_restart(rig, machines):
    (job,) = machines((3,), *RECOVERS, "kill=3")
    rig.ends_unbroken(job)
    assert resumes(job) == [2] and "because NCCL did not let go" in job.err


@pytest.mark.kills
@pytest.mark.parametrize(
    ("counts", "values"), [((3,), {}), ((2, 2), {**IN_ROUNDS, **SHARDED})], ids=["one", "two"]
)
def test_random_kills_change_nothing(rig, machines, counts, values):
    values = {**values, **MANY_RESTARTS, "cluster__max_failures": "off"}
    jobs = start(machines, counts, training__steps=ENDLESS, **values)
    assert Killer(jobs[0], rig.path, 0.02).kill(kill_count(5, 25)) >= 0.9
    jobs[0].send(signal.SIGTERM)
    for job in jobs:
        job.finish(128 + signal.SIGTERM)
    steps = rig.latest() + 3
    rig.ends_unbroken(rig.start(training__steps=steps), training__steps=steps)
