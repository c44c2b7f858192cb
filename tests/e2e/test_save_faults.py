"""Saving on a disk that kills, fails or stalls the writer."""

import errno
import itertools
import os
import re
import shutil

import pytest

from e2e.saved_runs import FAULTY_DISK, SHARDED, resumes

# Resumed from step 2, this saves step 4 in the background and step 5 at the end.
RECIPE = {"training__steps": 5, "checkpoint__every_steps": 2, "checkpoint__keep": 1}
FUNCTIONS = {"mkdir", "open", "write", "fsync", "close", "rename", "symlink", "unlink", "rmdir"}


def without_tokens(text):
    return re.sub(r"(\.accel-\w+)-[0-9a-f]{16}", r"\1", text)


def names(run):
    return [without_tokens(name) for name in run.names()]


def operations(run):
    """What the faulty disk has been asked to do, with paths from the checkpoints' folder."""
    path = run.folder / "operations"
    text = path.read_text() if path.exists() else ""
    folder = str(run.checkpoints.resolve())
    return without_tokens(text).replace(f"{folder}/", "").replace(folder, ".").splitlines()


class Trials:
    """The same job again and again, each time from a fresh copy of a run stopped at step 2."""

    def __init__(self, run, *script, n=1):
        self.run, self.script, self.n = run, script, n
        self.right = run.unbroken(
            training__steps=5, checkpoint__every_steps=1, checkpoint__keep="all"
        )
        run.stop_at(2, **RECIPE)
        self.origin = run.path.rename(run.folder / "origin")
        self.start().finish(None)
        self.operations = operations(run)

    def start(self, *fault):
        shutil.rmtree(self.run.path, ignore_errors=True)
        shutil.copytree(self.origin, self.run.path, symlinks=True)
        for mark in self.run.folder.glob("kill-*"):
            mark.unlink()
        return self.run.start(
            *self.script,
            *fault,
            n=self.n,
            program=FAULTY_DISK,
            supervisor__max_restarts=0,
            **RECIPE,
        )

    def check_checkpoints(self, newest):
        assert max(self.run.steps()) == newest
        assert self.run.latest() in self.run.steps()
        for step in self.run.steps():
            assert self.run.manifest(step)["cursor"]["step"] == step
            assert self.run.tensors(step) == self.right.tensors(step)

    def check_resume(self, step):
        job = self.run.start(n=1, **RECIPE).finish()
        assert "damaged" not in job.err
        assert resumes(job) == ([step] if step < 5 else [])
        assert job.digest == self.right.digest
        assert self.run.metrics() == self.right.metrics()

    def publication(self, step):
        return self.operations.index(f"rename .accel-writing step-{step}")


def test_a_save_writes_syncs_renames_syncs_the_folder_and_only_then_prunes(run):
    run.start(program=FAULTY_DISK, **RECIPE).finish()
    done = operations(run)
    second = done[done.index("mkdir .accel-writing", done.index("rename .accel-writing step-2")) :]
    changes = [line for line in second if line.split()[0] not in ("open", "close")]
    assert changes[: changes.index("rmdir .accel-removing")] == [
        "mkdir .accel-writing",
        *["write .accel-writing/model.safetensors"] * 2,
        "fsync .accel-writing/model.safetensors",
        *["write .accel-writing/state.safetensors"] * 2,
        "fsync .accel-writing/state.safetensors",
        "write .accel-writing/manifest.json",
        "fsync .accel-writing/manifest.json",
        "fsync .accel-writing",
        "rename .accel-writing step-4",
        "fsync .",
        "unlink .accel-latest",
        "symlink .accel-latest step-4",
        "rename .accel-latest latest",
        "rename step-2 .accel-removing",
        "unlink .accel-removing/manifest.json",
        "unlink .accel-removing/model.safetensors",
        "unlink .accel-removing/state.safetensors",
    ]


def test_a_whole_checkpoint_remains_wherever_the_writer_is_killed(run):
    trials = Trials(run)
    assert {line.split()[0] for line in trials.operations} == FUNCTIONS
    for number, operation in enumerate(trials.operations):
        print(number, operation)
        trials.start("fault=kill", f"number={number}").finish(137)
        newest = max([2] + [step for step in (4, 5) if trials.publication(step) < number])
        trials.check_checkpoints(newest)
        trials.check_resume(newest)
        assert run.names() == ["latest", "step-5"]


