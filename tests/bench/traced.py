"""A Trainer script under either launcher, followed through the trace that it writes."""

import contextlib
import os
import signal
import subprocess
import time
from datetime import datetime
from itertools import groupby, pairwise

from bench.measuring import PEERS, accel, scratch, started, torchrun
from harness import PATIENCE_S, children_of, json_lines, variables_of, workers_of

SCRIPT = PEERS / "trainer.py"
# Or each start, and each of PEFT's saves, would wait for the hub.
OFFLINE = ["env", "HF_HUB_OFFLINE=1"]


def fetch_model():
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "generation_config.json", "model.safetensors"):
        hf_hub_download("distilbert/distilgpt2", name)


def managed(workers, *options, **values):
    return [*accel(workers, **values), "--run-dir", "run", "--managed", SCRIPT, *options]


def stock(workers, *options):
    # A store that outlives an attempt has the dead workers' addresses, which would be dialled.
    fresh_store = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    restarts = ["--max-restarts", 1000, "--monitor-interval", 0.05]
    return ["env", fresh_store, *torchrun(workers), *restarts, SCRIPT, *options]


class Stuck(Exception):
    pass


class Training:
    """The running script, as its trace shows it. Times are the wall clock's, as in the events."""

    def __init__(self, launcher, folder):
        self.launcher, self.folder, self.began = launcher, folder, time.time()

    def trace(self, what):
        return [line for line in json_lines(self.folder / "trace.jsonl") if line["what"] == what]

    def steps(self, after=0):
        """Pairs of a time and a step, which counts as finished once any worker has finished it."""
        lines = sorted((line["time"], line["step"]) for line in self.trace("step"))
        firsts = (next(same) for _, same in groupby(lines, key=lambda line: line[1]))
        return [(moment, step) for moment, step in firsts if moment > after]

    def rejoins(self, after):
        events = json_lines(self.folder / "run/events.jsonl")
        times = (event["time"] for event in events if event["event"] == "rejoin")
        moments = (datetime.fromisoformat(text).timestamp() for text in times)
        return [moment for moment in moments if moment > after]

    def workers(self):
        """Rank -> pid. torchrun's workers are its own children."""
        pids = workers_of(self.launcher.pid)
        for pid in children_of(self.launcher.pid):
            for variable in (variables_of(pid) or b"").split(b"\0"):
                if variable.startswith(b"RANK="):
                    pids[int(variable[5:])] = pid
        return pids

    def until(self, condition, what, every=0.2):
        """By default it looks seldom, because the workers need the cores."""
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise Stuck(what)
            time.sleep(every)
        return value

    def await_steps(self, count, after=0):
        self.until(lambda: len(self.steps(after)) >= count, "progress")
        return self.steps(after)[:count]

    def kill(self, rank):
        pid = self.until(lambda: self.workers().get(rank), f"rank {rank}")
        moment = time.time()
        os.kill(pid, signal.SIGKILL)
        return moment


@contextlib.contextmanager
def training(command):
    with scratch() as folder, started([*OFFLINE, *command], folder, subprocess.DEVNULL) as launcher:
        try:
            yield Training(launcher, folder)
            launcher.may_fail = True
        except Stuck as stuck:
            # Leaving the block in order shows what the job has said.
            print(f"  gave up waiting for {stuck}")
        launcher.terminate()
    if not launcher.may_fail:
        raise SystemExit("the job ended without an error")


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def lengths(steps):
    return [end - start for (start, _), (end, _) in pairwise(steps)]
