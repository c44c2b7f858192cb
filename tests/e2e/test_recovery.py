"""Recovery in place: the survivors of a loss go on, and the replacement joins them."""

import json
import re
import signal

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import RESTARTS, SHARDED, resumes
from harness import json_lines

RECOVERS = "recovers=1"
PIECES = ("size=2000", "pieces=9")
LAST_STEP = "all ranks take part in the last step"
# The replacement stays away until the test releases step 0.
STAYS_AWAY = "at=start:*:0:hold"


def in_place(run, job, *ranks):
    """Checks that these ranks were replaced, and that nobody else started again."""
    assert sorted(event["rank"] for event in run.events("replace")) == sorted(ranks), job.err
    assert len(run.events("start")) == 1 and not resumes(job), job.err


def of_ranks(ctl, run, key):
    status = json.loads(ctl("status", "--json", run.path).finish().out)
    return [rank.get(key) for rank in status["ranks"]]


def await_step(run, job, step):
    job.until(lambda: len(json_lines(run.path / "metrics.jsonl")) >= step, f"step {step}")


@pytest.mark.threads
@pytest.mark.parametrize("dealing", [{}, IN_ROUNDS], ids=["ranges", "rounds"])
@pytest.mark.parametrize("point", ["compute", "sync", "update", "evaluation", "hook"])
def test_the_others_finish_the_run_with_one_replacement(run, point, dealing):
    script = ("state=bytes", "hooks=1", "evaluate=2", "rounds=1")
    job = run.start(*script, RECOVERS, f"at={point}:1:4:kill", n=3, **dealing)
    run.ends_unbroken(job, *script)
    in_place(run, job, 1)
    assert [kind for _, kind in run.commits()] == ["final"]


def test_steps_are_finished_while_the_rank_is_absent_and_the_records_say_so(run, ctl):
    job = run.start(RECOVERS, "at=compute:2:4:crash", STAYS_AWAY, n=3)
    job.says(f"wait after step 25 for the replacement, because {LAST_STEP}")
    await_step(run, job, 25)
    job.until(lambda: of_ranks(ctl, run, "phase") == ["waiting", "waiting", "absent"], "the wait")
    run.release(0)
    run.ends_unbroken(job)
    in_place(run, job, 2)
    assert re.search(r"root cause: rank 2 .* SIGSEGV at step 4 in \"compute\"", job.err)
    (rejoin,) = run.events("rejoin")
    assert (rejoin["rank"], rejoin["step"]) == (2, 25) and rejoin["seconds"] > 0


def test_a_wait_for_the_replacement_delays_a_save_aloud_and_is_no_useful_time(run, ctl):
    job = run.start(RECOVERS, "at=compute:0:4:kill", STAYS_AWAY, n=3)
    job.says("the others wait in step 4")
    save = ctl("save", run.path)
    save.says("a worker is being replaced, and the save may have to wait")
    job.until(lambda: of_ranks(ctl, run, "phase") == ["absent", "waiting", "waiting"], "the wait")
    began = of_ranks(ctl, run, "absent_seconds")[0]
    job.until(lambda: of_ranks(ctl, run, "absent_seconds")[0] > began + 1, "a second of waiting")
    run.release(0)
    run.ends_unbroken(job)
    assert "is saved" in save.finish().out and save.err.count("\n") == 1
    report = json.loads(ctl("report", "--json", run.path).finish().out)
    assert 0 < report["useful_seconds"] < report["seconds"] - 1


def test_the_replacement_takes_part_in_a_last_step_that_has_begun(run):
    job = run.start(RECOVERS, "at=compute:1:26:kill", n=3)
    run.ends_unbroken(job)
    in_place(run, job, 1)
    assert f"wait in step 26 for the replacement, because {LAST_STEP}" in job.err


def test_an_early_end_waits_for_the_replacement(run):
    job = run.start(RECOVERS, "at=compute:1:4:kill", "at=boundary:0:9:finish", STAYS_AWAY, n=3)
    job.says("wait after step 9 for the replacement, because the loop ends there")
    run.release(0)
    run.ends_unbroken(job, training__steps=9)
    in_place(run, job, 1)


@pytest.mark.parametrize(
    ("point", "joins_at", "waits"),
    [("compute", 3, "in step 4"), ("update", 4, "after step 4"), ("boundary", 4, "after step 4")],
)
def test_rank_0_is_waited_for_and_misses_none_of_its_hooks(run, point, joins_at, waits):
    script = ("state=bytes", "hooks=1")
    job = run.start(*script, RECOVERS, f"at={point}:0:4:kill", n=3).finish()
    assert all((run.folder / f"hooked-0-{step}").exists() for step in range(1, 27))
    run.ends_unbroken(job, *script)
    in_place(run, job, 0)
    assert f"wait {waits} for the replacement, because programs give rank 0 duties" in job.err
    assert run.events("rejoin")[0]["step"] == joins_at


