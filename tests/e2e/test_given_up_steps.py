"""A program that stops or finishes before a step's sync."""

import shutil

import pytest

from e2e.saved_runs import FAULTY_DISK

STOP = ["at=sync:*:5:stop", "give_up=5"]
# As a program that loads its best weights and leaves, just after step 4 was saved.
FINISH = ["at=sync:*:5:meddle", "at=sync:*:5:finish", "give_up=5"]
SAVING = {"checkpoint__every_steps": 4}


def test_a_stop_saves_the_step_before(run):
    run.start(*STOP).finish()
    run.is_saved_at(4)
    run.ends_unbroken(run.start(n=3))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("state=worker", '"extra" is per worker'),
        ("state=forward", '"extra" changes in the forward pass'),
        ("at=compute:1:5:meddle", "has changed since accel_next_step"),
    ],
)
def test_a_stop_never_saves_state_of_the_step_that_it_gives_up(run, script, reason):
    job = run.start(script, *STOP).finish(1)
    assert reason in job.err
    assert "ask to stop after the update" in job.err
    assert "stop" not in [kind for _, kind in run.commits()]


def stays_finished(run, digest):
    job = run.start(n=3).finish()
    assert "already finished, at step 4" in job.err
    assert job.digest == digest


def test_a_finish_replaces_the_checkpoint_of_the_step_before(run):
    digest = run.start(*FINISH, **SAVING).finish().digest
    assert run.commits() == [(4, "regular"), (4, "final")]
    assert run.names() == ["latest", "step-4"]
    stays_finished(run, digest)


def test_one_that_the_user_has_marked_is_kept_beside_it(run):
    run.stop_at(4)
    (run.checkpoints / "step-4/KEEP").touch()
    stays_finished(run, run.start(*FINISH).finish().digest)
    assert (run.checkpoints / "step-4.old-1/KEEP").exists()


def test_so_is_any_where_folders_cannot_be_exchanged(run):
    (run.folder / "faulty").touch()
    job = run.start(*FINISH, "on=exchange", "fault=EIO", program=FAULTY_DISK, **SAVING)
    stays_finished(run, job.finish().digest)
    assert run.names() == ["latest", "step-4", "step-4.old-1"]


@pytest.mark.parametrize("marked", [False, True])
def test_a_kill_anywhere_in_the_replacing_leaves_one_of_the_two(run, marked):
    def finish(*fault):
        shutil.rmtree(run.path, ignore_errors=True)
        for mark in run.folder.glob("*-0-[45]"):
            mark.unlink()
        run.stop_at(4, n=1)
        old = run.tensors(4)
        if marked:
            (run.checkpoints / "step-4/KEEP").touch()
        run.start(*FINISH, *fault, n=1, program=FAULTY_DISK, supervisor__max_restarts=0).finish(
            137 if fault else 0
        )
        assert "damaged" not in run.start(n=1, training__steps=4).finish().err
        return old, run.tensors(4)

    old, new = finish()
    count = len((run.folder / "operations").read_text().splitlines())
    left = [finish("fault=kill", f"number={number}")[1] for number in range(count)]
    assert old != new
    assert left == [old] * left.count(old) + [new] * left.count(new)
    assert (left[0], left[-1]) == (old, new)
