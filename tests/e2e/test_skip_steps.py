"""training.skip_steps passes over steps' data, and is saved."""

import numpy as np
import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import resumes
from e2e.tabular import batching, mixed_table, table, train_fixture  # noqa: F401
from harness import json_lines


@pytest.mark.parametrize("workers", [1, 3])
def test_skipped_steps_use_up_their_windows_and_compute_nothing(train, workers):
    rows = mixed_table(10, 5)
    recipe = batching(1, 4, training__epochs=3, scheduler__kind="linear")
    whole = train(rows, run="whole", **recipe)
    run = train(rows, workers, training__skip_steps="2-4,9", **recipe)
    kept = [1, 5, 6, 7, 8]
    assert run.batches() == [batch for batch in whole.batches() if batch["step"] in kept]
    assert run.column("skipped") == [step not in kept for step in range(1, 10)]
    assert run.column("samples") == [4, 4, 2] * 3
    assert run.column("loss")[1:4] == [None] * 3
    assert [run.column("lr")[step - 1] for step in kept] == whole.column("lr")[:5]
    assert not run.means[1:4].any()
    assert "skip_steps=2-4,9" in run.job.err
    assert "skip_steps" not in whole.job.err
    assert "skip_steps" not in (whole.run / "checkpoints/latest/manifest.json").read_text()


@pytest.mark.parametrize("ahead", [0, 3])
def test_a_peek_looks_past_them(train, ahead):
    recipe = batching(1, 3, training__epochs=3, training__skip_steps="1,3-6,12")
    run = train(mixed_table(10, 1), 2, peek=ahead, **recipe)
    for rank in range(2):
        coming = [{**batch, "event": "peek"} for batch in run.events("batch", rank)]
        for event in run.traces[rank]:
            if event["event"] == "batch":
                coming.pop(0)
            elif event["event"] == "peek":
                assert event == (coming[ahead] if ahead < len(coming) else {"event": "peek"})


def test_a_stream_is_read_past_them_and_may_end_in_one(train):
    rows = table([1, 3, np.nan, np.inf, 5, 7, np.nan])
    recipe = batching(1, 2, training__steps=5, scheduler__learning_rate=1)
    run = train(rows, 2, stream=True, training__skip_steps="2,4", **recipe)
    assert run.column("skipped") == [False, True, False, True, False]
    assert run.column("samples") == [2, 2, 2, 1, 2]
    assert run.column("epoch") == [0, 0, 0, 0, 1]
    assert run.weights.tolist() == [-10]


def test_they_are_kept_and_give_one_result_through_kills_and_resizes(run):
    run.stop_at(3)
    job = run.stop_at(4, training__skip_steps="6-9,13-14")
    assert "changed since the checkpoint: training.skip_steps was off and is now 6-9" in job.err
    kills = "at=sync:1:7:kill", "at=sync:0:14:kill"
    job = run.start("rounds=1", *kills, n=3, **IN_ROUNDS)
    run.ends_unbroken(job, training__skip_steps="6-9,13-14")
    assert resumes(job) == [4, 6, 13]
    assert "kept from an earlier start: training.skip_steps = 6-9,13-14" in job.err
    skipped = [line["step"] for line in json_lines(run.path / "metrics.jsonl") if line["skipped"]]
    assert skipped == [6, 7, 8, 9, 13, 14]


def test_only_steps_that_are_still_to_come_can_change(run):
    run.stop_at(8, training__skip_steps="3-4,20")
    before = run.contents()
    for steps, expected in {
        "3-4,8": "has step 8, which the checkpoint of step 8 has passed already; go back",
        "3,20": "lacks step 4, which the checkpoint of step 8 has skipped; go back",
        "off": "with accel-ctl rewind, or keep the steps up to 8 as they were (3-4,20)",
    }.items():
        assert expected in run.start(training__skip_steps=steps).finish(2).err
    assert run.contents() == before
    run.ends_unbroken(run.start(training__skip_steps="3-4,9"), training__skip_steps="3-4,9")
