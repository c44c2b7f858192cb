"""accel.Run recovers in place by itself, and rolls back all that the lost step had touched."""

import textwrap

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.kills import IN_FULL, MANY_RESTARTS, Killer, kill_count, kinds
from e2e.saved_runs import SHARDED, digests, replaced, resumes
from harness import json_lines

# It has buffers, BatchNorm, lazy state, a scheduler, an object, evaluations, hooks and logs.
PROGRAM = """
    class Items(torch.utils.data.IterableDataset):
        def __iter__(self):
            data = Noisy(94)
            return (data[index] for index in range(94))

    model, counter = Awkward(), Counter()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    with accel.Run(
        model, optimizer, Items() if STREAMS else Noisy(94), micro_batch=2, global_batch=12,
        steps=STEPS, loader_workers=LOADERS, state={"counter": counter}, scheduler=scheduler,
        batch_norm="all",
    ) as run:
        def score(batch):
            reach(run, "evaluation")
            return mse_loss(model(batch[0]), batch[1]).item()

        @run.after_step
        def evaluate(step):
            if step.number % 4 == 0:
                run.save_best(run.evaluate(score, rows(9)))

        run.evaluate(score, rows(5), name="baseline")
        for step in run:
            step.log("early", step.number)
            for x, y in step:
                loss = mse_loss(model(x), y)
                step.log("sum", x.sum())
                step.backward(loss)
                reach(run, "micro-batch")
            step.update()
            counter.state["steps"] += 1
            step.log("steps", counter.state["steps"])
            reach(run, "update")
        print(f"digest={digest(model)}{saved_digest(run) * (not STREAMS)}")
    """
SCRIPTED = """
    def reach(run, place):
        for rank, step, where in MISHAPS:
            mark = Path(f"died-{step}")
            number = run.steps_done + (where != "evaluation")
            if (rank, step, where) == (run.rank, number, place) and not mark.exists():
                mark.touch()
                if place == "update":
                    raise RuntimeError("a crash")
                os.kill(os.getpid(), signal.SIGKILL)
    """


def text_of(reach, **constants):
    lines = "".join(f"{name} = {value!r}\n" for name, value in constants.items())
    return lines + textwrap.dedent(reach) + textwrap.dedent(PROGRAM)


def metrics(folder):
    return (folder / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("streams", "loaders", "values"),
    [(False, 2, IN_ROUNDS), (True, 0, {**IN_ROUNDS, **SHARDED})],
    ids=["indexed", "stream, sharded"],
)
def test_a_loss_anywhere_in_the_loop_changes_nothing(python, tmp_path, streams, loaders, values):
    same = {"STREAMS": streams, "STEPS": 20}
    alone = python(text_of(SCRIPTED, MISHAPS=[], LOADERS=0, **same), n=1, folder="alone")
    # The others wait for rank 0, and so take in the replacement of the rank before it too.
    mishaps = [(1, 3, "micro-batch"), (0, 11, "micro-batch"), (2, 16, "evaluation")]
    job = python(text_of(SCRIPTED, MISHAPS=mishaps, LOADERS=loaders, **same), n=4, **values)
    assert len(digests(alone)) == 1 and digests(job) == digests(alone)
    assert sorted(replaced(job)) == [0, 1, 2] and not resumes(job)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "alone")


def test_an_exception_in_one_rank_is_a_loss_too_but_a_process_group_means_a_restart(python):
    job = python(
        """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(64), micro_batch=2, global_batch=8) as run:
            def after(step):
                if (step.number, run.rank) == (2, 0) and not Path("raised").exists():
                    Path("raised").touch()
                    raise RuntimeError("once")
                if step.number == 4:
                    torch.distributed.init_process_group("gloo")
                die_once(run, step, 6)
            train(run, model, after)
        """,
        n=2,
    ).finish()
    assert replaced(job) == [0] and "RuntimeError: once" in job.err
    assert resumes(job) == [6]
    assert "in place, because the program has a process group of its own" in job.err


