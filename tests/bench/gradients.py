"""What the gradients cost: memory, traffic, the wait for a slow link, and many small tensors."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys

from bench.measuring import (
    ALLREDUCE,
    PEERS,
    SYNTHETIC,
    accel,
    alternate,
    figures,
    judge,
    running,
    show,
    started,
)
from harness import ROOT

LOOPS = PEERS / "loops.py"
CLUSTER = ROOT / "scripts/test-cluster.sh"
NODES = "n1", "n2"
PORTS = itertools.count(5000)


def measure(kind, workers, each, **values):
    """A step's time, and the largest worker's bytes per parameter."""
    command = [
        "env",
        "SAMPLE_MEMORY=1",
        *accel(workers, **values),
        LOOPS,
        kind,
        24,
        1448,
        8,
        each,
        5,
    ]
    found = figures(command)
    return {"step": found["step"], "bytes": max(found[f"memory{r}"] for r in range(workers))}


def memory():
    misses = []
    for workers, each in itertools.product((2, 3, 4), (1, 4, 7)):
        kinds = {kind: functools.partial(measure, kind, workers, each) for kind in ("accel", "ddp")}
        results, case = alternate(2, kinds), f"{workers} workers x {each}"
        show(f"{case}: bytes per parameter", "", results["bytes"])
        show(f"{case}: a step", "s", results["step"])
        for name, both in results.items():
            misses += [f"{name} at {case}"] * (both["accel"].median > both["ddp"].median)
    return judge(", ".join(misses) or "less memory than DDP, and no slower", not misses)


def tensors():
    ratios = []
    for title, options in (("AdamW", []), ("fused AdamW", ["fused"])):
        times = alternate(3, running({"both": [*accel(1), PEERS / "tensors.py", *options]}))
        show(f"1,000 tensors under {title}", "s", {k: times[k]["both"] for k in ("plain", "accel")})
        ratios.append(times["accel"]["both"].median / times["plain"]["both"].median)
    return judge(f"at worst {max(ratios):.2f} x a plain loop, of 1.15", max(ratios) <= 1.15)


def on_machines(row):
    """Runs the row again inside the test cluster, whose machines are network namespaces."""

    @functools.wraps(row)
    def inside():
        if os.uname().nodename == "head":
            return row()
        command = [CLUSTER, "with", sys.executable, "-B", "-m", "bench", "--inside", row.__name__]
        return subprocess.run(command, check=False).returncode == 0

    return inside


def on_both(workers, *command, **values):
    """Gives the figures that node 0 prints."""
    flags = [*accel(workers, **values), "--nodes", 2, "--rendezvous", f"n1:{next(PORTS)}"]
    variables = ["env", "ACCEL_TOKEN=known-only-to-this-benchmark", "GLOO_SOCKET_IFNAME=eth0"]
    first, second = ([CLUSTER, "on", node, *variables, *flags, *command] for node in NODES)
    with started(second, stdout=subprocess.DEVNULL):
        return figures(first)


def bytes_sent():
    total = 0
    for node in NODES:
        lines = subprocess.check_output([CLUSTER, "on", node, "cat", "/proc/net/dev"], text=True)
        total += next(int(line.split()[9]) for line in lines.splitlines() if "eth0:" in line)
    return total


def sent_per_sum(run):
    """The difference between a run of 6 sums and one of 2, so that start-up does not count."""
    marks = [bytes_sent()]
    for sums in (2, 6):
        run(sums)
        marks.append(bytes_sent())
    return {"sent": (marks[2] - 2 * marks[1] + marks[0]) / 4}


@on_machines
def traffic():
    size = f"floats={2**23}"

    def by_mpi(sums):
        options = ["--allow-run-as-root", "--oversubscribe", "--mca", "plm_rsh_agent"]
        options += [f"{CLUSTER} ssh", "--mca", "orte_tmpdir_base", "/run/node"]
        # The machines have docker0, on which Open MPI would wait for ever.
        options += ["--mca", "btl_tcp_if_include", "eth0"]
        options += ["--mca", "mpi_yield_when_idle", 1, "--host", "n1:4,n2:4", "-n", 8]
        figures(["mpirun", *options, ALLREDUCE, size, f"rounds={sums // 2}"])

    def by_accel(each, dealing, sums):
        values = {"training__global_batch": 8 * each, "training__dealing": dealing}
        on_both(4, SYNTHETIC, size, "deal=1", training__steps=sums, **values)

    is_met = True
    for each, limit in ((1, 1.1), (8, 1.1), (7, 2.2)):
        runs = {"MPI_Allreduce": by_mpi}
        runs |= {
            f"in {way}": functools.partial(by_accel, each, way) for way in ("rounds", "ranges")
        }
        sent = alternate(1, {name: functools.partial(sent_per_sum, r) for name, r in runs.items()})
        show(f"32 MiB on 2 machines of 4, {each} micro-batches a worker", "B", sent["sent"])
        theirs, *ours = (figure.median for figure in sent["sent"].values())
        is_met &= judge(f"{max(ours) / theirs:.2f} x, of {limit}", max(ours) / theirs <= limit)
    return is_met


@contextlib.contextmanager
def limited_to(bytes_per_second):
    def tc(verb, *words):
        for node in NODES:
            command = [CLUSTER, "on", node, "tc", "qdisc", verb, "dev", "eth0", "root", *words]
            subprocess.run(command, check=True)

    tc("add", "tbf", "rate", f"{bytes_per_second:.0f}bps", "burst", "256kb", "latency", "100ms")
    yield
    tc("del")


@on_machines
def overlap():
    layers, width = 24, 1024
    shape, size = [layers, width, 512, 1, 7], 4 * layers * width * (width + 1)
    alone = on_both(1, LOOPS, "plain", *shape)
    rate = size / alone["backward"]
    print(f"  with no exchange a step takes {alone['step']:.2f} s, and its backward pass", end=" ")
    print(f"{alone['backward']:.2f} s; the link gets {rate / 1e6:.0f} MB/s each way")
    contenders = {
        "accel": functools.partial(on_both, 1, LOOPS, "accel", *shape),
        "DDP": functools.partial(on_both, 1, LOOPS, "ddp", *shape),
        "accel in ranges": functools.partial(
            on_both, 1, LOOPS, "accel", *shape, training__dealing="ranges"
        ),
    }
    with limited_to(rate):
        times = alternate(3, contenders)["step"]
    show("a step of 25M parameters on 2 machines of 1", "s", times)
    ratio = times["accel"].median / times["DDP"].median
    return judge(f"{ratio:.2f} x DDP's step, of 1", ratio <= 1)
