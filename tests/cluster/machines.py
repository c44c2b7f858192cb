"""Starting launchers on the machines of scripts/test-cluster.sh."""

import contextlib
import itertools
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from e2e.saved_runs import Run
from harness import (
    BUILD,
    CONFIG,
    LAUNCHER,
    ROOT,
    clean_environment,
    excerpt,
    settings,
    variables_of,
    wait_until,
)

CLUSTER = ROOT / "scripts/test-cluster.sh"
RING = BUILD / "tests/mpi/ring"
BOTH = BUILD / "tests/mpi/both"
OPEN_MPI_5 = ROOT / "build/mpi-envs/openmpi5"
MPICH = ROOT / "build/mpi-envs/mpich"
NODES = ("n1", "n2", "n3")
PORTS = itertools.count(4000)

# Each worker says where it is.
PLACE = ["sh", "-c", "echo $(hostname) $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK"]

# Each attempt resumes from the step before the last crash, so each dies in its third step.
CRASHES = [f"at=compute:*:{step}:crash" for step in range(3, 13, 2)]


def needs(environment):
    return pytest.mark.skipif(not (environment / "ready").exists(), reason="needs a conda client")


def module(environment):
    """What a site's `module load` would set."""
    return {
        "PATH": f"{environment}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{environment}/lib",
    }


def places(job):
    return sorted(re.findall(r"\] (.*)", job.finish().out))


def runs_only_slurm(node):
    """Whether nothing is left there but Slurm's daemons."""
    listing = subprocess.check_output([CLUSTER, "pids", node], text=True)
    for pid in listing.split():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() not in ("slurmd\n", "slurmstepd\n"):
                return False
    return True


def only_on(node, *script):
    """A wrapper that gives the trainer these arguments too, on that node alone."""
    words = shlex.join(script)
    return ["sh", "-c", f'[ $(hostname) = {node} ] && exec "$@" {words}; exec "$@"', "-"]


def launcher_on(node):
    """The pid of the launcher that srun has started there. The node is not the batch host."""
    for pid in subprocess.check_output([CLUSTER, "pids", node], text=True).split():
        variables = (variables_of(pid) or b"").split(b"\0")
        if f"SLURM_TASK_PID={pid}".encode() in variables:
            return int(pid)
    raise AssertionError(f"no launcher on {node}")


