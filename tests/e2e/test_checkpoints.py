"""When checkpoints are made, what they hold, and which are pruned."""

import json
import shutil
import struct

import pytest

from e2e.saved_runs import ENDLESS, FAULTY_DISK, resumes
from harness import worker


def test_by_default_a_short_run_saves_only_at_its_end(run):
    run.start().finish()
    assert run.commits() == [(26, "final")]
    assert run.names() == ["latest", "step-26"]
    assert run.latest() == 26


@pytest.mark.threads
@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ({}, [20, 25, 26]),
        ({"checkpoint__keep": 1}, [26]),
        ({"checkpoint__keep": "all"}, [5, 10, 15, 20, 25, 26]),
    ],
)
def test_the_newest_checkpoints_are_kept(run, keep, kept):
    run.start(n=3, checkpoint__every_steps=5, **keep).finish()
    assert run.commits() == [*((step, "regular") for step in range(5, 26, 5)), (26, "final")]
    assert run.steps() == kept


@pytest.mark.threads
def test_the_workers_shares_of_a_background_save_make_up_the_state(run):
    options = {"training__steps": 3, "checkpoint__keep": "all"}
    run.start("size=600001", "state=bytes", n=3, checkpoint__every_steps=1, **options).finish()
    for step in (1, 2):
        alone = run.unbroken("size=600001", "state=bytes", training__steps=step)
        assert run.tensors(step) == alone.tensors(step)


@pytest.mark.threads
def test_the_clock_brings_saves_but_no_more_often_than_asked(run):
    job = run.start(training__steps=ENDLESS, checkpoint__every_time=0.1, checkpoint__keep="all")
    job.until(lambda: len(run.commits()) >= 3, "three saves")
    job.process.terminate()
    job.finish(143)
    began = (run.path / "accel.lock").stat().st_mtime
    for count, (step, _) in enumerate(run.commits()[:3], 1):
        written = (run.checkpoints / f"step-{step}/manifest.json").stat().st_mtime
        assert written - began > 0.1 * count - 0.02  # files' times are coarse
    first = run.commits()[0][0]
    assert run.tensors(first) == run.unbroken(training__steps=first).tensors(first)


def test_the_files_are_safetensors_with_whole_named_tensors(run):
    run.start("size=5", "state=worker", n=2).finish()
    layouts = {}
    for name, content in run.tensors(26).items():
        (size,) = struct.unpack_from("<Q", content)
        header = json.loads(content[8 : 8 + size])
        del header["__metadata__"]
        assert 8 + size + max(entry["data_offsets"][1] for entry in header.values()) == len(content)
        layouts[name] = {key: (entry["dtype"], entry["shape"]) for key, entry in header.items()}
    assert layouts == {
        "model.safetensors": {"weights": ("F32", [5])},
        "state.safetensors": {"momentum": ("F32", [5])},
        "workers.safetensors": {"rank0/extra": ("U8", [1, 8]), "rank1/extra": ("U8", [1, 8])},
    }


@pytest.mark.threads
def test_nothing_is_published_until_a_slow_rank_has_given_its_part(run):
    script = ["state=worker_bytes", "at=save:2:5:hold"]
    job = run.start(*script, n=3, checkpoint__every_steps=5, checkpoint__keep="all")
    run.await_hold(job, 5, 2)
    job.until(lambda: 5 in run.steps_in_metrics(), "rank 0 to have had time")
    assert not run.checkpoints.exists()
    run.release(5)
    job.finish()
    assert run.tensors(5) == run.unbroken(script[0], n=3, training__steps=5).tensors(5)


def test_one_process_publishes_and_prunes(run):
    run.start(n=4, program=FAULTY_DISK, checkpoint__every_steps=10, checkpoint__keep=1).finish()
    by_rank_0 = (run.folder / "operations").read_text().splitlines()
    renames = [line.split()[1:] for line in by_rank_0 if line.startswith("rename")]
    assert [new.rpartition("-")[2] for _, new in renames if "/step-" in new] == ["10", "20", "26"]
    assert [old.rpartition("-")[2] for old, _ in renames if "/step-" in old] == ["10", "20"]
    assert run.commits() == [(10, "regular"), (20, "regular"), (26, "final")]


