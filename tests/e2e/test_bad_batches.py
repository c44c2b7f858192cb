"""A gradient that is not finite, and a short last window: neither traps a run."""

import re
import shlex

import numpy as np
import pytest

from e2e.tabular import (
    batching,
    mixed_table,
    table,
    train_fixture,  # noqa: F401
)
from harness import json_lines, settings, worker

RECIPE = batching(1, 2, training__shuffle="off", scheduler__learning_rate=1)
ROWS = table([1, 3, 5, 7, np.nan, 9, 11, 13])


@pytest.mark.parametrize("workers", [1, 3])
def test_skipping_leaves_the_update_out_and_the_data_moves_on(train, workers):
    run = train(ROWS, workers, training__non_finite="skip", **RECIPE)
    assert run.column("skipped") == [False, False, True, False]
    assert run.ends("update") == [1, 2, 3, 3]
    assert run.weights.tolist() == [-(2 + 6 + 12)]
    assert run.job.err.count("not finite at step 3 (loss 0), so the step is skipped") == 1


@pytest.mark.parametrize("workers", [0, 1, 3], ids=["no launcher", "1", "3"])
def test_a_failure_saves_the_step_before_and_its_advice_can_be_followed(
    train, launch, start, tmp_path, workers
):
    skipping = train(ROWS, run="skipping", training__non_finite="skip", **RECIPE)
    program = [worker("tabular"), "rows=8"]

    def run(advice):
        if workers:
            return launch("-n", workers, *settings(**RECIPE), *advice, *program)
        recipe = [f"ACCEL_{key.replace('__', '_').upper()}={RECIPE[key]}" for key in RECIPE]
        return start("env", *recipe, *advice, *program)

    failed = run([]).finish(1)
    assert "saved step 2, the last one finished" in failed.err
    assert "to resume, run" not in failed.err
    advice = re.search(r"run the same command with (.*?) \(for f16", failed.err + failed.out)[1]
    resumed = run(shlex.split(advice)).finish()
    assert "resuming from step 2" in resumed.err
    assert "training.non_finite was fail and is now skip" in resumed.err
    (metrics,) = tmp_path.glob("accel-runs/*/metrics.jsonl")
    assert metrics.read_bytes() == skipping.metrics_bytes


def test_skipping_for_ever_fails_and_says_so_only_at_first(train):
    run = train(
        table([np.inf]),
        status=1,
        training__non_finite="skip",
        **batching(1, 1, training__steps=500),
    )
    assert "at step 100 (loss 0), after 99 such steps in a row; mend" in run.job.err
    assert run.job.err.count("so the step is skipped") == 10
    assert json_lines(run.run / "metrics.jsonl")[-1]["step"] == 99


WINDOWS = batching(2, 4, training__epochs=3)


@pytest.mark.parametrize("stop", [1, 2])
def test_the_last_window_can_be_dropped_until_it_has_been_used(train, stop):
    rows = mixed_table(9, 5)
    dropping = train(rows, run="dropping", training__last_window="drop", **WINDOWS)
    train(rows, 2, at=stop, **WINDOWS)
    resumed = train(rows, 3, training__last_window="drop", **WINDOWS)
    assert "training.last_window was keep and is now drop" in resumed.job.err
    assert resumed.weights.tobytes() == dropping.weights.tobytes()
    assert resumed.metrics_bytes == dropping.metrics_bytes


@pytest.mark.parametrize("stream", [False, True])
def test_once_it_has_been_used_that_is_refused(train, stream):
    rows = mixed_table(9, 5)
    train(rows, at=3, stream=stream, **WINDOWS)
    refused = train(rows, status=2, stream=stream, training__last_window="drop", **WINDOWS)
    assert "the run has trained on an epoch's short last step" in refused.job.err


def test_a_run_that_has_dropped_it_can_begin_to_keep_it(train):
    rows = mixed_table(9, 5)
    train(rows, at=3, training__last_window="drop", **WINDOWS)
    resumed = train(rows, training__last_window="keep", **WINDOWS)
    assert resumed.column("samples") == [4, 4, 4, 4, 1, 4, 4, 1]


def test_keeping_it_never_runs_past_the_schedules_end_in_silence(train):
    rows, recipe = mixed_table(9, 5), {**WINDOWS, "scheduler__kind": "cosine"}
    train(rows, at=1, training__last_window="drop", **recipe)
    refused = train(rows, status=2, training__last_window="keep", **recipe)
    assert "goes beyond the schedule's end at 6; set scheduler.total = 9" in refused.job.err


def test_dropping_it_says_that_the_schedule_is_now_longer_than_the_run(train):
    rows, recipe = mixed_table(9, 5), {**WINDOWS, "scheduler__kind": "cosine"}
    train(rows, at=1, **recipe)
    resumed = train(rows, training__last_window="drop", **recipe)
    assert "before the schedule's 9, unless you set scheduler.total = 6" in resumed.job.err
