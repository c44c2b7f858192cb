"""The launcher's rows. Each returns whether its target is met."""

import os
import time
from functools import partial
from pathlib import Path

from bench.measuring import (
    PEERS,
    SYNTHETIC,
    accel,
    alternate,
    family,
    figures,
    judge,
    mpirun,
    running,
    show,
    started,
    torchrun,
)
from harness import TORCH_PYTHON


def launch():
    shell = ["sh", "-c", "/bin/true & " * 4 + "wait"]
    accelerate = [TORCH_PYTHON.with_name("accelerate"), "launch", "--multi_gpu", "--no_python"]
    peers = {
        "mpirun": [*mpirun(4), "/bin/true"],
        "torchrun": [*torchrun(4), "--no-python", "/bin/true"],
        "accelerate": [*accelerate, "--num_processes", 4, "/bin/true"],
    }
    times = alternate(201, running({"accel": [*accel(4), "/bin/true"], "sh": shell}))["wall"]
    show("starting and reaping 4 workers", "s", times | alternate(3, running(peers))["wall"])
    ratio = times["accel"].median / times["sh"].median
    return judge(f"{ratio:.2f} x sh, of at most 3", ratio <= 3)


def cpu_seconds(pids):
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def cost_of_watching(command, seconds=8):
    with started(command) as process:
        time.sleep(6)
        names = {pid: Path(f"/proc/{pid}/comm").read_text().strip() for pid in family(process.pid)}
        own = [pid for pid, name in names.items() if name not in ("sleep", "synthetic")]
        assert len(names) - len(own) == 2, names
        before = cpu_seconds(own)
        time.sleep(seconds)
        cpu = (cpu_seconds(own) - before) / seconds
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in own)
        process.may_fail = True
        process.terminate()
    return {"cpu": cpu, "memory": pages * os.sysconf("SC_PAGESIZE")}


def idle():
    commands = {
        "accel": [*accel(), SYNTHETIC, "sleep_ms=50"],
        "mpirun": [*mpirun(), "sleep", 100],
        "torchrun": [*torchrun(), "--no-python", "sleep", 100],
    }
    costs = alternate(3, {name: partial(cost_of_watching, c) for name, c in commands.items()})
    show("resident memory, of all the launcher's processes", "B", costs["memory"])
    show("their share of a core", "%", costs["cpu"])
    memory, cpu = costs["memory"]["accel"].median, costs["cpu"]["accel"].median
    return judge("under 6 MB and 0.1%", memory < 6e6 and cpu < 0.001)


def outage(command):
    times = figures(command)
    return {"outage": times["recovered"] - times["killed"]}


def recover():
    trainer = [*accel(training__steps=40), SYNTHETIC, "floats=200000", "state=400000", "kill=20"]
    in_c = alternate(21, {"accel": partial(outage, trainer)})["outage"]
    show("SIGKILL to the next finished step, with a rescue of 2.4 MB, in C", "s", in_c)
    script = ["--max-restarts", 1, PEERS / "recover.py"]
    launchers = {"accel": accel(), "torchrun": [*torchrun(), "--monitor-interval", 0.01]}
    contenders = {name: partial(outage, launcher + script) for name, launcher in launchers.items()}
    in_python = alternate(15, contenders)["outage"]
    show("the same for a plain PyTorch script", "s", in_python)
    ours, theirs = (figure.median for figure in in_python.values())
    return judge(
        "100 ms in C, and no slower in Python", in_c["accel"].median <= 0.1 and ours <= theirs
    )
