"""SIGKILLs at random moments, and resizes. CHAOS_KILLS=50 CHAOS_SEED=N gives the long version."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from itertools import groupby

from e2e.saved_runs import ENDLESS, SHARDED

KILLS = int(os.environ.get("CHAOS_KILLS", "8"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
KILLS_PER_JOB = 4
SCRIPT = ("size=20000", "state=bytes")
RECIPE = {"scheduler__kind": "inverse_sqrt", "scheduler__warmup": 20, "training__global_batch": 14}


def await_attempt(run, job, starts, count):
    job.until(lambda: len(run.events("start")) == starts, "an attempt")
    return job.until(lambda: len(pids := job.workers()) == count and pids, "its workers")


def await_random_moment(run, job, count, chance, within):
    """One in five falls in the start-up."""
    if chance.random() < 0.8:
        run.await_progress(job, count * chance.randint(1, 12))
    moment = time.monotonic() + chance.uniform(0, within)
    while time.monotonic() < moment:
        pass


def survive(run, counts, most_victims, model=SCRIPT, pace=(), within=0.003, **saving):
    """Kills and resizes, then lets the run finish, and compares it with an unbroken one."""
    chance = random.Random(SEED)
    options = {**RECIPE, **saving, "supervisor__max_restarts": 1000}
    count, starts = 0, 0
    for first in range(0, KILLS, KILLS_PER_JOB):
        count = chance.choice([other for other in counts if other != count])
        job = run.start(*model, *pace, "trace=1", n=count, training__steps=ENDLESS, **options)
        for _ in range(min(KILLS_PER_JOB, KILLS - first)):
            starts += 1
            pids = await_attempt(run, job, starts, count)
            await_random_moment(run, job, count, chance, within)
            for rank in chance.sample(range(count), min(count, chance.randint(1, most_victims))):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[rank], signal.SIGKILL)
        starts += 1
        await_attempt(run, job, starts, count)
        run.await_progress(job, count * chance.randint(1, 12))
        job.send(signal.SIGTERM)
        job.finish(143)
    assert len(run.events("failure")) == KILLS

    steps = run.latest() + 5
    job = run.start(*model, "trace=1", n=chance.choice(counts), training__steps=steps, **options)
    run.ends_unbroken(job, *model, training__steps=steps, **RECIPE)
    assert run.steps_in_metrics() == list(range(1, steps + 1))


def repeated_steps(run):
    """For each attempt that trained, how many of its steps some worker had finished before."""
    lines = [line.split() for line in (run.folder / "trace").read_text().splitlines()]
    finished, repeats = set(), []
    for _, attempt in groupby(lines, key=lambda line: line[0]):
        steps = {int(step) for _, step in attempt}
        repeats.append(len(steps & finished))
        finished |= steps
    print(f"{KILLS} kills, {len(finished)} steps, attempts by steps repeated: {Counter(repeats)}")
    return repeats


def test_each_kill_repeats_at_most_one_step_without_regular_checkpoints(run):
    survive(run, counts=[2, 3, 4, 5], most_victims=1, checkpoint__every_time="off")
    assert {kind for _, kind in run.commits()} == {"rescue", "stop", "final"}
    assert max(repeated_steps(run)) <= 1


def test_kills_of_several_workers_during_constant_saves_change_nothing(run):
    saving = {"checkpoint__every_steps": 2, "checkpoint__keep": 1}
    survive(run, counts=[1, 2, 3, 7], most_victims=3, **saving)
    repeated_steps(run)


def test_kills_and_resizes_of_a_sharded_run_change_nothing(run):
    """A step takes 20 to 30 ms, nearly all of it in the micro-batches. How many kills miss those is
    a matter of chance, so `make bench ONLY=kills` judges that."""
    model = ("size=2000", "pieces=9", "state=bytes", "rounds=1")
    values = {**SHARDED, "training__dealing": "rounds", "checkpoint__every_steps": 7}
    survive(run, [3, 4, 5], 1, model, pace=["compute=10"], within=0.03, **values)
    repeated_steps(run)
