"""Scripts written for torchrun and `accelerate launch` run with only the command's name changed."""

import os
import re
import signal

import pytest

from e2e.kills import kill_count
from harness import ROOT

SCRIPTS = ROOT / "tests/torch/scripts"
BIN = ROOT / os.environ["TORCH_ENV"] / "bin"
ACTIVATED = {
    "PATH": f"{BIN}:{os.environ['PATH']}",
    "PYTHONPATH": str(SCRIPTS),
    "HF_HUB_OFFLINE": "1",
}
# What torchrun gives for ddp.py on two workers, found once.
reference = {}


@pytest.fixture
def torchrun_digest(start, tmp_path_factory):
    if not reference:
        flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
        folder = tmp_path_factory.mktemp("torchrun")
        job = start(BIN / "torchrun", *flags, SCRIPTS / "ddp.py", env=ACTIVATED, cwd=folder)
        # Only its result matters here, not how torchrun ends.
        reference["digest"] = re.search(r"digest=([0-9a-f]{16})", job.finish(None).out)[1]
    return reference["digest"]


def losses(job):
    return [float(loss) for loss in re.findall(r"loss=([\d.]+)", job.out)]


@pytest.mark.parametrize("program", [[SCRIPTS / "ddp.py"], ["-m", "ddp"]], ids=["script", "module"])
def test_ddp_trains_to_the_weights_that_torchrun_gives(launch, torchrun_digest, program):
    job = launch("--standalone", "--nproc_per_node=2", *program, env=ACTIVATED).finish()
    assert job.out.count("world=2") == 2
    assert re.findall(r"digest=(\w+)", job.out) == [torchrun_digest] * 2
    assert max(losses(job)) < 0.01


@pytest.mark.kills
@pytest.mark.parametrize("trial", range(kill_count(2, in_full=10)))
def test_ddp_recovers_from_a_killed_worker(launch, torchrun_digest, trial):
    step, victim = 2 + 2 * trial, trial % 2
    flags = ["--nproc-per-node", 2, "--max-restarts", 1]
    job = launch(*flags, SCRIPTS / "ddp.py", step, env=ACTIVATED)
    job.says("paused")
    os.kill(job.workers()[victim], signal.SIGKILL)
    job.finish()
    assert re.search(rf"root cause: rank {victim} .*SIGKILL", job.err)
    assert len(re.findall(rf"world=2 first=({step}|{step - 1})\b", job.out)) == 2
    assert re.findall(r"digest=(\w+)", job.out) == [torchrun_digest] * 2


def test_accelerate_script_shares_its_data_among_the_workers(launch):
    flags = ["--num_processes", 2, "--num_machines", 1, "--mixed_precision", "bf16"]
    job = launch(*flags, "--dynamo_backend", "no", SCRIPTS / "with_accelerate.py", env=ACTIVATED)
    assert job.finish().out.count("world=2 precision=bf16 seen=512") == 2
    assert max(losses(job)) < 0.01


def test_trainer_script_trains_and_resumes(launch):
    for expected in ("world=2 resumed=False step=4", "world=2 resumed=True step=8"):
        job = launch("-n", 2, SCRIPTS / "with_trainer.py", env=ACTIVATED).finish()
        assert job.out.count(expected) == 2
