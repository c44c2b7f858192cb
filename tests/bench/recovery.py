"""What a killed worker costs a Trainer script. Each row returns whether its target is met."""

import os
import random
import statistics
import time

from bench.measuring import Figure, judge, show
from bench.traced import fetch_model, lengths, managed, sleep_until, stock, training

WORKERS = 3
# Short steps, so that a kill's cost is not lost in their noise.
JOB = WORKERS, "--lora", "--batch=2", "--tokens=64", "--accumulation=2"


def describe_job():
    cores = len(os.sched_getaffinity(0))
    print(f"  distilgpt2 with LoRA, 6 micro-batches a step; {WORKERS} workers share {cores} cores")


def kill_and_watch(job, rank):
    """Returns once the rank has finished a step again, whether by a replacement or a restart."""
    before = job.workers()
    killed = job.kill(rank)

    def returns():
        own = (line for line in job.trace("step") if line["rank"] == rank)
        return [
            line["time"] for line in own if line["time"] > killed and line["pid"] != before[rank]
        ]

    back = job.until(returns, f"the return of rank {rank}")[0]
    after, steps = job.workers(), job.steps(killed)
    result = {"outage": steps[0][0] - killed, "back": back - killed}
    rejoins = job.rejoins(killed)
    if rejoins and all(after.get(other) == pid for other, pid in before.items() if other != rank):
        result["rejoined"] = rejoins[0] - killed
        if without := lengths([step for step in steps if step[0] <= rejoins[0]]):
            result["step"] = statistics.median(without)
    return result


def random_kills(command, count):
    """The length of a step before the first kill, and what each kill has cost."""
    chance, results = random.Random(1), []
    with training(command) as job:
        step = statistics.median(lengths(job.await_steps(4)))
        for _ in range(count):
            time.sleep(chance.uniform(0, step))
            results.append(kill_and_watch(job, chance.randrange(1, WORKERS)))
    return step, results


def replace(kills=5, restarts=2):
    fetch_model()
    describe_job()
    step, in_place = random_kills(managed(*JOB), kills)
    _, restarted = random_kills(managed(*JOB, supervisor__recovery="restart"), restarts)

    def figure(measure, results=in_place):
        return Figure([result[measure] for result in results if measure in result])

    for title, measure in (
        ("SIGKILL of a rank other than 0 to the next finished step", "outage"),
        ("to the next step that this rank finishes", "back"),
    ):
        contenders = {"in place": in_place, "recovery = restart": restarted}
        show(title, "s", {name: figure(measure, each) for name, each in contenders.items()})
    kept = len(figure("rejoined").values)
    verdicts = [judge(f"the survivors kept their pids in {kept} kills of {kills}", kept == kills)]
    if not figure("step").values:
        return judge("the survivors finished no two steps alone", False)
    show("SIGKILL to the replacement's rejoining", "s", {"in place": figure("rejoined")})
    steps = {"all workers": Figure([step]), "while the replacement starts": figure("step")}
    show("a step", "s", steps)
    outage, limit = figure("outage"), 2 * figure("step").median + 0.1
    worst = max(outage.values)
    words = f"{outage.median:.2f} s, and at worst {worst:.2f}, of 2 steps + 0.1 s = {limit:.2f}"
    return all([*verdicts, judge(words, worst <= limit)])


def pace(steps):
    """The mean, since a slow step is part of a run too."""
    return statistics.mean(lengths(steps))


def best_interval(step, save, uptime):
    """Young's model, in whole steps: between two kills a job pays for its saves, and on average
    loses half of the time from one to the next."""

    def loss(steps):
        cycle = steps * step + save
        return uptime / cycle * save + cycle / 2

    return min(range(1, 1000), key=loss)


def unbroken_stock(count, period):
    """A step's length without checkpoints, and the best interval, from the saves that follow."""
    with training(stock(*JOB, "--save-at", *range(count, count + 5))) as job:
        steps = job.await_steps(count + 5)
        ends = {line["step"]: line["time"] for line in job.trace("step") if line["rank"] == 0}
        saves = [line for line in job.trace("save") if line["rank"] == 0 and line["step"] in ends]
    step, start = pace(steps[:count]), steps[0][0] - job.began
    save = statistics.median(line["time"] - ends[line["step"]] for line in saves)
    interval = best_interval(step, save, max(period - start, step))
    costs = f"a save takes {save:.3g} s, a step {step:.3g} s and a start {start:.3g} s"
    print(f"  torchrun's best save_steps is {interval}, since {costs}")
    return step, interval


def steps_kept(command, victims, period):
    """In one period for each victim, from the first finished step. A kill comes early in its
    period, so that all that it costs is inside the time."""
    with training(command) as job:
        [(start, first)] = job.await_steps(1)
        for number, rank in enumerate(victims):
            sleep_until(start + (number + 0.1) * period)
            job.kill(rank)
        end = start + len(victims) * period
        sleep_until(end)
        # The next step shows what was kept, even if the time ends in the middle of a restart.
        [(_, following)] = job.await_steps(1, after=end)
    return following - 1 - first


def goodput(period=30, kills=WORKERS, unbroken_steps=30):
    fetch_model()
    describe_job()
    chance = random.Random(1)
    turns = (chance.sample(range(WORKERS), WORKERS) for _ in range(kills))
    victims = [rank for turn in turns for rank in turn][:kills]
    with training(managed(*JOB)) as job:
        our_step = pace(job.await_steps(unbroken_steps))
    ours = steps_kept(managed(*JOB), victims, period)
    their_step, interval = unbroken_stock(unbroken_steps, period)
    theirs = steps_kept(stock(*JOB, "--save-every", interval), victims, period)
    seconds = kills * period

    def compare(title, unit, *values):
        pairs = zip(("--managed", "torchrun"), values, strict=True)
        show(title, unit, {name: Figure([value]) for name, value in pairs})

    compare("a step of an unbroken run, without checkpoints", "s", our_step, their_step)
    title = f"steps kept in {seconds} s, with a kill every {period} s of the ranks {victims}"
    compare(title, "", ours, theirs)
    shares = ours * our_step / seconds, theirs * their_step / seconds
    compare("as a share of that launcher's unbroken run", "%", *shares)
    our_loss, their_loss = (1 - share for share in shares)
    return judge(
        f"accel loses {our_loss:.0%}, of at most half of torchrun's {their_loss:.0%}",
        our_loss <= their_loss / 2,
    )