def test_rank_0_makes_its_request_of_the_step_in_which_it_died(run):
    job = run.start(RECOVERS, "at=compute:0:4:kill", "at=boundary:0:4:finish", n=3)
    run.ends_unbroken(job, training__steps=4)
    in_place(run, job, 0)


@pytest.mark.threads
def test_several_are_lost_at_once(run):
    kills = [f"at=compute:{rank}:4:kill" for rank in (0, 2, 3)]
    holds = [f"at=compute:{rank}:4:hold" for rank in (0, 2, 3)]
    job = run.start("state=bytes", RECOVERS, *holds, *kills, n=4)
    run.await_hold(job, 4, 0, 2, 3)
    run.release(4)
    run.ends_unbroken(job, "state=bytes")
    in_place(run, job, 0, 2, 3)


@pytest.mark.threads
@pytest.mark.parametrize("point", ["start", "adopt"])
def test_a_replacement_that_dies_is_replaced(run, point):
    job = run.start("state=bytes", RECOVERS, "at=sync:1:4:kill", f"at={point}:1:0:kill", n=3)
    run.ends_unbroken(job, "state=bytes")
    in_place(run, job, 1, 1)


def test_a_donor_that_dies_while_it_gives_the_state_is_replaced_too(run):
    mishaps = ("at=sync:1:4:kill", STAYS_AWAY, "at=save:0:25:kill")
    job = run.start("state=bytes", RECOVERS, *mishaps, n=3)
    job.says(LAST_STEP)
    run.release(0)
    run.ends_unbroken(job, "state=bytes")
    in_place(run, job, 1, 0)


def test_a_worker_that_hangs_is_replaced(run):
    job = run.start(RECOVERS, "at=compute:1:4:hold", n=3, supervisor__hang_timeout="3s")
    run.ends_unbroken(job)
    in_place(run, job, 1)
    assert run.events("failure")[0]["cause"] == "hang"


@pytest.mark.threads
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("point", ["compute", "update"])
def test_a_sharded_run_gets_a_lost_shard_from_its_other_owner(run, point, rank):
    script = (*PIECES, "rounds=1")
    job = run.start(*script, RECOVERS, f"at={point}:{rank}:4:kill", n=4, **SHARDED, **IN_ROUNDS)
    run.ends_unbroken(job, *script)
    in_place(run, job, rank)
    assert run.values(26) == run.unbroken(*script).values(26)


@pytest.mark.parametrize("values", [{}, SHARDED], ids=["replicated", "sharded"])
def test_checkpoints_that_fall_due_in_an_absence_are_written_at_their_steps(run, values):
    script = (*PIECES, "hooks=1", "best=5")
    saving = {"checkpoint__every_steps": 6, "checkpoint__keep": "all"}
    job = run.start(*script, RECOVERS, "at=sync:1:2:kill", STAYS_AWAY, n=4, **saving, **values)
    job.says(LAST_STEP)
    assert run.steps() == [6, 12, 18, 24]
    best = json.loads((run.checkpoints / "best/manifest.json").read_text())
    assert best["cursor"]["step"] == 25
    run.release(0)
    job.finish()
    other = run.unbroken(*script, **saving)
    assert all(run.values(step) == other.values(step) for step in (6, 12, 18, 24, 26))
    assert run.names() == other.names()
    in_place(run, job, 1)


@pytest.mark.threads
def test_a_save_that_rank_0_dies_in_is_made_again(run):
    job = run.start("state=bytes", RECOVERS, "at=save:0:8:kill", n=3, checkpoint__keep_every=8)
    run.ends_unbroken(job, "state=bytes")
    in_place(run, job, 0)
    assert run.values(8) == run.unbroken("state=bytes", training__steps=8).values(8)


def test_a_program_with_collective_calls_of_its_own_makes_them_with_all_ranks(run):
    job = run.start("sum=2", RECOVERS, "at=compute:1:4:kill", n=3)
    run.ends_unbroken(job)
    in_place(run, job, 1)
    assert "in step 4 for the replacement, because the loop makes collective calls" in job.err


def test_a_fast_reduction_keeps_the_bits_of_its_worker_count(run):
    values = {"training__reduction": "fast", "training__global_batch": 14}
    job = run.start(RECOVERS, "at=compute:1:4:kill", n=3, **values)
    run.ends_unbroken(job, n=3, **values)
    in_place(run, job, 1)


