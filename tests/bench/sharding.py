"""What sharding saves and costs, and how the machines share the writing of a checkpoint."""

import json
import os
import random
import re
import signal
import subprocess
import time
from functools import partial
from itertools import groupby
from pathlib import Path

from bench.gradients import CLUSTER, PORTS, measure, on_machines
from bench.measuring import accel, alternate, judge, scratch, show, started
from harness import json_lines, wait_until, worker, workers_of

SHARDED = {"training__shard": "optimizer"}
KILLS = 50


def shard():
    contenders = {
        "ZeroRedundancyOptimizer": partial(measure, "zero", 4, 4),
        "accel, two copies": partial(measure, "accel", 4, 4, **SHARDED),
        "accel, one copy": partial(measure, "accel", 4, 4, **SHARDED, training__shard_copies=1),
        "accel, not sharded": partial(measure, "accel", 4, 4),
    }
    results = alternate(3, contenders)
    show("4 workers x 4: bytes per parameter", "", results["bytes"])
    show("4 workers x 4: a step", "s", results["step"])
    theirs, two, one, _ = (figure.median for figure in results["bytes"].values())
    their_step, *steps, _ = (figure.median for figure in results["step"].values())
    verdicts = [
        judge(f"two copies take {two / theirs:.2f} x its memory, of under 1", two < theirs),
        judge(f"one copy takes {one / theirs:.2f} x, of 0.8", one <= 0.8 * theirs),
        judge(
            f"a step takes at worst {max(steps) / their_step:.2f} x, of 1", max(steps) <= their_step
        ),
    ]
    return all(verdicts)


@on_machines
def writers():
    def shares(**values):
        with scratch() as folder:
            flags = [*accel(2, training__steps=1, **values), "--run-dir", folder, "--nodes", 3]
            flags += ["--rendezvous", f"n1:{next(PORTS)}"]
            program = [worker("faulty_disk"), "pieces=48", "size=30000000", "tally=1"]
            token = "ACCEL_TOKEN=known-only-to-this-benchmark"
            first, *others = (
                [CLUSTER, "on", f"n{node}", "env", token, *flags, *program] for node in (1, 2, 3)
            )
            with started(others[0]) as second, started(others[1]) as third, started(first) as head:
                outputs = [each.communicate()[0] for each in (head, second, third)]
        written = [sum(map(int, re.findall(r"written=(\d+)", output))) for output in outputs]
        return {"share": max(written) / sum(written)}

    results = alternate(1, {"not sharded": shares, "sharded": partial(shares, **SHARDED)})["share"]
    show("the most that one of 3 machines writes of 240 MB", "%", results)
    most = max(figure.median for figure in results.values())
    return judge(f"{most:.0%}, of at most 45%", most <= 0.45)


def trace_of(folder):
    """Pairs of an attempt and a step that one of its workers has finished."""
    path = Path(folder, "trace")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def kill_at_random(launcher, folder, chance):
    """Once the attempt is training, at any moment of a step. Returns once the next has begun."""
    events = folder / "run/events.jsonl"
    lines = len(trace_of(folder))
    wait_until(lambda: len(trace_of(folder)) >= lines + 15, "progress")
    starts = sum(event["event"] == "start" for event in json_lines(events))
    time.sleep(chance.uniform(0, 0.3))
    os.kill(chance.choice(list(workers_of(launcher.pid).values())), signal.SIGKILL)
    wait_until(
        lambda: sum(event["event"] == "start" for event in json_lines(events)) > starts, "a restart"
    )


def kills():
    """A step of 14 micro-batches takes 60 to 100 ms, and only its micro-batches take long."""
    chance, model = random.Random(1), [worker("mishap"), "size=20000", "pieces=9", "rounds=1"]
    recipe = {"training__global_batch": 28, "training__dealing": "rounds"}
    values = {**recipe, **SHARDED, "checkpoint__every_steps": 25, "supervisor__max_restarts": 1000}
    with scratch() as folder:
        for workers in (3, 5, 4, 3, 5):
            flags = [*accel(workers, training__steps=10**9, **values), "--run-dir", "run"]
            with started(
                [*flags, *model, "compute=20", "trace=1"], folder, subprocess.DEVNULL
            ) as job:
                for _ in range(KILLS // 5):
                    kill_at_random(job, folder, chance)
                lines = len(trace_of(folder))
                wait_until(lambda lines=lines: len(trace_of(folder)) > lines, "progress")
                job.may_fail = True
                job.terminate()
        finished, costs = set(), []
        for _, attempt in groupby(trace_of(folder), key=lambda line: line[0]):
            steps = {step for _, step in attempt}
            costs.append(len(steps & finished))
            finished |= steps
        manifest = json.loads((folder / "run/checkpoints/latest/manifest.json").read_text())
        length = {"training__steps": manifest["cursor"]["step"] + 1}
        digests = []
        for flags in (
            [*accel(3, **values, **length), "--run-dir", "run"],
            accel(1, **recipe, **length),
        ):
            with started([*flags, *model], folder) as job:
                digests += re.findall(r"digest=(\w+)", job.communicate()[0])
    # The step in flight is the one that a kill may cost, so no finished step may be repeated.
    dear = sum(cost > 0 for cost in costs)
    print(
        f"  {KILLS} kills and 4 resizes in {len(finished)} steps; digests {' and '.join(digests)}"
    )
    return judge(
        f"{KILLS - dear} kills cost at most one step, of at least {KILLS * 9 // 10}",
        dear <= KILLS // 10 and digests[0] == digests[1],
    )
