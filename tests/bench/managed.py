"""What users run: one Trainer script on distilgpt2, under --managed and stock under torchrun."""

import contextlib
import os
import statistics
from functools import partial
from pathlib import Path

from bench import traced
from bench.measuring import alternate, family, judge, show

WORKERS, BATCH, TOKENS = 2, 4, 128
SHAPE = f"--batch={BATCH}", f"--tokens={TOKENS}", "--accumulation=1"
# The memory is sampled through two saves and the step after them. That disturbs, so the timing
# begins later. The third save is an ordinary one: it finds frozen weights on the disk already.
EARLY_SAVES, SAMPLED, SETTLED, SAVED = (1, 2), 3, 4, 8


def proportional_bytes(pid):
    """PSS, in which a page that processes share counts once between them."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def peak_memory(job):
    """The sum of each process's own peak, which does not depend on whether those coincide."""
    peaks, lasting = {}, []

    def sample():
        with contextlib.suppress(OSError, StopIteration):  # a helper process has ended meanwhile
            lasting[:] = family(job.launcher.pid)
            for pid in lasting if job.trace("begin") else ():
                peaks[pid] = max(peaks.get(pid, 0), proportional_bytes(pid))
        return len(job.steps()) >= SAMPLED

    job.until(sample, "the first steps", every=0.02)
    return sum(peaks.get(pid, 0) for pid in lasting)


def bytes_in(folder):
    """Without the files that it shares with an earlier checkpoint."""
    files = [file.stat() for file in folder.glob("*")]
    return sum(file.st_size for file in files if file.st_nlink == 1)


def cost_of_kill(job, began, step):
    """The time by which the run has fallen behind, once all workers have made a step together. The
    kill comes half a step after a checkpoint, which is as well as torchrun can do."""
    traced.sleep_until(began + step / 2)
    victim = job.workers()[1]
    killed = job.kill(1)

    def returns():
        lines = (line for line in job.trace("step") if line["rank"] == 1 and line["pid"] != victim)
        return [line for line in lines if line["time"] > killed]

    back = job.until(returns, "the return of rank 1")[0]
    return back["time"] - began - (back["step"] - SAVED) * step


def one_round(launch, *options):
    saves = "--save-at", *EARLY_SAVES, SAVED
    with traced.training(launch(WORKERS, *SHAPE, *saves, *options)) as job:
        memory = peak_memory(job)
        os.sync()  # or the kernel would write Trainer's folders during the timed steps
        steps = job.await_steps(SAVED)
        step = statistics.mean(traced.lengths(steps[SETTLED - 1 :]))

        def next_begins():
            moments = [line["time"] for line in job.trace("begin") if line["step"] == SAVED]
            return len(moments) == WORKERS and max(moments)

        began = job.until(next_begins, "the end of the save")
        trainers = bytes_in(job.folder / f"out/checkpoint-{SAVED}")
        ours = bytes_in(job.folder / f"run/checkpoints/step-{SAVED}")
        return {
            "step": step,
            "memory": memory,
            "folder": trainers,
            "disk": trainers + ours,
            "save": began - steps[-1][0],
            "kill": cost_of_kill(job, began, step),
        }


MEASURES = {
    "step": ("a step", "s"),
    "memory": ("the sum of the processes' peak memory, saves included", "B"),
    "folder": ("Trainer's checkpoint folder", "B"),
    "disk": ("that and what the save adds to the run folder", "B"),
    "save": ("training's stall for those", "s"),
    "kill": ("the time lost to a kill of rank 1, half a step after a checkpoint", "s"),
}


def managed():
    traced.fetch_model()
    print(f"  Trainer on distilgpt2: {WORKERS} workers, each with {BATCH} x {TOKENS} tokens a step")
    verdicts = []
    for case, options in (("all weights", []), ("LoRA", ["--lora"])):
        contenders = {
            "--managed": partial(one_round, traced.managed, *options),
            "stock, under torchrun": partial(one_round, traced.stock, *options),
        }
        results = alternate(3, contenders)
        for measure, (title, unit) in MEASURES.items():
            show(f"{case}: {title}", unit, results[measure])
            ours, theirs = (figure.median for figure in results[measure].values())
            verdicts.append(judge(f"{ours / theirs:.3f} x stock, of at most 1", ours <= theirs))
    return all(verdicts)
