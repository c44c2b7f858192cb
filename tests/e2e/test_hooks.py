"""Work after a step's update: hooks are done at least once, and other work is named if lost."""

import signal

import pytest

from e2e.saved_runs import resumes
from e2e.scripted import summary

HOOKS = "hooks=1"
LAST = 26


def hooked(run, rank=0):
    return sorted(int(path.name.split("-")[2]) for path in run.folder.glob(f"hooked-{rank}-*"))


def kill_once_both_are_in_the_hooks(run, step, *script, **values):
    job = run.start(HOOKS, *script, f"at=hook:*:{step}:hold", f"at=hook:1:{step}:kill", **values)
    run.await_hold(job, step, 0, 1)
    run.release(step)
    return job


@pytest.mark.parametrize("point", ["boundary", "hook"])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("step", [4, 13, LAST])
def test_hooks_that_a_death_cuts_short_run_again_and_count_once(run, point, rank, step):
    job = run.start(
        HOOKS, f"at={point}:{rank}:{step}:kill", n=3, checkpoint__every_steps=2
    ).finish()
    assert resumes(job) == [step]
    assert f"saved step {step}, whose hooks will run again" in summary(job)
    if point == "boundary":
        assert f"a rank had not reached the hooks of step {step}, so " in job.err
    assert hooked(run, rank) == list(range(1, LAST + 1))
    assert "hooks_due" not in run.manifest(LAST)
    run.ends_unbroken(job, HOOKS)


def test_a_second_death_in_the_same_hooks_loses_nothing(run):
    for rank in (0, 1):
        run.start(HOOKS, f"at=hook:{rank}:4:kill", supervisor__max_restarts=0).finish(137)
    assert run.steps_in_metrics() == [1, 2, 3]
    run.ends_unbroken(run.start(HOOKS), HOOKS)


def test_a_stop_after_the_repeated_hooks_replaces_their_rescue(run):
    run.start(HOOKS, "at=hook:1:4:kill", supervisor__max_restarts=0).finish(137)
    assert run.manifest(4)["hooks_due"]["user"].keys() >= {"index", "weight"}
    run.start(HOOKS, "at=hook:0:4:stop").finish()
    assert (run.manifest(4)["kind"], "hooks_due" in run.manifest(4)) == ("stop", False)
    (run.folder / "hooked-0-4").unlink()
    job = run.start(HOOKS).finish()
    assert 4 not in hooked(run)
    run.ends_unbroken(job, HOOKS)


def test_a_request_to_finish_outlives_a_death_in_the_hooks(run):
    job = kill_once_both_are_in_the_hooks(run, 5, "at=boundary:1:5:finish")
    assert "done steps=5 " in job.finish().out
    assert hooked(run, 1) == [1, 2, 3, 4, 5]


def test_a_program_that_has_lost_its_hooks_still_finishes_their_step(run):
    run.start(HOOKS, "at=hook:1:4:kill", supervisor__max_restarts=0).finish(137)
    assert run.start().finish().digest == run.unbroken().digest
    assert run.steps_in_metrics() == list(range(1, LAST + 1))


def test_state_that_a_hook_has_changed_is_not_rescued(run):
    job = kill_once_both_are_in_the_hooks(run, 4, "at=hook:0:4:meddle", supervisor__max_restarts=0)
    assert 'no rescue, because "weights" has changed' in summary(job.finish(137))


def test_a_stop_signal_lets_the_hooks_end_first(run):
    job = run.start(HOOKS, "at=hook:1:4:hold")
    run.await_hold(job, 4, 1)
    job.send(signal.SIGTERM)
    job.says("stopping")
    run.release(4)
    job.finish(143)
    assert hooked(run, 1) == run.steps_in_metrics() == [1, 2, 3, 4]
    assert "hooks_due" not in run.manifest(4)


def test_without_hooks_the_summary_names_the_step_whose_work_may_be_lost(run):
    text = summary(run.start("at=boundary:0:4:kill", n=3).finish())
    assert "saved step 4, the last one finished\n  rank 0 had not finished step 4, so " in text


def test_a_death_before_the_update_loses_no_such_work(run):
    text = summary(run.start("at=compute:0:4:kill", n=3).finish())
    assert "saved step 3" in text
    assert "had not finished" not in text
