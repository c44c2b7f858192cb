"""accel_save_as: a checkpoint that is replaced atomically, and never pruned or resumed from."""

import json
import shutil

import pytest

from e2e.saved_runs import FAULTY_DISK, resumes


def best(run):
    """Its step and its tensors."""
    folder = run.checkpoints / "best"
    step = json.loads((folder / "manifest.json").read_text())["cursor"]["step"]
    return step, {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def test_it_holds_its_steps_state_and_outlives_pruning(run, ctl):
    run.start("hooks=1", "best=10", n=3, checkpoint__every_steps=1, checkpoint__keep=1).finish()
    assert run.names() == ["best", "latest", "step-26"]
    assert best(run) == (20, run.unbroken(training__steps=20).tensors(20))
    rows = json.loads(ctl("checkpoints", run.path, "--json").finish().out)
    assert [(row["name"], row["kind"]) for row in rows] == [("step-26", "final"), ("best", "named")]
    (run.checkpoints / "best/model.safetensors").write_bytes(b"")
    assert "DAMAGED" in ctl("checkpoints", run.path).finish(1).out


def test_a_resume_never_takes_it(run):
    run.stop_at(2)
    run.start("hooks=1", "best=5", "at=compute:0:7:kill", n=1, supervisor__max_restarts=0).finish(
        137
    )
    assert best(run)[0] == 5
    assert resumes(run.start().finish()) == [2]


@pytest.mark.heavy
@pytest.mark.parametrize("exchange", [1, 0])
def test_a_kill_at_any_file_operation_leaves_a_whole_one(run, ctl, exchange):
    script = ["hooks=1", "best=2", f"exchange={exchange}"]
    right = run.unbroken(training__steps=5, checkpoint__every_steps=2)
    run.stop_at(3, *script, training__steps=5)
    origin = run.path.rename(run.folder / "origin")

    def attempt(*fault):
        shutil.rmtree(run.path, ignore_errors=True)
        shutil.copytree(origin, run.path, symlinks=True)
        return run.start(*script, *fault, program=FAULTY_DISK, supervisor__max_restarts=0)

    attempt().finish()
    done = (run.folder / "operations").read_text().splitlines()
    first_save = [line.startswith("rmdir") for line in done].index(True) + 1
    assert first_save > 15
    seen = set()
    for number in range(first_save):
        attempt("fault=kill", f"number={number}").finish(137)
        ctl("checkpoints", run.path).finish()
        step, tensors = best(run)
        assert tensors == right.tensors(step), done[number]
        seen.add(step)
        assert resumes(run.start(*script, training__steps=5).finish()) == [4]
        assert best(run) == (4, right.tensors(4))
    assert seen == {2, 4}


def test_where_folders_cannot_be_exchanged_the_earlier_ones_do_not_pile_up(run):
    run.start("hooks=1", "best=2", "exchange=0", program=FAULTY_DISK).finish()
    assert run.names() == ["best", "latest", "step-26"]
    assert best(run)[0] == 26


def test_an_earlier_one_with_a_file_of_the_users_is_kept(run):
    run.stop_at(3, "hooks=1", "best=2")
    (run.checkpoints / "best/notes.txt").write_text("mine")
    run.start("hooks=1", "best=2").finish()
    assert (run.checkpoints / "best.old-1/notes.txt").read_text() == "mine"


def test_a_full_disk_is_reported_on_all_ranks_and_the_earlier_one_stays(run):
    run.stop_at(3, "hooks=1", "best=2")
    (run.folder / "faulty").touch()
    fault = ["fault=ENOSPC", "on=write", "at=compute:0:5:hold"]
    job = run.start("hooks=1", "best=4", *fault, program=FAULTY_DISK, training__steps=5)
    run.await_hold(job, 5, 0)
    (run.folder / "faulty").unlink()
    run.release(5)
    assert job.finish().out.count('not saved: the checkpoint "best" was not written: ') == 2
    assert "No space left" in job.out
    assert best(run)[0] == 2
    assert run.latest() == 5