@pytest.mark.parametrize(
    ("script", "values", "why"),
    [
        (["at=compute:1:4:kill", "sum=0"], {}, "a collective call before its loop"),
        (["at=compute:1:4:kill", "state=forward"], {}, "changes in the forward pass"),
        (["at=compute:1:4:kill", "late=1"], {}, "some state is per worker"),
        (["at=hook:0:4:kill", "hooks=1"], {}, "rank 0 was lost in a step's hooks"),
        (["at=sync:1:4:kill", "sum=6", STAYS_AWAY], {}, "needed all ranks"),
        (["at=compute:1:4:kill", *PIECES], {**SHARDED, "training__shard_copies": 1}, "copies is 1"),
    ],
)
def test_what_cannot_be_done_in_place_restarts_and_says_why(run, script, values, why):
    job = run.start(*script, RECOVERS, n=3, **values)
    run.ends_unbroken(job, *(word for word in script if not word.startswith("at=")))
    assert len(run.events("start")) == 2
    assert re.search(f"in place, because .*{why}", job.err), job.err


def test_the_loss_of_both_owners_of_a_shard_goes_back_to_a_checkpoint(run):
    kills = ("at=sync:1:4:kill", "at=sync:3:6:kill", STAYS_AWAY)
    job = run.start(*PIECES, RECOVERS, *kills, n=4, checkpoint__every_steps=5, **SHARDED)
    run.ends_unbroken(job, *PIECES)
    assert resumes(job) == [5] and "all owners of rank 1's shard were lost" in job.err


@pytest.mark.parametrize("script", [[], [RECOVERS]])
def test_a_restart_is_what_the_setting_or_a_program_without_the_flag_gets(run, script):
    values = RESTARTS if script else {}
    job = run.start(*script, "at=compute:1:4:kill", n=3, **values)
    run.ends_unbroken(job)
    assert resumes(job) == [3] and "in place" not in job.err and not run.events("replace")


@pytest.mark.parametrize("workers", [2, 4])
def test_a_fault_that_follows_a_micro_batch_ends_the_job_and_loses_no_step(run, workers):
    job = run.start(RECOVERS, "poison=5", "at=compute:0:5:hold", STAYS_AWAY, n=workers)
    job.says("is being replaced")
    run.release(5)
    job.finish(128 + signal.SIGSEGV)
    assert len(run.events("replace")) == 1 and len(run.events("start")) == 1
    assert "micro-batch 3" in job.err and run.latest() == 4
    run.ends_unbroken(run.start(n=workers))


def test_the_second_death_in_a_micro_batch_is_not_called_a_consequence(run):
    """The first victim is slow to exit, as Python is, and so both are in one summary."""
    slow = '"$@"; status=$?; until [ -e go-0 ]; do sleep 0.01; done; exit $status'
    job = run.start(RECOVERS, "poison=5", n=3, wrapper=["sh", "-c", slow, "sh"])
    job.until(lambda: (run.checkpoints / "step-4").exists(), "the rescue")
    run.release(0)
    job.finish(128 + signal.SIGSEGV)
    assert "rank 2 and then rank 1 died in micro-batch 3" in job.err
    assert not re.search("as a consequence, ranks? [0,]*1", job.err), job.err


def test_replacements_count_against_the_restart_budget(run):
    kills = ("at=compute:1:4:kill", "at=compute:2:9:hold", "at=compute:2:9:kill")
    job = run.start(RECOVERS, "sum=1", *kills, n=3, supervisor__max_restarts=1)
    job.says("rank 1 has rejoined")
    run.release(9)
    job.finish(128 + signal.SIGKILL)
    assert len(run.events("replace")) == 1 and "is used up" in job.err
    run.is_saved_at(8)


def test_a_stop_in_an_absence_saves_the_last_step(run):
    job = run.start(RECOVERS, "at=sync:1:4:kill", "at=boundary:0:9:hold", STAYS_AWAY, n=3)
    run.await_hold(job, 9, 0)
    job.send(signal.SIGTERM)
    job.says("stopping")
    run.release(9)
    job.finish(128 + signal.SIGTERM)
    run.is_saved_at(9)


def test_a_replacement_with_other_settings_is_not_taken_in(run):
    """As when the program's file has been edited since the start."""
    wrapper = ["sh", "-c", 'exec "$@" ${ACCEL_REPLACEMENT:+samples=101}', "sh"]
    job = run.start(RECOVERS, "at=compute:1:4:kill", n=3, wrapper=wrapper)
    run.ends_unbroken(job)
    assert re.search("rank 1's replacement differs from its peers: .*101", job.err), job.err
