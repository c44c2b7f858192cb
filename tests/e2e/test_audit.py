"""training.audit_every: the other workers compute a micro-batch again."""

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import SHARDED, replaced, resumes

AUDITS = {"training__audit_every": 3, "training__steps": 14}


@pytest.mark.parametrize(
    ("n", "script", "values"),
    [
        (2, (), {}),
        (7, (), {}),  # some have no micro-batch of their own
        (3, ("rounds=1", "size=9000"), IN_ROUNDS),
        (5, ("rounds=1", "pieces=5"), {**IN_ROUNDS, **SHARDED}),
        (3, (), {"training__skip_steps": "5-6"}),
    ],
)
def test_an_audit_changes_neither_the_weights_nor_the_metrics(run, n, script, values):
    job = run.start(*script, n=n, **AUDITS, **values)
    run.ends_unbroken(job, *script, training__steps=14, **values)


@pytest.mark.parametrize("n", [3, 5])
def test_an_audit_leaves_a_fast_sum_as_it_is(run, n):
    fast = {"training__reduction": "fast", "training__global_batch": 8}
    run.ends_unbroken(run.start(n=n, **AUDITS, **fast), n=n, training__steps=14, **fast)


def test_a_loss_in_a_step_with_an_audit_is_recovered_in_place(run):
    job = run.start("at=compute:1:6:kill", "recovers=1", n=4, **AUDITS)
    run.ends_unbroken(job, training__steps=14)
    assert replaced(job) == [1] and not resumes(job)


@pytest.mark.alarms
@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_worker_whose_gradients_are_one_bit_wrong_is_named(run, ctl, rank):
    script = (f"wrong={rank}", "wrong_from=5", "rounds=1")
    values = {**AUDITS, "checkpoint__every_steps": 2, **(IN_ROUNDS if rank == 2 else {})}
    job = run.start(*script, n=4, **values).finish(1)
    assert [event["rank"] for event in run.events("failure")] == [rank] * 4
    assert (
        f"the audit of step 6 has found rank {rank} at fault: its result for a micro-batch differs "
        "from that of 3 other ranks, which agree. Every step after 3 is in doubt"
    ) in job.err
    assert "giving up" in job.err and resumes(job) == [2] * 3
    listed = ctl("checkpoints", run.path).finish().out.splitlines()
    assert [line.split()[:2] for line in listed] == [["step-4", "SUSPECT"], ["step-2", "sound"]]
    run.ends_unbroken(run.start(n=3, **AUDITS), training__steps=14)


@pytest.mark.alarms
def test_the_job_goes_back_to_before_the_last_audit_that_passed(run):
    """The wrong worker has spoilt step 8, which pruning would otherwise have left alone."""
    values = {**AUDITS, "checkpoint__every_steps": 2, "checkpoint__keep": 1}
    run.start("wrong=1", "wrong_from=7", n=3, supervisor__max_restarts=0, **values).finish(1)
    job = run.start(n=3, **values)
    run.ends_unbroken(job, training__steps=14)
    assert resumes(job) == [6] and "step-8 may be wrong" in job.err
    assert run.names() == ["latest", "step-12", "step-14", "step-8.doubtful-1"]
    assert not (run.path / "doubt.json").exists() and not run.events("warning")


@pytest.mark.alarms
@pytest.mark.parametrize(
    ("every", "summary", "verdict"),
    [
        (3, "step 6, which is in doubt\n", "step 6 is in doubt after the failed audit, "),
        (4, "step 4\n", "step 4 is saved; "),
    ],
)
def test_the_launcher_says_whether_the_last_checkpoint_is_in_doubt(run, every, summary, verdict):
    values = {**AUDITS, "training__audit_every": 4, "checkpoint__every_steps": every}
    job = run.start("wrong=1", "wrong_from=7", n=3, supervisor__max_restarts=0, **values).finish(1)
    assert f"the last checkpoint is {summary}" in job.err
    (line,) = [line for line in job.err.splitlines() if line.endswith("to resume, run:")]
    assert verdict in line


@pytest.mark.alarms
def test_with_no_checkpoint_from_before_that_the_run_is_suspect(run):
    values = {**AUDITS, "checkpoint__every_steps": 5}
    run.start("wrong=1", "wrong_from=4", n=3, supervisor__max_restarts=0, **values).finish(1)
    job = run.start(n=3, **values).finish()
    assert resumes(job) == [5] and "this checkpoint is suspect" in job.err
    assert "no checkpoint was from step 3 or before" in run.manifest(14)["suspect"]


@pytest.mark.alarms
def test_an_undecided_audit_keeps_the_checkpoint_from_before_the_last_that_passed(run):
    values = {**AUDITS, "checkpoint__every_steps": 2, "checkpoint__keep": 1}
    run.start("wrong=1", "wrong_from=7", **values).finish()
    assert run.steps() == [6, 14]


@pytest.mark.alarms
@pytest.mark.parametrize(
    ("n", "script", "why"),
    [(2, "wrong=1", "there is no third opinion"), (3, "flaw=noisy", "no majority agrees")],
)
def test_an_audit_that_cannot_decide_warns_once_and_makes_the_run_suspect(run, n, script, why):
    job = run.start(script, n=n, **AUDITS).finish()
    reason = (
        "in the audit of step 3, ranks 0 and 1 got different results for one micro-batch, "
        f"and {why}"
    )
    assert job.err.count("in the audit") == 1 and reason in job.err
    assert run.manifest(14)["suspect"].startswith(reason)


@pytest.mark.alarms
def test_a_wrong_weight_that_an_audit_meets_first_is_named_as_that(run):
    script = ("at=boundary:2:2:flip", "flip=22", "size=600000")
    job = run.start(*script, n=3, training__audit_every=3, training__steps=4)
    run.ends_unbroken(job, script[2], training__steps=4)
    assert 'after step 2, rank 2\'s "weights" differs' in job.err and "audit of" not in job.err


@pytest.mark.parametrize(
    ("state", "why"), [("worker", "is per worker"), ("forward", "changes in the forward pass")]
)
def test_an_audit_is_refused_where_workers_may_differ(run, state, why):
    assert f'but "extra" {why}' in run.start(f"state={state}", **AUDITS).finish(2).err


def test_an_audit_on_one_worker_says_that_it_does_nothing(run):
    assert "does nothing on one worker" in run.start(n=1, **AUDITS).finish().err