def test_another_survivor_takes_over_wherever_the_rescuer_is_killed(run):
    trials = Trials(run, "at=compute:2:4:kill", n=3)
    assert "rename .accel-writing step-3" in trials.operations
    for number, operation in enumerate(trials.operations):
        print(number, operation)
        job = trials.start("fault=kill", f"number={number}").finish(137)
        assert "a survivor saved step 3" in job.err
        assert run.steps() == [2, 3]
        trials.check_checkpoints(3)
        trials.check_resume(3)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("victim", "frozen", "mishap"),
    [(0, 0, []), (1, 600000, []), (0, 0, ["at=compute:2:4:kill"]), (1, 0, ["at=compute:2:4:kill"])],
    ids=["committer", "linker", "rescuer", "survivor"],
)
def test_a_whole_checkpoint_remains_wherever_any_writer_of_parts_is_killed(
    run, victim, frozen, mishap
):
    model = ["pieces=4", "size=100", f"frozen={frozen}"]
    right = run.unbroken(*model, **RECIPE | {"checkpoint__every_steps": 1, "checkpoint__keep": 9})
    run.stop_at(2, *model, **RECIPE)
    origin, values = run.path.rename(run.folder / "origin"), {**RECIPE, **SHARDED}
    for number in itertools.count():
        shutil.rmtree(run.path, ignore_errors=True)
        shutil.copytree(origin, run.path, symlinks=True)
        (run.folder / "kill-2-4").unlink(missing_ok=True)
        script = [*model, *mishap, "fault=kill", f"victim={victim}", f"number={number}"]
        job = run.start(*script, n=3, program=FAULTY_DISK, supervisor__max_restarts=0, **values)
        job.finish(None)
        done = operations(run)
        if len(done) <= number:
            break
        print(number, done[number])
        assert run.steps()
        for step in run.steps():
            assert run.values(step) == right.values(step)
        job = run.start(*model, n=1, **RECIPE).finish()
        assert "damaged" not in job.err
        assert (job.digest, run.metrics()) == (right.digest, right.metrics())
        assert run.names() == ["latest", "step-5"]
    functions = {line.split()[0] for line in done}
    assert functions >= {"mkdir", "open", "write", "fsync", "close"}
    assert "link" in functions or not frozen


def is_vital(operation):
    """Whether a save must not be counted as done if this fails."""
    function, path, *_ = operation.split()
    if function == "close":
        return path.startswith(".accel-writing/")
    if function in ("open", "fsync") and path == ".":
        return True
    return path.startswith(".accel-writing") and function not in ("unlink", "rmdir")


@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_a_whole_checkpoint_remains_whichever_operation_fails(run, error):
    trials = Trials(run)
    final_save = trials.operations.index("rmdir .accel-removing") + 1
    for number, operation in enumerate(trials.operations):
        print(number, operation)
        step = 5 if number >= final_save else 4
        fails = is_vital(operation) and step == 5
        job = trials.start(f"fault={error}", f"number={number}").finish(1 if fails else 0)
        assert (f"step {step} was not saved" in job.err) == is_vital(operation)
        if is_vital(operation):
            assert os.strerror(getattr(errno, error)) in job.err
            assert str(run.checkpoints.resolve()) in job.err
        assert ".accel-writing" not in names(run)
        for name in run.names():
            assert "left" not in name or name in job.err, "files were left without a word"
        newest = 4 if fails and number <= trials.publication(5) else 5
        if "latest" not in operation:
            trials.check_checkpoints(newest)
        trials.check_resume(newest)


@pytest.mark.threads
def test_a_full_disk_is_reported_training_goes_on_and_a_later_save_works(run):
    script = ["fault=ENOSPC", "on=write", "at=compute:0:3:hold", "at=compute:0:5:hold"]
    job = run.start(*script, program=FAULTY_DISK, checkpoint__every_steps=2, checkpoint__keep=1)
    job.until(run.commits, "the first save")
    (run.folder / "faulty").touch()
    run.release(3)
    job.says(r"step 4 was not saved: cannot write /\S+/model.safetensors: No space left on device")
    run.await_hold(job, 5, 0)
    assert run.names() == ["latest", "step-2"]
    (run.folder / "faulty").unlink()
    run.release(5)
    run.ends_unbroken(job)
    assert [step for step, _ in run.commits()] == [2, *range(6, 27, 2)]


