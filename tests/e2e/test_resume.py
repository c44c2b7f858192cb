"""Starting in a run folder that has a past: what is resumed, passed over or refused."""

import ctypes
import json
import shutil

import pytest

from e2e.saved_runs import MISHAP, Run, resumes
from harness import ROOT, children_of, is_alive, wait_until, worker

FILES = ["manifest.json", "model.safetensors", "state.safetensors"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-1])


def remove(path):
    path.unlink()


def reseal(path, **changes):
    """Changes a manifest, and gives it the checksum that its writer would have."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype, xxh3.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t]
    manifest = {**json.loads(path.read_text()), **changes}
    del manifest["checksum"]
    rest = json.dumps(manifest)[1:]
    path.write_text(f'{{"checksum": "{xxh3(rest.encode(), len(rest)):016x}",\n{rest}')


def refusal(run, status, *script, **options):
    """The words of a start that is refused once, and changes nothing."""
    before, starts = run.contents(), len(run.events("start"))
    job = run.start(*script, **options).finish(status)
    assert run.contents() == before
    assert len(run.events("start")) == starts + 1
    return job.err


@pytest.mark.parametrize("damage", [flip_a_bit, cut_off, remove])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, name, damage):
    run.stop_at(10, checkpoint__every_steps=4)
    damage(run.checkpoints / "step-10" / name)
    remains = run.tensors(10)
    job = run.start(n=3, checkpoint__every_steps=5, checkpoint__keep=1)
    run.ends_unbroken(job)
    (line,) = [line for line in job.err.splitlines() if "step-10 is damaged" in line]
    assert name in line
    assert resumes(job) == [8]
    (kept,) = run.checkpoints.glob("step-10.*")
    assert {path.name: path.read_bytes() for path in kept.glob("*.safetensors")} == remains


@pytest.mark.parametrize("name", FILES)
def test_a_run_whose_checkpoints_are_all_damaged_does_not_begin_again(run, name):
    run.stop_at(10, checkpoint__every_steps=4)
    for step in run.steps():
        flip_a_bit(run.checkpoints / f"step-{step}" / name)
    words = refusal(run, 1)
    assert "every checkpoint in" in words
    assert all(f"step-{step} is damaged" in words for step in (4, 8, 10))


def test_a_newer_format_is_refused_and_not_passed_over(run):
    run.stop_at(10, checkpoint__every_steps=4)
    reseal(run.checkpoints / "step-10/manifest.json", format=3)
    words = refusal(run, 1)
    assert "it has format 3" in words
    assert "use a newer accel" in words


@pytest.mark.parametrize("count", [1, 3])
def test_a_checkpoint_of_format_1_still_resumes_to_the_same_weights(run, count):
    shutil.copytree(ROOT / "tests/fixtures/format-1", run.path, symlinks=True)
    job = run.start("size=4", n=count, program=worker("plain")).finish()
    assert resumes(job) == [7]
    assert job.digest == "2e7200c06ab8e7c5"
    assert run.steps_in_metrics() == list(range(1, 27))


@pytest.mark.parametrize(
    ("saved", "registered", "expected"),
    [
        ([], ["state=forward"], 'registers "extra" as U8 [1, 8], but its state has no'),
        (["state=forward"], [], 'holds "extra", which the program does not register'),
        (
            ["state=forward"],
            ["state=misshapen"],
            "U8 [1, 8], but the program registers it as U8 [2",
        ),
        ([], ["size=2999"], "saved as F32 [3000], but the program registers it as F32 [2999]"),
    ],
)
def test_a_tensor_that_is_missing_or_has_another_shape_is_refused(run, saved, registered, expected):
    run.stop_at(5, *saved)
    assert expected in refusal(run, 1, *registered)


@pytest.mark.parametrize(
    ("script", "values", "expected"),
    [
        ([], {"training__seed": 8}, "training.seed was 7 and is now 8"),
        ([], {"training__global_batch": 4}, "training.global_batch was 8 and is now 4"),
        ([], {"training__micro_batch": 4}, "training.micro_batch was 2 and is now 4"),
        (["samples=101"], {}, "began with 100 samples, but the program now has 101"),
    ],
)
def test_a_changed_seed_batch_or_data_size_is_refused(run, script, values, expected):
    run.stop_at(5, training__seed=7)
    assert expected in refusal(run, 2, *script, **{"training__seed": 7, **values})


def test_raising_the_epochs_goes_on_as_if_they_had_always_been_so_many(run):
    run.start().finish()
    job = run.start(n=3, training__epochs=3)
    run.ends_unbroken(job, training__epochs=3)
    assert "training.epochs was 2 and is now 3" in job.err


def test_raising_the_epochs_never_silently_changes_a_decaying_rate(run):
    run.stop_at(20, scheduler__kind="cosine")
    longer = {"scheduler__kind": "cosine", "training__epochs": 3}
    assert "set scheduler.total = 39" in refusal(run, 2, **longer)
    run.ends_unbroken(run.start(**longer, scheduler__total=26), **longer, scheduler__total=26)


# At step 8 the bytes are empty on every rank, and at step 4 on rank 1.
@pytest.mark.parametrize("step", [4, 5, 8])
@pytest.mark.parametrize("kind", ["bytes", "worker_bytes", "worker", "forward"])
def test_opaque_and_per_worker_state_is_resumed(run, kind, step):
    run.stop_at(step, f"state={kind}", n=3)
    count = 3 if "worker" in kind else 2
    run.ends_unbroken(run.start(f"state={kind}", n=count), f"state={kind}", n=3)


@pytest.mark.parametrize("kind", ["worker", "worker_bytes"])
def test_per_worker_state_is_refused_at_another_worker_count(run, kind):
    run.stop_at(5, f"state={kind}", n=3)
    words = refusal(run, 1, f"state={kind}", n=2)
    assert '"extra" is per worker, and it was saved by 3 workers but this job has 2' in words


def test_the_lock_keeps_a_second_job_out(run, start):
    first = run.start("at=compute:0:5:hold")
    run.await_hold(first, 5, 0)
    alone = start(MISHAP, env={"ACCEL_LAUNCH_RUN_DIR": str(run.path)})
    for second in (run.start(), alone):
        assert f"is in use by pid {first.pid}" in second.finish(2).err
    run.release(5)
    run.ends_unbroken(first)


def test_the_lock_dies_with_its_job(run):
    first = run.start("at=compute:0:5:hold", checkpoint__every_steps=4)
    first.until(run.commits, "a save")
    run.await_hold(first, 5, 0)
    pids = first.workers().values()
    keepers = children_of(first.pid)
    first.kill()
    wait_until(lambda: not any(map(is_alive, [*pids, *keepers])), "the job's end")
    run.ends_unbroken(run.start())


@pytest.mark.parametrize(("script", "step"), [([], 26), (["at=boundary:1:9:finish"], 9)])
def test_reopening_a_finished_run_says_so_and_changes_nothing(run, script, step):
    digest = run.start(*script).finish().digest
    before = run.contents()
    job = run.start(n=3).finish()
    assert f"this run has already finished, at step {step}" in job.err
    assert job.digest == digest
    assert run.contents() == before


def test_resume_never_refuses_a_folder_with_checkpoints_but_not_its_own_restart(run):
    job = run.start("at=compute:1:9:kill", checkpoint__resume="never")
    run.ends_unbroken(job)
    assert resumes(job) == [8]
    assert "holds checkpoints" in refusal(run, 2, checkpoint__resume="never")


def test_resume_require_refuses_a_folder_without_a_checkpoint(run):
    assert "holds no checkpoint" in refusal(run, 2, checkpoint__resume="require")
    run.stop_at(5)
    run.ends_unbroken(run.start(checkpoint__resume="require"))


def test_a_copy_of_the_folder_that_followed_links_resumes(run):
    run.stop_at(5)
    copy = Run(run.launch, run.folder, "copy")
    shutil.copytree(run.path, copy.path)
    copy.ends_unbroken(copy.start())
    assert copy.latest() == 26


@pytest.mark.threads
def test_metrics_are_visible_while_the_run_goes_on(run):
    job = run.start("at=compute:0:8:hold")
    job.until(lambda: run.steps_in_metrics() == list(range(1, 8)), "the finished steps' lines")
    run.release(8)
    run.ends_unbroken(job)


def test_metrics_after_the_checkpoint_and_a_torn_line_are_replaced(run):
    run.stop_at(5)
    with (run.path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step":6}\n{"step":7,"epo')
    run.ends_unbroken(run.start())


def test_metrics_of_a_run_without_checkpoints_are_kept_aside(run):
    run.stop_at(5)
    before = run.metrics()
    shutil.rmtree(run.checkpoints)
    run.ends_unbroken(run.start())
    assert (run.path / "metrics.jsonl.old-1").read_bytes() == before


def renumber(path):
    """Other lines of just the same length."""
    path.write_text(path.read_text().replace('"step":5,', '"step":9,'))


@pytest.mark.parametrize("damage", [remove, cut_off, renumber])
def test_lost_metrics_are_reported_and_training_is_not_affected(run, damage):
    run.stop_at(5)
    path = run.path / "metrics.jsonl"
    damage(path)
    remains = path.read_bytes() if path.exists() else None
    job = run.start().finish()
    unbroken = run.unbroken()
    assert "metrics.jsonl lacks lines that the checkpoint expects" in job.err
    assert job.digest == unbroken.digest
    assert run.metrics().splitlines() == unbroken.metrics().splitlines()[5:]
    if remains:
        assert (run.path / "metrics.jsonl.old-1").read_bytes() == remains


def test_what_the_user_chose_is_kept_when_a_later_command_leaves_it_out(run):
    chosen = {"training__epochs": 3, "scheduler__learning_rate": 0.01, "training__clip_norm": 5}
    run.stop_at(28, **chosen, checkpoint__keep="all", checkpoint__every_steps=7)
    run.stop_at(30)
    job = run.start()
    run.ends_unbroken(job, **chosen)
    assert "kept from an earlier start: training.epochs = 3, training.clip_norm = 5" in job.err
    assert run.steps() == [7, 14, 21, 28, 30, 39]


def test_a_length_that_the_run_has_passed_is_refused(run):
    run.stop_at(14)
    assert "training.steps = 13 (--set) ends before step 14" in refusal(run, 2, training__steps=13)
    assert "training.epochs = 1 (--set) ends before" in refusal(run, 2, training__epochs=1)


def test_reopening_a_finished_run_prunes_nothing(run):
    run.start(checkpoint__every_steps=5, checkpoint__keep="all").finish()
    run.start().finish()
    assert run.steps() == [5, 10, 15, 20, 25, 26]


def test_a_run_does_not_begin_again_when_its_checkpoint_was_moved(run):
    run.stop_at(5)
    (run.checkpoints / "step-5").rename(run.checkpoints / "best")
    assert "step-5 has gone from" in refusal(run, 1)


@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged(run, name):
    run.stop_at(10, checkpoint__every_steps=4)
    hidden = run.checkpoints / "step-10" / name
    kept = hidden.rename(run.folder / "kept")
    hidden.symlink_to(hidden.name)  # a loop, which even root cannot open
    assert "it may be sound" in refusal(run, 1)
    kept.replace(hidden)
    assert resumes(run.start().finish()) == [10]
