"""The runtime's rows. Each returns whether its target is met."""

import statistics
import time
from functools import partial

from bench import traced
from bench.measuring import (
    ALLREDUCE,
    LIMITS,
    PEERS,
    SYNTHETIC,
    Figure,
    accel,
    alternate,
    figures,
    judge,
    mpirun,
    running,
    show,
    started,
    torchrun,
)
from harness import ROOT, TRAIN


def exchange():
    rounds = {
        floats: min(max(2**27 // floats, 9), 4001) for floats in (2**n for n in range(10, 27, 2))
    }
    ratios = []
    for floats, count in rounds.items():
        size = [f"floats={floats}", f"rounds={count}"]
        commands = {
            "accel": [*accel(), SYNTHETIC, *size],
            "Open MPI": [*mpirun(), ALLREDUCE, *size],
        }
        times = alternate(9 if floats < 2**24 else 3, running(commands))["exchange"]
        gloo = [*torchrun(), PEERS / "gloo.py", floats, min(count, 99)]
        times |= alternate(1, running({"Gloo": gloo}))["exchange"]
        if floats >= 2**18:
            times |= alternate(3, running({"memcpy on one core": [LIMITS, size[0]]}))["seconds"]
        show(f"{floats >> 8} KiB" if floats < 2**18 else f"{floats >> 18} MiB", "s", times)
        ratios.append(times["Open MPI"].median / times["accel"].median)
    mean = statistics.geometric_mean(ratios)
    return judge(
        f"{mean:.2f} x Open MPI, of 2.5, and slower at no size", mean >= 2.5 and min(ratios) >= 1
    )


def pace(command):
    """From the end of the first epoch to the end of the last, so without start-up."""
    with started(command) as process:
        ends = [time.monotonic() for line in process.stdout if "epoch " in line]
    return {"pace": 60_000 * (len(ends) - 1) / (ends[-1] - ends[0])}


def paces(rounds, commands):
    return alternate(rounds, {name: partial(pace, each) for name, each in commands.items()})["pace"]


def against_accelerate(program, target):
    results = paces(
        5, {"accel": [*accel(), program], "Accelerate": [*torchrun(), PEERS / "train.py"]}
    )
    show(f"{program.name}'s recipe on 2 workers", "/s", results)
    ratio = results["accel"].median / results["Accelerate"].median
    return judge(f"{ratio:.2f} x Accelerate, of {target}", ratio >= target)


def train():
    limit = figures([LIMITS])
    rate = limit["samples"] / limit["seconds"]
    print(f"  limit: the matrix products alone allow two cores {rate / 500:.0f} k samples/s")
    return against_accelerate(TRAIN, 3)


def torch():
    return against_accelerate(ROOT / "examples/train.py", 1.3)


def in_both_modes(*program, **values):
    return {
        mode: [*accel(training__reduction=mode, **values), *program] for mode in ("exact", "fast")
    }


def exact():
    even = paces(15, in_both_modes(TRAIN))
    show("train.bin on 2 workers", "/s", even)
    show(
        "with 30 micro-batches in a step",
        "/s",
        paces(5, in_both_modes(TRAIN, training__global_batch=1920)),
    )
    large = in_both_modes(
        SYNTHETIC, f"floats={2**22}", training__global_batch=30, training__steps=20
    )
    uneven = alternate(5, running(large))
    show("a step of 30 micro-batches of 16 MiB, with nothing to compute", "s", uneven["step"])
    show("its memory, over both workers", "B", uneven["memory"])
    cost = even["fast"].median / even["exact"].median - 1
    return judge(f"exact costs {cost:.1%}, of at most 5%", cost <= 0.05)


def checkpoint():
    commands = {
        "accel": [*accel(), SYNTHETIC, f"state={2**27}", "saves=3"],
        "with no state": [*accel(), SYNTHETIC, "saves=3"],
        "peers": [*torchrun(), PEERS / "save.py"],
        "limit": ["sh", "-c", '"$0" $1 & "$0" $1; wait', LIMITS, f"floats={2**26}"],
    }
    results = alternate(3, running(commands))
    peers = {name: results[name]["peers"] for name in ("save_state", "async_save", "with_stager")}
    limit = {"memcpy, half on each core": results["seconds"]["limit"]}
    show("training's stall for 512 MiB on 2 workers", "s", results["stall"] | peers | limit)
    ratio = results["stall"]["accel"].median / results["seconds"]["limit"].median
    return judge(f"{ratio:.2f} x a bare memcpy, of 1.2", ratio <= 1.2)


def checks():
    """The cost is far below a real step's noise, so it is timed on a state of the same size."""
    floats = 3 * 81_912_576  # distilgpt2's weights, and AdamW's two moments
    trainer = [*accel(training__steps=320), SYNTHETIC]
    commands = {
        "with nothing to compute": [*trainer, f"state={floats}"],
        "and with no state": trainer,
    }
    times = alternate(3, running(commands))["step"]
    traced.fetch_model()
    with traced.training(traced.managed(2, "--batch=2", "--tokens=64", "--accumulation=1")) as job:
        times["under Trainer"] = Figure(traced.lengths(job.await_steps(8)[1:]))
    show("a step of distilgpt2's state on 2 workers", "s", times)
    cost, empty, whole = (figure.median for figure in times.values())
    share = (cost - empty) / whole
    return judge(f"the checks take {share:.2%} of a step, of under 1%", share < 0.01)


def step():
    trainer = [*accel(training__steps=200_000), SYNTHETIC]
    commands = {"accel": trainer, "allowing recovery in place": [*trainer, "recovers=1"]}
    times = alternate(7, running(commands))["step"]
    show("an empty step on 2 workers, with metrics and supervision", "s", times)
    return judge("both under 10 us", all(figure.median < 10e-6 for figure in times.values()))