def test_a_replacement_logs_and_tells_of_skipped_steps_as_its_peers_do(python, tmp_path):
    job = python(
        """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(64), micro_batch=2, global_batch=4, steps=30) as run:
            run.after_step(lambda step: run.log("rank", run.rank))
            for step in run:
                for x, y in step:
                    step.backward(mse_loss(model(x), y) * (1 if step.number % 2 else torch.nan))
                step.update()
                die_once(run, step, 5, rank=0)
        """,
        n=2,
        training__non_finite="skip",
    ).finish()
    assert replaced(job) == [0] and not resumes(job)
    assert [line["user"]["rank"] for line in json_lines(tmp_path / "run/metrics.jsonl")] == [0] * 30


def test_what_follows_a_break_in_an_absence_is_done_once_on_every_rank(python, tmp_path):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(64), micro_batch=2, global_batch=4) as run:
            for step in run:
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                    if run.workers > 1:
                        die_once(run, step, 6)
                step.update()
                if step.number == 6:
                    break
            model.weight.data *= 0.5
            run.evaluate(lambda batch: mse_loss(model(batch[0]), batch[1]), rows(8))
        print(f"digest={digest(model)} {step.number}")
        """
    alone, job = python(text, n=1, folder="alone"), python(text, n=2)
    assert len(digests(alone)) == 1 and digests(job) == digests(alone)
    assert "in place, because the program has left its loop by `break`" in job.err
    assert metrics(tmp_path / "run") == metrics(tmp_path / "alone")


HABITS = """
    import accel._data.streamed
    accel._data.streamed._LONGEST_REPLAY_S = 0

    class Items(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(64))

    model, data = nn.Linear(4, 1), Items() if HABIT == "replays" else rows(64)
    with accel.Run(model, sgd(model), data, micro_batch=2, global_batch=4, steps=12) as run:
        for count, step in enumerate(run):
            for x, y in [next(step)] if HABIT == "leaves" else step:
                step.backward(mse_loss(model(x), y))
                die_once(run, step, 6, rank=0)
            step.update()
            if HABIT == "counts" and count % 4 == 3:
                run.evaluate(lambda batch: 0.0, rows(8))
    """


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("leaves", "the program leaves its loop"),
        ("replays", "the stream has no state to seek by"),
        ("counts", "rank 0 is in the start of the next step"),
    ],
)
def test_habits_that_a_replacement_cannot_follow_lead_to_a_restart(python, habit, reason):
    job = python(f"HABIT = {habit!r}\n{textwrap.dedent(HABITS)}", n=2).finish()
    assert len(resumes(job)) == 1 and resumes(job)[0] >= 5
    assert f"not replaced in place, because {reason}" in job.err


PACED = """
    def reach(run, place):
        time.sleep(PACE_S * (place == "micro-batch"))
        if place == "update" and (run.steps_done + 1 == LAST or Path("enough").exists()):
            run.stop()
    """


@pytest.mark.kills
@pytest.mark.parametrize("kind", kinds("stream", in_full=["sharded"]))
def test_random_kills_change_nothing(python, tmp_path, kind):
    streams = kind == "stream"
    values = {} if streams else {**IN_ROUNDS, **SHARDED}
    same = {"STREAMS": streams, "STEPS": 10**6}
    pace = 0.4 if IN_FULL else 0.1  # of a micro-batch, so that the hooks are little of a step
    paced = text_of(PACED, PACE_S=pace, LAST=0, LOADERS=int(not streams), **same)
    job = python(paced, n=3, **values, **MANY_RESTARTS)
    assert Killer(job, tmp_path / "run", 2.5 * pace).kill(kill_count(2, 20)) >= 0.9
    (tmp_path / "enough").touch()
    job.finish()
    (tmp_path / "enough").unlink()
    last = len(json_lines(tmp_path / "run/metrics.jsonl"))
    alone = python(text_of(PACED, PACE_S=0, LAST=last, LOADERS=0, **same), n=1, folder="alone")
    assert len(digests(alone)) == 1 and digests(job) == digests(alone)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "alone")
