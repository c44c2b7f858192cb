"""MPICH's programs get real ranks, and its mpiexec never starts copies that train alone."""

import os
import re
import signal
import subprocess

import pytest

from cluster.machines import MPICH, PLACE, finish_all, module, needs, places
from harness import BUILD, LAUNCHER

pytestmark = needs(MPICH)
RING, BOTH = (BUILD / "tests/mpich" / name for name in ("ring", "both"))
MPIEXEC = [MPICH / "bin/mpiexec", "-launcher", "fork"]


def ranks(*jobs):
    return sorted(
        re.findall(r"rank (\d) of (\d), pid \d+, sum (\d)", "".join(job.out for job in jobs))
    )


@pytest.mark.parametrize("count", [1, 3])
def test_a_program_that_links_it_gets_real_ranks(cluster, count):
    job = cluster.head(LAUNCHER, "-n", count, RING, "once").finish()
    assert ranks(job) == [(str(rank), str(count), str(sum(range(count)))) for rank in range(count)]


def test_mpi4py_with_the_flag(cluster):
    script = (
        "from mpi4py import MPI; world = MPI.COMM_WORLD;"
        "print(MPI.get_vendor()[0], world.rank, world.size, world.allreduce(world.rank + 1))"
    )
    job = cluster.head(LAUNCHER, "-n", 2, "--mpi", MPICH / "bin/python", "-c", script)
    assert places(job) == ["MPICH 0 2 3", "MPICH 1 2 3"]


def test_on_unequal_machines_it_is_restarted_after_a_kill(cluster):
    jobs = [
        cluster.node(node, 2, "-n", n, "--max-restarts", 1, RING)
        for node, n in (("n1", 2), ("n2", 1))
    ]
    os.kill(int(jobs[1].says(r"rank 2 of 3, pid (\d+), sum 3")[1]), signal.SIGKILL)
    jobs[1].until(lambda: jobs[1].out.count("sum 3") == 2, "the second attempt")
    (cluster.folder / "enough").touch()
    assert re.findall(r"root cause: rank (\d)", finish_all(jobs).err) == ["2"]


@pytest.mark.parametrize(
    ("manner", "status", "words"),
    [
        ("abort", 9, "called MPI_Abort with status 9"),
        ("leave", 1, "rank 1 exited without MPI_Finalize"),
    ],
)
def test_a_rank_that_aborts_or_leaves_ends_the_job(cluster, manner, status, words):
    assert words in cluster.head(LAUNCHER, "-n", 2, RING, manner).finish(status).err


def test_under_sruns_own_pmi_the_ranks_are_the_launchers(cluster):
    job = cluster.head("srun", "-N2", "-n3", "--mpi=pmi2", LAUNCHER, RING, "once").finish()
    assert ranks(job) == [(rank, "3", "3") for rank in "012"]


def test_a_trainer_may_call_it_under_one_launcher_and_is_refused_under_two(cluster):
    run = cluster.run
    run.ends_unbroken(cluster.head(LAUNCHER, "-n", 2, "--run-dir", run.path, BOTH, "log=1"))
    job = finish_all([cluster.node(node, 2, BOTH) for node in ("n1", "n2")], 2)
    assert "by Open MPI, but this program has loaded MPICH or a relative" in job.err


@pytest.mark.parametrize("starter", [MPIEXEC, [*MPIEXEC, "-pmi-port"], ["srun", "-n1", *MPIEXEC]])
def test_copies_that_its_mpiexec_starts_are_refused(cluster, starter):
    job = cluster.head(*starter, "-n", 2, LAUNCHER, "echo", "trained").finish(2)
    assert "started by the mpiexec of MPICH, Intel MPI or a relative" in job.err
    assert "trained" not in job.out


def test_its_mpiexec_may_start_launchers_that_meet_by_hand(cluster):
    meeting = ["--nodes", 2, "--rendezvous", f"localhost:{cluster.port}"]
    job = cluster.head(*MPIEXEC, "-n", 2, LAUNCHER, *meeting, RING, "once").finish()
    assert ranks(job) == [("0", "2", "1"), ("1", "2", "1")]


def test_without_the_launcher_a_trainer_says_that_it_is_alone(cluster):
    job = cluster.head(*MPIEXEC, "-n", 2, BUILD / "tests/mishap").finish()
    assert job.err.count("PMI_SIZE is 2, but without accel-launch this process trains alone") == 2


def test_hosts_refuse_its_mpirun(cluster):
    job = cluster.head(LAUNCHER, "--hosts", "n1,n2", *PLACE, env=module(MPICH)).finish(2)
    assert "the one in PATH is that of MPICH or MVAPICH" in job.err


@pytest.mark.parametrize(
    ("libraries", "words"),
    [
        (["libmpich.so.12"], " PMI_FD"),
        (["libmpifort_gnu_123.so.12", "libmpi_gnu_123.so.12"], "links Cray MPICH"),
    ],
)
def test_other_members_of_the_family_are_known_by_their_librarys_name(cluster, libraries, words):
    """Only the name matters to the launcher, so the libraries are empty."""
    source = "int main(void) { return system(\"echo ' '$(env | grep ^PMI_FD)\"); }"
    linking = ["-include", "stdlib.h", "-Wl,--no-as-needed,-rpath,$ORIGIN", *libraries]
    for flags, text in (
        *((["-shared", f"-Wl,-soname,{name}", "-o", name], "") for name in libraries),
        ([*linking, "-o", "program"], source),
    ):
        subprocess.run(
            ["cc", *flags, "-xc", "-"], input=text, text=True, cwd=cluster.folder, check=True
        )
    job = cluster.head(LAUNCHER, "-n", 2, "./program").finish(2 if "Cray" in words else 0)
    assert words in job.out + job.err