class Cluster:
    def __init__(self, start, launch, folder):
        self._start = start
        self.folder = folder
        self.run = Run(launch, folder)
        self.port = next(PORTS)
        self.submitted = []
        self.dead = set()
        self.damaged = False
        self.env = {
            "SLURM_CONF": os.environ["SLURM_CONF"],
            "OMPI_MCA_orte_tmpdir_base": "/run/node",
            "OMPI_MCA_plm_rsh_agent": f"{CLUSTER} ssh",
            "PRTE_MCA_plm_ssh_agent": f"{CLUSTER} ssh",
        }

    def head(self, *command, env=None, **popen):
        return self._start(*command, env={**self.env, **(env or {})}, **popen)

    def on(self, node, *command, **options):
        return self.head(CLUSTER, "on", node, *command, **options)

    def node(self, node, nodes, *arguments, host="n1", env=None, **values):
        """One launcher of a job that meets by hand. The keywords are settings."""
        meeting = ["--nodes", nodes, "--rendezvous", f"{host}:{self.port}"]
        return self.on(node, LAUNCHER, *meeting, *settings(**values), *arguments, env=env)

    def cable(self, verb, node):
        subprocess.run([CLUSTER, verb, node], check=True)

    def kill(self, node):
        """A power cut. Its peers are not told, and Slurm takes minutes to notice."""
        self.damaged = True
        self.dead.add(node)
        subprocess.run([CLUSTER, "kill", node], check=True)

    def mark_down(self, node):
        """What Slurm does when it has noticed."""
        self.damaged = True
        subprocess.run([CLUSTER, "down", node], check=True)

    def revive(self, node):
        """Reboots the node unless it is up and idle. To a job on it, that is a node's failure."""
        subprocess.run([CLUSTER, "revive", node], check=True)
        self.dead.discard(node)

    def restore(self):
        """Leaves the machines as the next test expects them."""
        for job in self.submitted:
            subprocess.run(["scancel", "--quiet", job], check=True)
        for node in NODES:
            if self.damaged:
                self.revive(node)
            else:
                self.cable("mend", node)

    def slurm(self, *command):
        environment = {**clean_environment(self.folder), **self.env}
        words = [str(word) for word in command]
        return subprocess.check_output(words, cwd=self.folder, env=environment, text=True).strip()

    def sbatch(self, flags, *command):
        """Returns the job's id. Its status goes to status-ID, and its output to out-ID."""
        script = self.folder / "job.sh"
        line = shlex.join(str(word) for word in command)
        name = "${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
        script.write_text(f"#!/bin/sh\n{line} >>out-{name} 2>&1\necho $? >>status-{name}\n")
        self.submitted.append(self.slurm("sbatch", "--parsable", *flags.split(), script))
        return self.submitted[-1]

    def submit(self, *arguments, **values):
        """Submits the script that accel-config writes, and returns the job's id. The keywords are
        settings. Its output goes to out-ID, and its run folder is `run`."""
        flags = ["--output=out-%j", "--", "--run-dir", self.run.path, *settings(**values)]
        script = self.folder / "job.sh"
        script.write_text(self.head(CONFIG, "sbatch", *flags, *arguments).finish().out)
        self.submitted.append(self.slurm("sbatch", "--parsable", script))
        return self.submitted[-1]

    def job(self, job):
        """Slurm's record, such as {"JobState": "RUNNING", "Restarts": "0", "BatchHost": "n1"}."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.slurm("scontrol", "show", "job", job)))

    def await_job(self, job, **fields):
        """await_job(job, JobState="RUNNING", Restarts=1) returns the record once it says so."""

        def look():
            record = self.job(job)
            return all(record.get(key) == str(value) for key, value in fields.items()) and record

        return wait_until(look, f"job {job} to have {fields}")

    def release_nodes(self, job):
        """Ends the COMPLETING state of a job that has been requeued or cancelled. It would last
        until Slurm gave up on the dead nodes, and until the others' daemons gave up on a dead srun.
        The job's own processes are left to end by themselves."""
        assert self.job(job)["JobState"] != "RUNNING"
        for node in self.dead:
            self.mark_down(node)
        for node in set(NODES) - self.dead if self.damaged else ():
            if self.slurm("squeue", "-hj", job, "-tCG", "-w", node):
                wait_until(lambda node=node: runs_only_slurm(node), f"the job's end on {node}")
                self.revive(node)
        wait_until(lambda: self.job(job)["JobState"] != "COMPLETING", "the nodes' release")

    def start_again(self, job, reboot=()):
        """Waits for a requeue, reboots those nodes, and spares the job the two minutes that follow.
        The status of its earlier start is removed, so that batch_output waits for the next."""
        self.await_job(job, Restarts=1)
        # Without the hold, Slurm sometimes starts the job as soon as a node is marked down.
        self.slurm("scontrol", "hold", job)
        for node in reboot:
            self.revive(node)
        self.release_nodes(job)
        # Slurm tries for ten seconds to tell each node to end the earlier start. These nodes reboot
        # within that time, and an order that came late would end the new start, which has its id.
        wait_until(lambda: re.search(r"Agent count: +0\b", self.slurm("sdiag")), "Slurm's orders")
        (self.folder / f"status-{job.rpartition('_')[2]}").unlink(missing_ok=True)
        # Not at once, since credentials from the second of the requeue are revoked.
        self.slurm("scontrol", "update", f"job={job}", "StartTime=now+2")
        self.slurm("scontrol", "release", job)

    def text(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def describe(self):
        """Sections for the report of a test that has failed. Jobs that Slurm started are no jobs of
        the test's, and it often takes Slurm's logs to tell why one has ended."""
        state = Path(self.env["SLURM_CONF"]).parent
        logs = [state / "controller.log", *(state / f"slurmd-{node}.log" for node in NODES)]
        sections = []
        for path in [*logs, self.run.path / "events.jsonl", *sorted(self.folder.glob("out-*"))]:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                sections.append((path.name, excerpt(file)))
        return sections

    def batch_output(self, name, status=0):
        """Waits for the script to end with that status."""
        wait_until(lambda: self.text(f"status-{name}").endswith("\n"), "the batch script's end")
        assert self.text(f"status-{name}") == f"{status}\n", self.text(f"out-{name}")
        return self.text(f"out-{name}")


def finish_all(jobs, status=0):
    for job in jobs:
        job.finish(status)
    return jobs[0]
