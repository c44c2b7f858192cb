"""The checks of the promise, with the tensors on GPUs."""

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import SHARDED
from gpu.rig import LIBRARIES, MIRROR, REAL, placement


# The first word of a tensor, and the last, which is not whole.
@pytest.mark.alarms
@pytest.mark.parametrize("index", [0, 5000])
def test_a_flipped_bit_on_a_gpu_is_found_and_its_card_named(rig, index):
    job = rig.on_gpus("size=5001", "flip=4", f"flip_at={index}", n=3, checkpoint__every_steps=2)
    rig.ends_unbroken(job, "size=5001")
    (failure,) = rig.events("failure")
    assert 'after step 4, rank 2\'s "a" differs from that of 2 other ranks' in failure["text"]
    assert REAL or "rank 2 used" in failure["text"]


@pytest.mark.parametrize("values", [{}, {**IN_ROUNDS, **SHARDED}], ids=["ranges", "sharded"])
def test_an_audit_on_gpus_changes_nothing(rig, values):
    rig.ends_unbroken(rig.on_gpus(n=3, training__audit_every=2, **values))


@pytest.mark.alarms
def test_an_audit_names_a_gpu_that_is_a_little_wrong(rig):
    job = rig.on_gpus("wrong=1", n=3, training__audit_every=2, supervisor__max_restarts=0)
    assert "the audit of step 2 has found rank 1 at fault" in job.finish(1).err


def test_a_program_on_gpus_is_verified(launch):
    env = {**LIBRARIES, "STANDIN_GPUS": "4"}
    job = launch("--verify", "-n", 2, *placement(2), MIRROR, "gpu=1", env=env)
    assert job.finish().out.endswith("verified: the same bits up to step 7\n")