def test_checkpoints_are_ordered_by_commit_not_by_step(run):
    run.stop_at(4)
    run.stop_at(20)
    # The user goes back to step 4 for a while, and then returns step 20 to the folder.
    aside = (run.checkpoints / "step-20").rename(run.folder / "aside")
    run.stop_at(8, checkpoint__every_steps=1)
    aside.rename(run.checkpoints / "step-20")
    assert resumes(run.stop_at(9, checkpoint__keep=2)) == [8]
    assert run.steps() == [8, 9]


def test_a_manifest_that_cannot_be_read_for_a_moment_does_not_upset_the_order(run):
    saving = {"checkpoint__every_steps": 2, "checkpoint__keep": 1}
    run.stop_at(8, **saving)
    (run.folder / "faulty").touch()
    run.stop_at(9, "fault=EIO", "on=open", "match=step-8/manifest", program=FAULTY_DISK, **saving)
    assert resumes(run.start(**saving).finish()) == [9]


def test_what_the_runtime_did_not_write_is_never_pruned(run):
    stranger = run.unbroken(training__steps=1)
    run.stop_at(3)
    run.stop_at(4)
    run.stop_at(5)
    folder = run.checkpoints
    shutil.copytree(stranger.checkpoints / "step-1", folder / "step-1")
    shutil.copytree(folder / "step-3", folder / "best")
    shutil.copytree(folder / "step-3", folder / "step-20")
    (folder / "step-2").mkdir()
    (folder / "step-2/model.safetensors").write_text("mine")
    (folder / "step-3/notes.txt").write_text("a good one")
    (folder / "step-4").rename(run.folder / "elsewhere")
    (folder / "step-4").symlink_to(run.folder / "elsewhere")
    theirs = ["best", "step-1", "step-2", "step-20", "step-3", "step-4"]

    def files():
        return {path: path.read_bytes() for name in theirs for path in (folder / name).iterdir()}

    before = files()
    run.ends_unbroken(run.start(checkpoint__keep=1))
    assert run.names() == sorted([*theirs, "latest", "step-26"])
    assert files() == before


def test_a_folder_in_the_way_of_a_checkpoint_is_moved_and_kept(run):
    run.stop_at(3)
    (run.checkpoints / "step-26").mkdir()
    (run.checkpoints / "step-26/notes.txt").write_text("mine")
    job = run.start()
    run.ends_unbroken(job)
    assert "step-26 was in the way" in job.err
    assert (run.checkpoints / "step-26.old-1/notes.txt").read_text() == "mine"


def test_rescues_never_evict_regular_checkpoints(run):
    kills = [f"at=compute:1:{step}:kill" for step in (13, 15, 17)]
    job = run.start(*kills, "at=compute:0:18:hold", checkpoint__every_steps=6, checkpoint__keep=2)
    run.await_hold(job, 18, 0)
    assert run.steps() == [6, 12, 16]
    run.release(18)
    run.ends_unbroken(job)
    assert run.names() == ["latest", "step-24", "step-26"]


@pytest.mark.heavy
def test_a_tensor_above_4_gib_is_saved_and_resumed(run):
    options = {"program": worker("huge_state"), "n": 1, "checkpoint__every_time": "off"}
    try:
        first = run.start(**options).finish()
        assert (run.checkpoints / "step-2/state-00002.safetensors").stat().st_size > 2**32 + 4096
        second = run.start(**options).finish()
    finally:
        shutil.rmtree(run.checkpoints, ignore_errors=True)
    assert "marks 0 0 0 0 0 0\n" in first.out
    assert "marks 1 2 3 4 5 6\n" in second.out
    assert second.digest == first.digest
