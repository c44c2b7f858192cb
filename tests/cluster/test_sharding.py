"""Sharded runs, and checkpoints in parts, on several machines."""

import signal

import pytest

from cluster.machines import finish_all
from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import FAULTY_DISK, MISHAP, SHARDED, resumes, tallies
from harness import BUILD, ROOT

PIECES = ("pieces=7", "size=9000", "rounds=1")


def on_machines(cluster, counts, *script, program=(MISHAP, "log=1"), folder=None, **values):
    flags = ["--run-dir", folder or cluster.run.path]
    return [
        cluster.node(
            f"n{i + 1}", len(counts), *flags, "--node-rank", i, "-n", n, *program, *script, **values
        )
        for i, n in enumerate(counts)
    ]


@pytest.mark.parametrize(
    ("counts", "copies", "dealing"),
    [((2, 2), 2, IN_ROUNDS), ((3, 1), 1, {}), ((2, 1, 2), 2, IN_ROUNDS)],
)
def test_a_sharded_run_gives_the_unsharded_bits(cluster, counts, copies, dealing):
    values = {**SHARDED, **dealing, "training__shard_copies": copies, "checkpoint__every_steps": 5}
    job = finish_all(on_machines(cluster, counts, *PIECES, **values))
    cluster.run.ends_unbroken(job, *PIECES)
    assert cluster.run.values(25) == cluster.run.unbroken(*PIECES, training__steps=25).values(25)


def test_lm_bin_gives_its_unsharded_digest(cluster, launch):
    program = [BUILD / "examples/lm.bin", ROOT / "LICENSE"]
    job = finish_all(on_machines(cluster, (2, 2), program=program, training__steps=12, **SHARDED))
    assert job.digest == launch("-n", 1, "--set=training.steps=12", *program).finish().digest


def test_the_loss_of_a_whole_machine_costs_only_the_step_in_flight(cluster):
    script = [*PIECES, "at=compute:*:8:hold"]
    first, second = on_machines(cluster, (2, 2), *script, supervisor__max_restarts=0, **SHARDED)
    cluster.run.await_hold(first, 8, 0, 1, 2, 3)
    second.send(signal.SIGKILL)
    first.says("was lost")
    cluster.run.release(8)
    first.finish(1)
    again = cluster.run.start(*script, n=3)
    cluster.run.ends_unbroken(again, *PIECES)
    assert resumes(again) == [7]


def test_when_node_0_has_no_survivor_the_others_shards_are_adopted(cluster):
    job = finish_all(on_machines(cluster, (1, 2, 1), *PIECES, "at=compute:0:9:kill", **SHARDED))
    cluster.run.ends_unbroken(job, *PIECES)
    assert "adopted step 8" in job.err
    assert cluster.run.names() == ["latest", "step-26"]


def test_without_a_shared_folder_node_0_saves_all_and_a_failure_goes_back(cluster):
    folder = f"/run/node/run-{cluster.port}"
    script = [*PIECES, "at=boundary:0:4:stop", "at=compute:1:9:kill"]
    for counts in ((1, 1, 2), (2, 1, 1)):
        job = finish_all(on_machines(cluster, counts, *script, folder=folder, **SHARDED))
    assert "sharded over machines that do not share the run folder" in job.err
    assert resumes(job) == [4, 4]
    assert job.digest == cluster.run.unbroken(*PIECES).digest
    assert cluster.on("n2", "ls", folder).finish().out == "logs\n"


@pytest.mark.parametrize("values", [{}, SHARDED], ids=["whole", "sharded"])
def test_three_machines_share_the_writing_and_the_reading(cluster, values):
    script = ["pieces=24", "size=3500000", "tally=1"]
    values = {"training__global_batch": 2, "checkpoint__every_steps": 1, **values}
    options = {"program": [FAULTY_DISK], "training__steps": 2, **values}
    jobs = on_machines(cluster, (1, 1, 1), *script, **options)
    digest = finish_all(jobs).digest
    size = sum(map(len, cluster.run.tensors(2).values()))
    assert max(tallies(*jobs)[1]) < 0.45 * 2 * size
    assert cluster.run.values(1) == cluster.run.unbroken(
        *script, training__global_batch=2, training__steps=1
    ).values(1)
    jobs = on_machines(cluster, (1, 1, 1), *script, **options)
    assert finish_all(jobs).digest == digest
    assert max(tallies(*jobs)[0]) < 0.45 * size
