"""Workers as MPI ranks, and the runtime's transport between machines."""

import os
import re
import signal
from pathlib import Path

import pytest

from cluster.machines import BOTH, RING, finish_all
from e2e.exchanges import EXCHANGE, IN_ROUNDS, draw_layout
from e2e.saved_runs import MISHAP, resumes
from gpu.rig import LIBRARIES, MIRROR, Rig
from harness import LAUNCHER, ROOT, json_lines, wait_until


def test_a_program_that_links_mpi_gets_real_ranks(cluster):
    job = cluster.head(LAUNCHER, "-n", 3, RING, "once").finish()
    assert sorted(re.findall(r"rank (\d) of 3, pid \d+, sum 3", job.out)) == ["0", "1", "2"]
    assert not list(Path("/dev/shm").iterdir())


def test_a_killed_launcher_leaves_no_folders(cluster):
    job = cluster.head(LAUNCHER, "-n", 2, RING, env={"TMPDIR": str(cluster.folder)})
    job.until(lambda: job.out.count("sum 1") == 2, "both ranks")
    made = [*cluster.folder.glob("accel-mpi-*"), *Path("/dev/shm").glob("accel-mpi-*")]
    assert [folder.parent for folder in made] == [Path("/dev/shm")]
    job.kill()
    wait_until(lambda: not any(folder.exists() for folder in made), "the folders' removal")


def test_behind_a_wrapper_it_needs_the_flag(cluster):
    job = cluster.head(LAUNCHER, "-n", 2, "--mpi", "sh", "-c", f"{RING} once").finish()
    assert job.out.count("of 2") == 2


def test_mpi_abort_ends_the_job_with_its_status(cluster):
    jobs = [cluster.node(node, 2, RING, "abort") for node in ("n1", "n2")]
    assert re.search(r"rank 1 \(n2, .*called MPI_Abort with status 9", finish_all(jobs, 9).err)


def test_an_unchanged_mpi_program_is_restarted_after_a_kill(cluster):
    jobs = [cluster.node(node, 2, "-n", 2, "--max-restarts", 2, RING) for node in ("n1", "n2")]

    def pids(attempts):
        for job in jobs:
            job.until(lambda job=job: job.out.count("sum 6") == 2 * attempts, "all ranks")
        return dict(re.findall(r"rank (\d) of 4, pid (\d+)", jobs[0].out + jobs[1].out))

    os.kill(int(pids(1)["3"]), signal.SIGKILL)
    os.kill(int(pids(2)["0"]), signal.SIGKILL)
    pids(3)
    (cluster.folder / "enough").touch()
    assert re.findall(r"root cause: rank (\d)", finish_all(jobs).err) == ["3", "0"]


def train(cluster, counts, *command, **values):
    return finish_all(
        [
            cluster.node(
                f"n{i + 1}", len(counts), "--run-dir", cluster.run.path, "-n", n, *command, **values
            )
            for i, n in enumerate(counts)
        ]
    )


def test_a_trainer_may_call_mpi_itself(cluster):
    cluster.run.ends_unbroken(train(cluster, (2, 1), BOTH, "log=1", "at=compute:2:4:kill"))


@pytest.mark.parametrize(
    ("counts", "size", "batch"), [((1, 1), 1, 8), ((2, 1), 70001, 14), ((1, 2, 2), 300000, 6)]
)
def test_the_exact_sum_is_the_one_machine_sum(cluster, counts, size, batch):
    script = [f"size={size}", "samples=25"]
    values = {"training__global_batch": batch, "training__clip_norm": 1}
    job = train(cluster, counts, MISHAP, "log=1", *script, **values)
    cluster.run.ends_unbroken(job, *script, **values)


@pytest.mark.parametrize("seed", range(9))
def test_any_layout_of_machines_gives_the_oracles_bits(cluster, seed):
    layout = draw_layout(seed, machines=2 + seed % 2, most_workers=3)
    jobs = [
        cluster.node(
            f"n{i + 1}", len(layout.counts), "-n", n, EXCHANGE, *layout.arguments, **layout.settings
        )
        for i, n in enumerate(layout.counts)
    ]
    layout.is_checked_by(jobs)


@pytest.mark.parametrize(("mishap", "steps"), [("call=skewed", 3), ("give_up=2", 1), ("kill=3", 1)])
def test_rounds_on_two_machines_outlast_a_call_a_break_and_a_death(cluster, mishap, steps):
    script = [EXCHANGE, "samples=21", "ready=1", mishap]
    job = train(cluster, (2, 1), *script, training__global_batch=7, **IN_ROUNDS)
    assert job.out.count(f"checked={steps} mpi=1") == 2
    assert resumes(job) == [2] * (mishap == "kill=3")


def test_the_fast_sum_is_close_to_it(cluster):
    train(cluster, (3, 2), MISHAP, training__reduction="fast")
    fast, exact = (
        json_lines(run.path / "metrics.jsonl") for run in (cluster.run, cluster.run.unbroken())
    )
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in fast] == pytest.approx([line[key] for line in exact], 1e-4)


def test_state_of_each_worker_is_gathered_and_handed_back(cluster):
    script = ["state=worker_bytes", "at=boundary:0:6:stop"]
    train(cluster, (1, 2), MISHAP, "log=1", *script)
    job = train(cluster, (2, 1), MISHAP, "log=1", *script)
    cluster.run.ends_unbroken(job, script[0], n=3)


def test_an_unchanged_ddp_script_on_two_nodes_with_torchruns_flags(cluster):
    path = f"{ROOT / os.environ['TORCH_ENV']}/bin:{os.environ['PATH']}"
    flags = [
        "--nnodes=2",
        "--master_addr=n1",
        f"--master_port={cluster.port}",
        "--nproc_per_node=1",
    ]
    script = ROOT / "tests/torch/scripts/ddp.py"
    jobs = [
        cluster.on(
            f"n{rank + 1}", LAUNCHER, *flags, f"--node_rank={rank}", script, env={"PATH": path}
        )
        for rank in (0, 1)
    ]
    finish_all(jobs)
    output = jobs[0].out + jobs[1].out
    assert output.count("world=2") == 2
    assert len(set(re.findall(r"digest=(\w+)", output))) == 1
    assert max(float(loss) for loss in re.findall(r"loss=([\d.]+)", output)) < 0.01


def test_a_rank_that_leaves_without_mpi_finalize_is_no_hang(cluster):
    jobs = [cluster.node(node, 2, RING, "leave") for node in ("n1", "n2")]
    assert "rank 1 exited without MPI_Finalize" in finish_all(jobs, 1).err


@pytest.mark.skipif(not MIRROR.exists(), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    ("shape", "machines"),
    [("-N2 --gres=gpu:2", "2 machines"), ("-N1 -n2 --gpus-per-task=2", "1 machine")],
)
def test_gradients_on_two_launchers_gpus_cross_by_nccl(cluster, launch, shape, machines):
    """With the stand-ins, whose messages are files that the machines share."""
    rig = Rig(launch, cluster.folder)
    flags = [*shape.split(), LAUNCHER, "--run-dir", rig.path]
    job = cluster.head(
        "srun", *flags, MIRROR, "gpu=1", "kill=5", env={**LIBRARIES, "STANDIN_GPUS": "4"}
    )
    rig.ends_unbroken(job)
    assert f"starting 4 workers on {machines}" in job.err
    assert "resuming from step 4" in job.err
