"""Running the contenders in turn, and printing what they did."""

import contextlib
import os
import re
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import BUILD, LAUNCHER, ROOT, TORCH_PYTHON, clean_environment, settings

SYNTHETIC, ALLREDUCE, LIMITS = (
    BUILD / "tests/bench" / name for name in ("synthetic", "allreduce", "limits")
)
PEERS = ROOT / "tests/bench/peers"


def accel(workers=2, **values):
    return [LAUNCHER, "--cpu", "-n", workers, *settings(**values)]


def torchrun(workers=2):
    return [TORCH_PYTHON.with_name("torchrun"), "--standalone", "--nproc-per-node", workers]


def mpirun(workers=2):
    crowded = ["--oversubscribe"] if workers > len(os.sched_getaffinity(0)) else []
    return ["mpirun", "--allow-run-as-root", *crowded, "-n", workers]


@contextlib.contextmanager
def scratch():
    """In the build folder, so that checkpoints go to a real disk."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        yield Path(folder)


@contextlib.contextmanager
def started(command, folder=None, stdout=subprocess.PIPE):
    with scratch() as own, (own / "stderr").open("w+") as errors:
        environment = clean_environment(own) | {
            "PATH": f"{TORCH_PYTHON.parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}/runtime/python",
            "OMP_NUM_THREADS": "1",
        }
        words, streams = list(map(str, command)), {"stdout": stdout, "stderr": errors}
        began = time.monotonic()
        with subprocess.Popen(
            words,
            cwd=folder or own,
            env=environment,
            stdin=subprocess.DEVNULL,
            text=True,
            **streams,
        ) as process:
            process.began, process.may_fail = began, False
            try:
                yield process
            except BaseException:
                # Leaving the block waits for the process, and some of them never end by themselves.
                process.terminate()
                raise
        if process.returncode and not process.may_fail:
            raise SystemExit(f"{' '.join(words)} failed:\n{(own / 'stderr').read_text()}")


def family(pid):
    """The process and all that descend from it."""
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for task in tasks for word in task.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def figures(command, folder=None):
    """Each NAME=NUMBER that the command prints, and its `wall` time."""
    with started(command, folder) as process:
        text = process.communicate()[0]
        wall = time.monotonic() - process.began
    pairs = re.findall(r"(\w+)=([\d.e+-]+)\s", text)
    return {name: float(number) for name, number in pairs} | {"wall": wall}


UNITS = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "us")],
    "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")],
    "/s": [(1e3, "k samples/s")],
    "": [(1, "")],
    "%": [(0.01, "%")],
}


@dataclass
class Figure:
    values: list

    @property
    def median(self):
        return statistics.median(self.values)

    def text(self, unit):
        size, name = next((pair for pair in UNITS[unit] if self.median >= pair[0]), UNITS[unit][-1])
        low, middle, high = (v / size for v in (min(self.values), self.median, max(self.values)))
        return f"{middle:.3g} {name}" + (f" ({low:.3g} to {high:.3g})" if low != high else "")


def alternate(rounds, contenders):
    """Each function returns a dict of numbers. Gives measure -> contender -> Figure."""
    results = {}
    for _ in range(rounds):
        for name, function in contenders.items():
            for measure, value in function().items():
                results.setdefault(measure, {}).setdefault(name, Figure([])).values.append(value)
    return results


def running(commands):
    return {name: partial(figures, command) for name, command in commands.items()}


def show(title, unit, results):
    """Ratios are to the first."""
    print(f"  {title}")
    first = next(iter(results.values())).median
    for number, (name, figure) in enumerate(results.items()):
        ratio = f"{figure.median / first:.3g} x" if number else ""
        print(f"    {name:30}{figure.text(unit):36}{ratio}".rstrip())


def judge(words, is_met):
    print(f"  {'met' if is_met else 'MISSED'}: {words}")
    return is_met
