"""MPI uses the network on which the launchers met, and its start has a deadline.

Every machine of the cluster has Docker's bridge, on which Open MPI hangs if it is left to choose.
"""

import os
import re
import subprocess

import pytest

from cluster.machines import OPEN_MPI_5, PORTS, RING, finish_all, module, needs
from e2e.saved_runs import MISHAP
from harness import LAUNCHER

LIBRARIES = [
    pytest.param({}, id="Open MPI 4"),
    pytest.param(module(OPEN_MPI_5), id="Open MPI 5", marks=needs(OPEN_MPI_5)),
]
SHOW = ["sh", "-c", "echo uses ${OMPI_MCA_btl_tcp_if_include-its own choice}"]
OVERDUE = r"root cause: a hang: MPI has not started within cluster.join_timeout \(3 s\): "


def ip(machine, *commands):
    subprocess.run(
        ["ip", "-n", machine, "-batch", "-"], input="\n".join(commands), text=True, check=True
    )


@pytest.fixture(params=["IPv4", "IPv6"])
def routed(request, cluster):
    """Machines "east" and "west", on two subnets and with differently named interfaces. Gives the
    address of east."""
    v4 = request.param == "IPv4"
    pattern, suffix = ("10.88.{}.{}", "/24") if v4 else ("fd88:{}::{}", "/64 nodad")
    for name in ("router", "east", "west"):
        subprocess.run(["ip", "netns", "add", name], check=True)
    forwarding = "ipv4/ip_forward" if v4 else "ipv6/conf/all/forwarding"
    cluster.head(
        "ip", "netns", "exec", "router", "sh", "-c", f"echo 1 >/proc/sys/net/{forwarding}"
    ).finish()
    for subnet, name in enumerate(("east", "west"), 1):
        gateway, address = (pattern.format(subnet, last) for last in (1, 2))
        ip(
            "router",
            f"link add {name} up type veth peer name {name}0 netns {name}",
            f"address add {gateway}{suffix} dev {name}",
            f"address add fe80::1/64 nodad dev {name}",
        )
        ip(
            name,
            "link set lo up",
            "link add docker0 up type bridge",
            "address add 172.17.0.1/16 dev docker0",
            f"link set {name}0 up",
            f"address add {address}{suffix} dev {name}0",
            f"route add default via {gateway}",
        )
    yield "10.88.1.2" if v4 else "[fd88:1::2]"
    for name in ("router", "east", "west"):
        subprocess.run(["ip", "netns", "delete", name], check=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_routed_subnets_with_two_launchers_on_node_0s_machine(cluster, routed, library):
    meeting = ["--nodes", 3, "--rendezvous", f"{routed}:{cluster.port}"]
    jobs = [
        cluster.head("ip", "netns", "exec", name, LAUNCHER, *meeting, RING, "once", env=library)
        for name in ("east", "east", "west")
    ]
    finish_all(jobs)
    assert [job.out.count("sum 3") for job in jobs] == [1, 1, 1]


def networks(jobs):
    finish_all(jobs)
    return [re.search("uses (.*)", job.out)[1] for job in jobs]


def test_a_launcher_that_reaches_node_0_by_loopback_still_uses_the_network(cluster):
    """As on Debian, where a machine's own name resolves to 127.0.1.1."""
    (cluster.folder / "hosts").write_text("127.0.1.1 n1\n")
    debian = ["unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts; exec "$@"', "-"]

    def on_n1(nodes):
        meeting = ["--nodes", nodes, "--rendezvous", f"n1:{cluster.port}"]
        return [cluster.on("n1", *debian, LAUNCHER, *meeting, *SHOW) for _ in range(2)]

    assert networks([*on_n1(3), cluster.node("n2", 3, *SHOW)]) == ["eth0"] * 3
    assert networks(on_n1(2)) == ["lo"] * 2


@pytest.mark.parametrize(
    ("file", "variable", "value"),
    [
        ("unread", "OMPI_MCA_btl_tcp_if_exclude", "lo,docker0"),
        (".openmpi/mca-params.conf", "HOME", "{}"),
        ("site/etc/openmpi-mca-params.conf", "LD_LIBRARY_PATH", "{}/site/lib"),
        ("site/etc/openmpi-mca-params-override.conf", "OPAL_PREFIX", "{}/site"),
        ("mine.conf", "OMPI_MCA_mca_base_param_files", "/absent,{}/mine.conf"),
    ],
)
def test_the_users_own_choice_of_network_wins(cluster, file, variable, value):
    path = cluster.folder / file
    for folder in (path.parent, cluster.folder / "site/lib"):
        folder.mkdir(parents=True, exist_ok=True)
    path.write_text("# btl_tcp_if_include = ib0\nbtl_tcp_if_exclude=lo,docker0\n")
    env = {variable: value.format(cluster.folder)}
    jobs = [cluster.node("n1", 2, *SHOW, env=env), cluster.node("n2", 2, *SHOW)]
    assert networks(jobs) == ["its own choice", "eth0"]


def test_a_comment_or_an_open_mpi_that_is_not_in_use_is_no_choice(cluster):
    for folder in ("other/bin", "other/etc"):
        (cluster.folder / folder).mkdir(parents=True)
    (cluster.folder / "other/bin/mpirun").touch(0o755)
    (cluster.folder / "other/etc/openmpi-mca-params.conf").write_text("btl_tcp_if_exclude = lo")
    (cluster.folder / ".openmpi").mkdir()
    (cluster.folder / ".openmpi/mca-params.conf").write_text("#btl_tcp_if_include = ib0\n")
    env = {"HOME": str(cluster.folder), "PATH": f"{os.environ['PATH']}:{cluster.folder}/other/bin"}
    assert (
        networks([cluster.node(node, 2, *SHOW, env=env) for node in ("n1", "n2")]) == ["eth0"] * 2
    )


def impatient(cluster, *command, env=None):
    """Two machines whose MPI has three seconds to start, on a port of their own."""
    cluster.port = next(PORTS)
    return [
        cluster.node(node, 2, *command, env=env, cluster__join_timeout=3) for node in ("n1", "n2")
    ]


@pytest.fixture
def firewalled(cluster):
    """Gives n1 and n2 the interface "void", on which every packet vanishes."""
    for own, other in ((1, 2), (2, 1)):
        ip(
            f"n{own}",
            "link add void up type veth peer name beyond",
            "link set beyond up",
            f"address add 10.99.0.{own}/24 dev void",
            f"neighbour add 10.99.0.{other} lladdr 02:00:00:00:00:01 dev void",
        )
    yield {"OMPI_MCA_btl_tcp_if_include": "void"}
    for node in ("n1", "n2"):
        ip(node, "link delete void")


@pytest.mark.parametrize(
    ("program", "library"),
    [(MISHAP, {}), (RING, {}), pytest.param(RING, module(OPEN_MPI_5), marks=needs(OPEN_MPI_5))],
    ids=["the runtime", "a program", "a program on Open MPI 5"],
)
def test_a_network_that_leads_nowhere_is_named_at_the_deadline(
    cluster, firewalled, program, library
):
    job = finish_all(impatient(cluster, program, env=firewalled | library), 124)
    assert re.search(OVERDUE + r"ranks? [-01]+ could not connect to the others", job.err)
    assert "On n1, Open MPI's network is chosen by OMPI_MCA_btl_tcp_if_include=void" in job.err


def test_the_deadline_names_a_rank_that_never_calls_mpi_init_and_spares_a_job_that_did(cluster):
    started = impatient(cluster, RING)
    started[0].says("sum 1")
    script = f"[ $RANK = 0 ] || exec sleep 1000; exec {RING} once"
    job = finish_all(impatient(cluster, "--mpi", "sh", "-c", script), 124)
    assert re.search(OVERDUE + "rank 1 has not called MPI_Init, in which the others wait", job.err)
    # The deadline of the job that began earlier has passed too.
    (cluster.folder / "enough").touch()
    finish_all(started)


def test_a_rank_that_leaves_without_mpi_init_is_no_hang(cluster):
    script = f"[ $RANK = 1 ] || exec {RING} once"
    job = cluster.head(LAUNCHER, "-n", 2, "--mpi", "sh", "-c", script).finish(1)
    assert "rank 1 exited without MPI_Init" in job.err
