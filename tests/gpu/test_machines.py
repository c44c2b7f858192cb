"""GPU jobs on several machines, which meet on loopback. All that they exchange goes by NCCL."""

import re

import pytest

from e2e.exchanges import EXCHANGE, IN_ROUNDS, draw_layout
from e2e.saved_runs import SHARDED, resumes
from gpu.rig import MIRROR
from harness import json_lines


@pytest.mark.parametrize("seed", range(9))
def test_any_layout_of_machines_gives_the_oracles_bits_without_mpi(machines, seed):
    layout = draw_layout(seed, machines=2 + seed % 2, most_workers=3, most_micro_batches=16)
    jobs = machines(layout.counts, EXCHANGE, "gpu=1", *layout.arguments, **layout.settings)
    layout.is_checked_by(jobs)
    assert all("mpi=1" not in job.out for job in jobs)


def test_messages_by_nccl_leave_the_programs_thread_without_a_gpu_if_it_had_none(machines):
    """Its tensors lie on the host. It stops before they would need MPI."""
    for job in machines((1, 1), EXCHANGE, "only_open=1"):
        assert "mpi=0" in job.finish().out


def test_a_resumes_state_reaches_the_other_machine(rig, machines):
    """It is larger than what NCCL is given at once."""
    script, values = "size=2200000", {"training__global_batch": 2, "training__steps": 3}
    first, second = machines((1, 1), MIRROR, "gpu=1", script, "kill=3", **values)
    second.finish()
    rig.ends_unbroken(first, script, **values)
    assert resumes(first) == [2]


def test_a_death_inside_the_exchange_between_machines_costs_one_step(rig, machines):
    fault = {1: {"STANDIN_FAULT": "ncclGroupEnd:2:60:die"}}
    first, second = machines((2, 1), MIRROR, "gpu=1", env=fault, **IN_ROUNDS)
    second.finish()
    rig.ends_unbroken(first)
    assert "a survivor saved step" in first.err


@pytest.mark.parametrize(("counts", "copies"), [((2, 2), 2), ((3, 2), 1), ((2, 1, 2), 2)])
def test_a_sharded_update_crosses_machines(rig, machines, counts, copies):
    values = {**SHARDED, **IN_ROUNDS, "training__shard_copies": copies}
    first, *others = machines(counts, MIRROR, "gpu=1", **values)
    for job in others:
        job.finish()
    rig.ends_unbroken(first)


def test_fast_sums_cross_machines_too(rig, machines):
    for job in machines((2, 1), MIRROR, "gpu=1", training__reduction="fast"):
        job.finish()
    fast, exact = (json_lines(run.path / "metrics.jsonl") for run in (rig, rig.unbroken()))
    assert [line["grad_norm"] for line in fast] == pytest.approx(
        [line["grad_norm"] for line in exact], 1e-4
    )


def test_one_machine_with_an_old_nccl_is_named_and_nobody_hangs(machines):
    jobs = machines((1, 1), MIRROR, "gpu=1", env={1: {"STANDIN_NCCL_VERSION": "21805"}})
    errors = "".join(job.finish(2).err for job in jobs)
    assert re.search("NCCL 2.19 or later, but libnccl.so.2 is version 2.18", errors)
