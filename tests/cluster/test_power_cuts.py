"""The cluster's own power cuts, on which the tests of lost nodes rely."""

import select
import socket
import sys

import pytest

from harness import is_alive, wait_until

SRUN = ["srun", "--no-kill", "--kill-on-bad-exit=0"]


def test_a_killed_node_says_no_goodbye_even_when_it_is_back(cluster):
    with socket.create_server(("head", cluster.port)) as server:
        dial = f"import socket; socket.create_connection(('head', {cluster.port})).recv(1)"
        victim = cluster.on("n2", sys.executable, "-c", dial)
        bystander = cluster.on("n3", "sleep", 1000)
        with server.accept()[0] as connection:
            cluster.kill("n2")
            victim.finish(-9)
            cluster.revive("n2")
            assert cluster.slurm("srun", "-w", "n2", "hostname") == "n2"
            assert not select.select([connection], [], [], 0)[0]
    assert is_alive(bystander.pid)


@pytest.mark.parametrize("victim", ["n1", "n2"], ids=["batch-host", "other"])
def test_a_requeued_job_starts_again_on_the_nodes_that_are_left(cluster, victim):
    script = '[ -n "$SLURM_RESTART_COUNT" ] && exec hostname; echo >>started; exec sleep 1000'
    job = cluster.sbatch("-N2 --no-kill", *SRUN, "sh", "-c", script)
    wait_until(lambda: cluster.text("started") == "\n\n", "both tasks")
    assert cluster.job(job)["BatchHost"] == "n1"
    cluster.kill(victim)
    cluster.slurm("scontrol", "requeue", job)
    cluster.start_again(job)
    hosts = cluster.batch_output(job).split()[-2:]
    assert set(hosts) == {"n1", "n2", "n3"} - {victim}
