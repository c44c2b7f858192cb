"""A resume compares its steps with the first time that they were made, and its data too."""

import re

import pytest

from harness import json_lines

pytestmark = pytest.mark.alarms

SAVES = {"checkpoint__every_steps": 2, "training__steps": 9}


def kill_once_written(run, job, *steps):
    """At each step, once the one before is in the metrics. One worker makes no rescue."""
    for step in steps:
        run.await_hold(job, step, 0)
        job.until(lambda: len(json_lines(run.path / "metrics.jsonl")) == step - 1)  # noqa: B023
        run.release(step)


def dying_at(*steps):
    return [
        f"at={at}" for step in steps for at in (f"compute:0:{step}:hold", f"sync:0:{step}:kill")
    ]


@pytest.mark.parametrize("values", [SAVES, {"training__steps": 9}], ids=["resumed", "begun again"])
def test_a_replay_that_differs_is_reported_once(run, values):
    job = run.start("flaw=noisy", *dying_at(4, 8), n=1, **values)
    kill_once_written(run, job, 4, 8)
    job.finish()
    (warning,) = run.events("warning")
    words = r"step 3 differs from the first time that it was made: its gradient's norm was (\S+), "
    then, now = re.match(words + r"and is now (\S+)\. ", warning["text"]).groups()
    assert then != now


def test_a_replay_that_repeats_draws_no_word(run):
    job = run.start(*dying_at(4), n=1, **SAVES)
    kill_once_written(run, job, 4)
    run.ends_unbroken(job, training__steps=9)
    assert not run.events("warning")


def test_a_replay_with_another_rate_is_not_expected_to_repeat(run):
    values = {**SAVES, "checkpoint__every_steps": 4, "supervisor__max_restarts": 0}
    job = run.start(*dying_at(8), n=1, **values)
    kill_once_written(run, job, 8)
    job.finish(137)
    run.start(n=1, scheduler__learning_rate=0.5, **values).finish()
    assert not run.events("warning")


def test_nor_is_a_replay_of_steps_that_had_another_rate_and_were_not_saved(run):
    values = {"training__steps": 9, "supervisor__max_restarts": 0}
    run.stop_at(4, **values)
    job = run.start(*dying_at(8), n=1, scheduler__learning_rate=0.5, **values)
    kill_once_written(run, job, 8)
    job.finish(137)
    run.ends_unbroken(run.start(n=1, **values), training__steps=9)
    assert not run.events("warning") and not (run.path / "changed.json").exists()


def test_ranks_with_different_data_draw_one_warning(run):
    run.start("data=7", "data_rank=2", "at=compute:1:4:kill", n=3).finish()
    (warning,) = run.events("warning")
    assert warning["text"].startswith("the data set differs between ranks 0 and 2")


def test_a_resume_warns_if_the_data_has_changed(run):
    run.stop_at(2, "data=7")
    run.stop_at(3, "data=7", n=3)
    assert not run.events("warning")
    run.start("data=8").finish()
    (warning,) = run.events("warning")
    assert re.search(r"the data set's fingerprint was \w{16} and is \w{16}$", warning["text"])
