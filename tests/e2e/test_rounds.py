"""Dealing in rounds: the same bits, and no collective call or failure makes a wait endless."""

import itertools
import re

import pytest

from e2e.exchanges import EXCHANGE, IN_ROUNDS, draw_layout
from e2e.saved_runs import resumes
from e2e.tabular import BF16, F32, batching, mixed_table, table, train_fixture  # noqa: F401
from harness import settings


@pytest.fixture
def exchange(launch):
    def start(*arguments, n=3, **values):
        values = {**IN_ROUNDS, "training__global_batch": 7, **values}
        return launch("-n", n, *settings(**values), EXCHANGE, "samples=21", "ready=1", *arguments)

    return start


@pytest.mark.threads
@pytest.mark.parametrize("seed", range(30))
def test_any_layout_on_one_machine_gives_the_oracles_bits(launch, seed):
    layout = draw_layout(seed, machines=1, most_workers=7)
    flags = ["-n", layout.counts[0], *settings(**layout.settings)]
    layout.is_checked_by([launch(*flags, EXCHANGE, *layout.arguments)])


def test_workers_take_turns_only_if_the_program_allows_it(train):
    rows, recipe = table([1] * 8), batching(1, 8, training__dealing="rounds")

    def numbers(run):
        return [[batch["number"] for batch in run.events("batch", rank)] for rank in range(3)]

    assert numbers(train(rows, 3, run="in", rounds=1, **recipe)) == [[0, 3, 6], [1, 4, 7], [2, 5]]
    plain = train(rows, 3, run="out", **recipe)
    assert numbers(plain) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert (
        "ranges are used, because the program lacks the flag ACCEL_ALLOWS_ROUNDS" in plain.job.err
    )


def test_peeking_follows_the_rounds(train):
    recipe = batching(1, 5, training__dealing="rounds")
    run = train(table([1] * 13), 3, rounds=1, peek=0, **recipe)
    for trace in run.traces:
        for before, event in itertools.pairwise(trace):
            if event["event"] == "batch":
                assert {**before, "event": "batch"} == event


@pytest.mark.parametrize("options", [{}, {"own": 1, "type": BF16}, {"stream": 1, "type": F32}])
def test_clipping_buffers_and_streams_give_the_same_run_as_in_ranges(train, options):
    rows, recipe = mixed_table(31, 5000), batching(2, 14, training__clip_norm=0.5, **options)
    ranges = train(rows, 1, run="ranges", rare=30, **recipe)
    rounds = train(rows, 3, run="rounds", rare=30, rounds=1, **IN_ROUNDS, **recipe)
    assert "go in rounds" in rounds.job.err
    assert rounds.means.tobytes() == ranges.means.tobytes()
    assert rounds.metrics_bytes == ranges.metrics_bytes


def test_a_step_without_weight_is_skipped_and_its_mean_is_zero(train):
    rows = table([2, 4, 5, 7, 6, 10], weights=[1, 1, 0, 0, 1, 1])
    run = train(rows, 3, rounds=1, **IN_ROUNDS, **batching(1, 2, training__shuffle="off"))
    assert run.means.tolist() == [[3], [0], [8]]


@pytest.mark.parametrize("state", ["worker", "forward"])
def test_state_that_depends_on_the_dealing_keeps_ranges(run, state):
    job = run.start("rounds=1", f"state={state}", **IN_ROUNDS).finish()
    assert "ranges are used, because some state is per worker, or changes in the forward" in job.err


@pytest.mark.threads
@pytest.mark.parametrize("window", [2, 7])
@pytest.mark.parametrize("where", ["first", "last", "skewed"])
def test_an_evaluation_inside_a_step_with_uneven_shares_holds_nobody_up(exchange, where, window):
    job = exchange(f"call={where}", training__global_batch=window, training__steps=3).finish()
    assert job.out.count("checked=3") == 3
    assert ("waits in extra memory" in job.err) == (where == "skewed")


@pytest.mark.threads
def test_a_step_can_be_given_up_with_each_rank_at_another_point(exchange):
    assert exchange("give_up=2").finish().out.count("checked=1") == 3


@pytest.mark.threads
def test_a_death_between_two_buckets_costs_one_step(exchange):
    job = exchange("kill=3").finish()
    assert resumes(job) == [2]
    assert job.out.count("checked=1") == 3


def test_a_rank_that_stands_still_is_blamed_and_not_those_whose_buckets_wait(exchange):
    """Rank 2 has no micro-batch, and so has gone ahead to the evaluation."""
    values = {"supervisor__hang_timeout": 1, "supervisor__max_restarts": 0}
    job = exchange("stall=2", "call=last", training__global_batch=2, **values).finish(124)
    assert re.search("a hang: rank 1 .*ranks 0,2 wait for it", job.err)


def test_a_rank_that_exits_in_a_round_is_reported(exchange):
    job = exchange("quit=2", supervisor__max_restarts=0).finish(1)
    assert re.search("root cause: rank 1 .*exited", job.err)


def test_a_slow_loader_is_named_although_the_others_wait_between_rounds(run):
    values = {"training__global_batch": 8, "training__steps": 10**9, "training__micro_batch": 1}
    job = run.start("rounds=1", "size=30000", "load=30", "slow=1", **IN_ROUNDS, **values)
    job.until(lambda: re.search("rank 1 .*data", job.err), "the warning")


@pytest.mark.parametrize(
    ("window", "workers", "cost", "counts", "batches"),
    [(8, 3, 11, "2 or 4 workers", "12 or 18"), (9, 8, 44, "3 or 9 workers", "16 or 32"),
     (1, 2, 50, "1 worker", "4")],
)  # fmt: skip
def test_uneven_shares_are_announced_with_their_cost_and_the_sizes_that_divide(
    run, window, workers, cost, counts, batches
):
    job = run.start(n=workers, **batching(2, 2 * window, training__steps=1)).finish()
    assert (
        f"costs {cost}% of the computing time; {counts} would leave none idle, as would a "
        f"new run with a global batch of {batches}\n"
    ) in job.err


def test_even_shares_are_not(run):
    assert "computing time" not in run.start(**batching(2, 8, training__steps=1)).finish().err
