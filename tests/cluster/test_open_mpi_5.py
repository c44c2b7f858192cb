"""Open MPI 5 as the starter and as the workers' library, with accel built against the system's."""

import contextlib
import re
import signal
from pathlib import Path

from cluster.machines import OPEN_MPI_5, PLACE, RING, finish_all, module, needs, places
from e2e.saved_runs import ENDLESS, MISHAP, resumes
from harness import LAUNCHER, settings

pytestmark = needs(OPEN_MPI_5)
MODULE = module(OPEN_MPI_5)


def is_trainer(process):
    with contextlib.suppress(OSError):
        return (process / "exe").samefile(MISHAP)
    return False


def test_hosts_train_and_restart_with_its_mpirun_and_its_library(cluster):
    run = cluster.run
    script = ["log=1", "at=boundary:0:3:hold", "at=compute:2:5:kill"]
    flags = ["--hosts", "n1,n2", "-n", 2, "--run-dir", run.path]
    job = cluster.head(LAUNCHER, *flags, MISHAP, *script, env=MODULE)
    run.await_hold(job, 3, 0)
    found = [path.name for path in Path("/proc").glob("[0-9]*") if is_trainer(path)]
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in found]
    assert [f"{OPEN_MPI_5.resolve()}/lib/libmpi.so.40" in text for text in maps] == [True] * 4
    run.release(3)
    run.ends_unbroken(job)
    assert resumes(job) == [4]


def test_ctrl_c_reaches_hosts_as_a_stop_that_saves(cluster):
    run = cluster.run
    flags = ["--hosts", "n1,n2", "--run-dir", run.path, *settings(training__steps=ENDLESS)]
    job = cluster.head(LAUNCHER, *flags, MISHAP, "log=1", "trace=1", env=MODULE)
    run.await_progress(job, 6)
    job.send(signal.SIGINT)
    assert job.finish(130).err.count("to resume, run") == 1
    run.is_saved_at(run.latest())


def test_a_failure_on_hosts_gives_its_status_and_one_summary(cluster):
    script = "[ $RANK = 1 ] || exec sleep 1000; echo broken >&2; exit 7"
    job = cluster.head(LAUNCHER, "--hosts", "n1,n2", "sh", "-c", script, env=MODULE).finish(7)
    assert job.err.count("root cause: rank 1 (n2, ") == 1


def test_under_its_mpirun_with_a_task_per_worker(cluster):
    mpirun = [OPEN_MPI_5 / "bin/mpirun", "--allow-run-as-root", "--bind-to", "none"]
    job = cluster.head(*mpirun, "--host", "n1:2,n2:2", LAUNCHER, *PLACE)
    assert places(job) == ["n1 0 4 0 2 0", "n1 1 4 1 2 0", "n2 2 4 0 2 1", "n2 3 4 1 2 1"]


def test_a_program_aborts_in_its_own_words_under_the_systems_pmix_server(cluster):
    program = ["--mpi", "env", f"LD_LIBRARY_PATH={MODULE['LD_LIBRARY_PATH']}", RING, "abort"]
    job = finish_all([cluster.node(node, 2, "-n", 2, *program) for node in ("n1", "n2")], 9)
    assert re.search(r"root cause: rank 1 .* called MPI_Abort with status 9", job.err)
    assert "MPI_ABORT was invoked on rank 1" in job.err


def test_tasks_of_one_machine_reach_each_other_where_it_has_ipv6_too(cluster):
    job = cluster.head("srun", "-N2", "-n3", LAUNCHER, RING, "once", env=MODULE).finish()
    assert job.out.count("of 3") == 3
