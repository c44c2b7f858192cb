"""Starting launchers on the machines of scripts/test-cluster.sh."""

import itertools
import os
import re
import shlex
import subprocess

import pytest

from e2e.saved_runs import Run
from harness import BUILD, LAUNCHER, ROOT, clean_environment, settings, wait_until

CLUSTER = ROOT / "scripts/test-cluster.sh"
RING = BUILD / "tests/mpi/ring"
BOTH = BUILD / "tests/mpi/both"
OPEN_MPI_5 = ROOT / "build/mpi-envs/openmpi5"
MPICH = ROOT / "build/mpi-envs/mpich"
PORTS = itertools.count(4000)

# Each worker says where it is.
PLACE = ["sh", "-c", "echo $(hostname) $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK"]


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


class Cluster:
    def __init__(self, start, launch, folder):
        self._start = start
        self.folder = folder
        self.run = Run(launch, folder)
        self.port = next(PORTS)
        self.submitted = []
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

    def text(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def batch_output(self, name, status=0):
        """Waits for the script to end with that status."""
        wait_until(lambda: self.text(f"status-{name}").endswith("\n"), "the batch script's end")
        assert self.text(f"status-{name}") == f"{status}\n", self.text(f"out-{name}")
        return self.text(f"out-{name}")


def finish_all(jobs, status=0):
    for job in jobs:
        job.finish(status)
    return jobs[0]