@pytest.mark.parametrize("script", [[], ["at=boundary:1:3:stop"]], ids=["end", "stop"])
def test_a_failed_last_save_is_a_failed_run(run, script):
    (run.folder / "faulty").touch()
    job = run.start("fault=ENOSPC", "on=fsync", *script, program=FAULTY_DISK).finish(1)
    assert "No space left on device" in job.err
    assert "done" not in job.out
    assert len(run.events("start")) == 1


def test_a_rescue_that_cannot_be_written_is_reported_and_the_last_commit_is_used(run):
    run.stop_at(2)
    (run.folder / "faulty").touch()
    job = run.start("fault=EIO", "on=write", "at=compute:1:6:kill", program=FAULTY_DISK)
    run.ends_unbroken(job)
    assert "no rescue, because step 5 was not saved" in job.err
    assert resumes(job) == [2, 2]


@pytest.mark.threads
def test_training_goes_on_while_a_save_is_written_and_does_not_change_it(run):
    (run.folder / "faulty").touch()
    script = ["fault=hold", "on=write", "at=compute:*:5:hold", "size=400000"]
    job = run.start(*script, program=FAULTY_DISK, training__steps=5, checkpoint__every_steps=3)
    run.await_hold(job, 5, 0, 1)
    job.until(lambda: "write .accel-writing/model.safetensors" in operations(run), "the write")
    assert names(run) == [".accel-writing"]
    (run.folder / "faulty").unlink()
    run.release(5)
    job.finish()
    assert run.tensors(3) == run.unbroken("size=400000", training__steps=3).tensors(3)


@pytest.mark.threads
def test_saves_by_the_clock_never_wait_for_the_save_before(run):
    (run.folder / "faulty").touch()
    script = ["fault=hold", "on=write", "at=compute:*:26:hold", "size=50000"]
    job = run.start(*script, program=FAULTY_DISK, checkpoint__every_time=0.001)
    run.await_hold(job, 26, 0, 1)
    (run.folder / "faulty").unlink()
    run.release(26)
    job.finish()
    assert [kind for _, kind in run.commits()] == ["regular", "final"]


@pytest.mark.threads
def test_a_rescue_waits_for_the_save_that_is_being_written(run):
    (run.folder / "faulty").touch()
    script = ["fault=hold", "on=write", "at=compute:1:18:kill"]
    job = run.start(*script, n=3, program=FAULTY_DISK, checkpoint__every_steps=15)
    job.says("rank 1 .* has failed; waiting")
    assert names(run) == [".accel-writing"]
    (run.folder / "faulty").unlink()
    run.ends_unbroken(job)
    assert run.commits() == [(15, "regular"), (17, "rescue"), (26, "final")]


@pytest.mark.threads
@pytest.mark.parametrize("function", ["write", "fdatasync"])
def test_metrics_that_cannot_be_written_are_kept_until_they_can(run, function):
    (run.folder / "faulty").touch()
    script = ["fault=ENOSPC", f"on={function}", "match=metrics.jsonl", "at=compute:0:9:hold"]
    job = run.start(*script, program=FAULTY_DISK)
    job.says(r"cannot write \S+/metrics.jsonl: No space left on device")
    (run.folder / "faulty").unlink()
    run.release(9)
    run.ends_unbroken(job)


def test_metrics_that_were_never_written_come_back_from_the_checkpoint(run):
    (run.folder / "faulty").touch()
    run.stop_at(9, "fault=ENOSPC", "on=write", "match=metrics.jsonl", program=FAULTY_DISK)
    assert run.metrics() == b""
    run.ends_unbroken(run.start())


def test_a_checkpoint_that_is_slow_to_read_is_no_hang(run):
    """Checking it takes over 40 reads, and so twice the timeout."""
    options = {"n": 1, "training__steps": 1, "training__global_batch": 2}
    digest = run.start("size=1300000", **options).finish().digest
    job = run.start(
        "size=1300000", "read_ms=100", program=FAULTY_DISK, supervisor__hang_timeout=2, **options
    )
    assert job.finish().digest == digest
