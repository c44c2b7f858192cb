"""On GPUs a run gives the bits that it gives on the host. These also run on real hardware."""

import os
import re
import signal
from pathlib import Path

import pytest

from e2e.exchanges import EXCHANGE, IN_ROUNDS, draw_layout
from e2e.saved_runs import ENDLESS, SHARDED, resumes
from gpu.rig import REAL, TRAIN_CUDA, Rig
from harness import TRAIN, json_lines


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("script", "values"),
    [
        (["size=1"], {"training__global_batch": 2}),
        (["size=5000"], {"training__clip_norm": 1}),
        (["size=70001", "overwrites=1"], {"training__global_batch": 13}),
        (["inf=3"], {"training__loss_scale": 64}),
    ],
    ids=["tiny", "clipped", "uneven", "overflow"],
)
def test_exact_sums_are_the_hosts(rig, count, script, values):
    rig.ends_unbroken(rig.on_gpus(*script, n=count, **values), *script, **values)


@pytest.mark.parametrize("seed", range(9))
def test_any_layout_of_gpus_gives_the_oracles_bits(rig, seed):
    layout = draw_layout(seed, machines=1, most_workers=4, most_micro_batches=16)
    options = {"n": layout.counts[0], "program": (EXCHANGE, "gpu=1"), **layout.settings}
    layout.is_checked_by([rig.on_gpus(*layout.arguments, **options)])


@pytest.mark.parametrize("count", [1, 3])
def test_rounds_wait_for_work_that_the_program_has_only_queued(rig, count):
    values = {"training__clip_norm": 1, **IN_ROUNDS}
    rig.ends_unbroken(rig.on_gpus("kill=5" if count > 1 else "", n=count, **values), **values)


@pytest.mark.parametrize(("mishap", "steps"), [("call=skewed", 3), ("give_up=2", 1)])
def test_rounds_outlast_a_call_and_a_break(rig, mishap, steps):
    options = {"program": (EXCHANGE, "gpu=1"), "training__global_batch": 4, **IN_ROUNDS}
    job = rig.on_gpus("samples=12", mishap, n=3, **options).finish()
    assert job.out.count(f"checked={steps}") == 3
    assert "waits in extra memory" in job.err


@pytest.mark.parametrize("script", [[], ["overwrites=1"]])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_fast_sums_are_close_to_them(rig, count, script):
    rig.on_gpus(*script, n=count, training__reduction="fast").finish()
    fast, exact = (json_lines(run.path / "metrics.jsonl") for run in (rig, rig.unbroken()))
    assert [line["grad_norm"] for line in fast] == pytest.approx(
        [line["grad_norm"] for line in exact], 1e-4
    )


@pytest.mark.parametrize("values", [{}, SHARDED], ids=["whole", "sharded"])
def test_a_killed_workers_step_is_rescued_from_a_survivors_gpu(rig, values):
    job = rig.on_gpus("kill=5", n=3, **values)
    rig.ends_unbroken(job)
    assert resumes(job) == [4]


@pytest.mark.parametrize("dealing", [{}, IN_ROUNDS], ids=["ranges", "rounds"])
@pytest.mark.parametrize(("count", "copies"), [(2, 1), (3, 2), (4, 2)])
def test_a_sharded_update_gives_the_hosts_bits(rig, count, copies, dealing):
    values = {"training__clip_norm": 1, "training__global_batch": 13}
    job = rig.on_gpus(n=count, training__shard_copies=copies, **SHARDED, **dealing, **values)
    rig.ends_unbroken(job, **values)
    assert f"sharded over {count} workers" in job.err


def test_train_cuda_saves_and_resumes_its_shards(launch, tmp_path):
    program = [TRAIN_CUDA, "--samples", 600, "--hidden", 24]
    whole, sharded = Rig(launch, tmp_path, "whole"), Rig(launch, tmp_path, "sharded")
    values = {"scheduler__total": 90, "checkpoint__every_steps": 2}
    digest = whole.on_gpus(n=1, program=program, training__steps=9, **values).finish().digest
    for steps, count, copies in ((3, 3, 2), (6, 2, 1), (9, 4, 2)):
        sharding = {**SHARDED, "training__shard_copies": copies, "training__steps": steps}
        job = sharded.on_gpus(n=count, program=program, **sharding, **values).finish()
    assert job.digest == digest
    assert sharded.values(8) == whole.values(8)


def test_checkpoints_larger_than_the_pinned_buffer_move_between_gpus_and_host(rig):
    script, saving = "size=2200000", {"checkpoint__every_steps": 1, "training__global_batch": 2}
    rig.on_gpus(script, training__steps=2, **saving).finish()
    assert rig.tensors(1) == rig.unbroken(script, training__steps=1, **saving).tensors(1)
    rig.start(script, training__steps=3, **saving).finish()
    job = rig.on_gpus(script, n=1, training__steps=4, **saving)
    rig.ends_unbroken(job, script, training__steps=4, **saving)


def test_no_thread_of_the_drivers_can_take_the_launchers_signals(rig):
    job = rig.on_gpus(n=1, training__steps=ENDLESS, launch__bind="on")
    job.until(lambda: json_lines(rig.path / "metrics.jsonl"), "a step")
    for status in Path(f"/proc/{job.pid}/task").glob("*/status"):
        blocked = int(re.search(r"SigBlk:\s*(\w+)", status.read_text())[1], 16)
        assert all(blocked >> (number - 1) & 1 for number in (signal.SIGTERM, signal.SIGCHLD))
    job.send(signal.SIGTERM)
    assert "is saved" in job.finish(143).err


@pytest.mark.parametrize("values", [{}, {**SHARDED, **IN_ROUNDS}], ids=["whole", "sharded"])
def test_a_gradient_that_is_not_finite_is_named_and_the_step_before_is_saved(rig, values):
    job = rig.on_gpus("inf=3", n=4, **values).finish(1)
    assert 'the gradient of "d" is not finite at step 3' in job.err
    assert rig.latest() == 2


def test_host_memory_that_is_said_to_be_the_gpus_is_refused(rig):
    job = rig.on_gpus("misplace=1", n=1).finish(1)
    assert '"a" is ACCEL_CUDA, but its data is on no GPU' in job.err


def test_train_cuda_follows_train_bin_and_has_one_digest(launch, tmp_path):
    size = [] if REAL else ["--samples", 1500, "--hidden", 24]
    rigs = [Rig(launch, tmp_path, f"on-{count}") for count in (1, 3)]
    jobs = [
        rig.on_gpus(*size, n=n, program=[TRAIN_CUDA]) for rig, n in zip(rigs, (1, 3), strict=True)
    ]
    host = launch("--run-dir", "host", TRAIN, *size).finish()
    assert jobs[0].finish().digest == jobs[1].finish().digest
    ours, theirs = (
        json_lines(path / "metrics.jsonl")[:30] for path in (rigs[0].path, tmp_path / "host")
    )
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], 1e-3)
    accuracies = [float(re.search(r"accuracy=(\S+)", job.out)[1]) for job in (jobs[0], host)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.01)


def test_a_kill_from_outside_during_large_exchanges_is_survived(rig):
    script, values = "size=1000000", {"training__global_batch": 2}
    job = rig.on_gpus(script, checkpoint__every_steps=2, training__steps=ENDLESS, **values)
    job.until(rig.commits, "a save")
    os.kill(job.workers()[1], signal.SIGKILL)
    job.says("resuming from")
    job.send(signal.SIGTERM)
    job.finish(143)
    values["training__steps"] = rig.latest() + 1
    rig.ends_unbroken(rig.on_gpus(script, **values), script, **values)
