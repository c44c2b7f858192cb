"""Errors, hangs and deaths inside CUDA and NCCL, and builds and machines that lack them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from e2e.saved_runs import resumes
from gpu.rig import LIBRARIES, MIRROR
from harness import BUILD, ROOT


# The first group makes the connections. On two or three workers a step then has two groups
# for the partial sums, and one for the mean.
@pytest.mark.parametrize("group", [11, 13], ids=["scatter", "gather"])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_death_inside_nccl_is_aborted_and_rescued_and_the_id_is_new(rig, group, rank):
    job = rig.on_gpus(n=3, fault=f"ncclGroupEnd:{rank}:{group}:die")
    rig.ends_unbroken(job)
    assert resumes(job) == [3]
    assert len(list(rig.folder.glob("nccl-*"))) == 2


@pytest.mark.parametrize(
    ("fault", "timeout", "words"),
    [
        (
            "ncclGroupEnd:1:11:error",
            "5m",
            "rank 1 .*NCCL failed: unhandled system error: an injected",
        ),
        ("ncclGroupEnd:1:13:hang", "3", "NCCL has not finished in 3 s"),
    ],
)
def test_an_error_or_a_deadline_in_nccl_costs_one_step(rig, fault, timeout, words):
    job = rig.on_gpus(fault=fault, training__exchange_timeout=timeout)
    rig.ends_unbroken(job)
    assert re.search(f"root cause: .*{words}", job.err)
    assert resumes(job) == [3]


@pytest.mark.parametrize(("action", "status"), [("error", 1), ("hang", 1), ("die", 137)])
def test_a_communicator_that_cannot_start_is_no_hang(rig, action, status):
    fault = f"ncclCommInitRankConfig:1:1:{action}"
    job = rig.on_gpus(fault=fault, training__exchange_timeout=2).finish(status)
    assert "root cause: " in job.err
    assert "ran out" not in job.err


def test_a_broken_gpu_is_named_and_a_sound_one_rescues(rig):
    job = rig.on_gpus(fault="cuLaunchKernel:0:100:error")
    rig.ends_unbroken(job)
    assert re.search("root cause: rank 0 .*GPU 0 failed .*CUDA_ERROR_ECC_UNCORRECTABLE", job.err)
    assert "a survivor saved step" in job.err


def test_a_gpu_that_is_stuck_in_its_own_work_is_the_one_blamed(rig):
    job = rig.on_gpus(n=3, fault="cuLaunchKernel:1:1:hang", supervisor__hang_timeout=3)
    assert re.search("a hang: rank 1 .*ranks 0,2 wait for it", job.finish(124).err)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"fault": "cuMemAlloc:0:9:error"}, "the system refused them"),
     ({"env__STANDIN_FREE_BYTES": 50_000}, "48.8 KiB is available")],
)  # fmt: skip
def test_buffers_that_do_not_fit_are_counted_in_bytes(rig, options, reason):
    job = rig.on_gpus(n=1, **options).finish(1)
    assert re.search(rf"on this GPU need \d+ bytes .*, but {reason}; .*reduction = fast", job.err)


def test_an_nccl_that_cannot_be_aborted_safely_is_refused(rig):
    job = rig.on_gpus(env__STANDIN_NCCL_VERSION=21805).finish(2)
    assert "NCCL 2.19 or later, but libnccl.so.2 is version 2.18" in job.err


def test_a_blocking_nccl_is_refused(rig):
    assert "unset it" in rig.on_gpus(env__NCCL_COMM_BLOCKING=1).finish(2).err


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a driver")
def test_without_a_driver_asking_for_a_gpu_gets_one_line(start):
    (line,) = start(ROOT / "build/examples/train-cuda.bin").finish(2).err.splitlines()
    assert "the program needs a GPU, but there is no NVIDIA driver" in line


def test_with_no_visible_gpu_asking_for_one_gets_one_line(start):
    (line,) = start(MIRROR, "gpu=1", env=LIBRARIES).finish(2).err.splitlines()
    assert "the driver says CUDA_ERROR_NO_DEVICE" in line


def test_the_kernel_has_only_exactly_rounded_arithmetic():
    ptx = (BUILD / "obj/runtime/device/cuda/kernel.ptx").read_text()
    used = set(re.findall(r"\b(?:add|sub|mul|mad|fma|div|rcp)[.\w]*\.f\d+", ptx))
    assert {name.rpartition(".")[0] for name in used} == {"add.rn", "mul.rn", "div.rn"}
    assert ".ftz" not in ptx


@pytest.mark.parametrize(
    ("source", "library"),
    [("device/cuda/gpu", "stubs/libcuda.so"), ("comm/nccl/transport", "libnccl.so.2")],
)
def test_nvidias_libraries_have_every_name_that_is_looked_up(source, library):
    wanted = re.findall(rb"(?m)^(?:cu|nccl)[A-Z]\w+$", strings_of(source))
    command = ["nm", "-D", "--defined-only", f"{os.environ['CUDA']}/lib64/{library}"]
    assert len(wanted) > 10
    assert set(wanted) <= set(subprocess.check_output(command).split())


def strings_of(source):
    """Without the debugging information, which names all that the header declares."""
    return subprocess.check_output(["strings", "-d", BUILD / f"obj/runtime/{source}.o"])


def test_a_resume_on_another_model_of_gpu_draws_a_warning(rig):
    rig.on_gpus(training__steps=1).finish()
    job = rig.on_gpus(training__steps=2, env__STANDIN_MODEL="Other").finish()
    assert "the GPU was Stand-in and is Other" in job.err
