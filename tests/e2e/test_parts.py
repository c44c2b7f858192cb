"""Format 2: frozen parts, reading each byte once, and what is kept."""

import json
import shutil

import pytest

from e2e.saved_runs import FAULTY_DISK, SHARDED, resumes, tallies
from e2e.test_resume import flip_a_bit
from harness import ROOT

# Four frozen tensors of 2.4 MB, which make two parts.
FROZEN = ("pieces=3", "frozen=600000")
FIRST_PART = "model-00001-of-00003.safetensors"
EACH_STEP = {"checkpoint__every_steps": 1, "checkpoint__keep": "all"}


def copies(run, name=FIRST_PART):
    """Which file each checkpoint has under that name, numbered as they first appear."""
    inodes = [(run.checkpoints / f"step-{step}" / name).stat().st_ino for step in run.steps()]
    return [list(dict.fromkeys(inodes)).index(inode) for inode in inodes]


def test_frozen_parts_alternate_between_two_copies_across_resumes_and_resizes(run):
    run.stop_at(3, *FROZEN, **EACH_STEP)
    run.stop_at(6, *FROZEN, n=3, **EACH_STEP, **SHARDED)
    assert copies(run) == [0, 1, 0, 1, 0, 1]
    assert run.values(6) == run.unbroken(*FROZEN, training__steps=6).values(6)


def test_the_index_names_each_tensors_part(run):
    run.stop_at(1, *FROZEN)
    index = json.loads((run.checkpoints / "latest/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 4 * (4 * 600000 + 3000)}
    numbers = {name: int(part[6:11]) for name, part in index["weight_map"].items()}
    assert numbers == {"f0": 1, "f1": 1, "f2": 1, "f3": 2} | {f"weights.{i}": 3 for i in range(3)}


def test_with_one_checkpoint_kept_frozen_parts_are_written_once(run):
    values = {"checkpoint__every_steps": 1, "checkpoint__keep": 1}
    job = run.stop_at(4, *FROZEN, "tally=1", program=FAULTY_DISK, **values)
    assert 9_600_000 < sum(tallies(job)[1]) < 9_800_000


def test_a_frozen_tensor_that_changes_is_saved_each_time_and_the_others_are_not(run):
    script = [*FROZEN, "teacher=5000"]
    run.stop_at(4, *script, **EACH_STEP)
    assert copies(run) == [0, 1, 0, 1]
    assert len({run.values(step)["teacher"] for step in run.steps()}) == 4
    run.ends_unbroken(run.start(*script), *script)


def test_a_change_to_one_frozen_float_is_saved(run):
    script = [*FROZEN, "touch=4"]
    run.stop_at(6, *script, **EACH_STEP)
    assert copies(run) == [0, 1, 0, 2, 3, 2]
    assert copies(run, "model-00002-of-00003.safetensors") == [0, 1, 0, 1, 0, 1]
    run.ends_unbroken(run.start(*script), *script)


def test_one_flipped_bit_in_a_frozen_part_leaves_a_sound_checkpoint(run):
    run.stop_at(5, *FROZEN, checkpoint__every_steps=1)
    flip_a_bit(run.checkpoints / "step-5" / FIRST_PART)
    job = run.start(*FROZEN, n=3)
    run.ends_unbroken(job, *FROZEN)
    assert resumes(job) == [4]


def test_a_rescue_does_not_share_the_only_copy(run):
    script = [*FROZEN, "at=compute:1:7:kill"]
    run.start(*script, checkpoint__every_steps=4, supervisor__max_restarts=0).finish(137)
    assert (run.steps(), copies(run)) == ([4, 6], [0, 1])


def test_a_damaged_copy_is_not_linked_again(run, ctl):
    run.stop_at(2, *FROZEN, **EACH_STEP)
    flip_a_bit(run.checkpoints / "step-1" / FIRST_PART)
    run.stop_at(4, *FROZEN, **EACH_STEP)
    assert copies(run) == [0, 1, 2, 1]
    rows = json.loads(ctl("checkpoints", run.path, "--json").finish(1).out)
    assert [row["sound"] for row in rows] == [True, True, True, False]


def test_a_checkpoint_that_is_copied_elsewhere_is_whole(run):
    run.stop_at(3, *FROZEN, checkpoint__every_steps=1)
    shutil.copytree(run.checkpoints / "step-3", run.folder / "copy")
    shutil.rmtree(run.checkpoints)
    shutil.copytree(run.folder / "copy", run.checkpoints / "step-3")
    run.ends_unbroken(run.start(*FROZEN), *FROZEN)


def test_without_hard_links_frozen_parts_are_written_and_shards_are_rescued(run):
    script = [*FROZEN, "lacks=link", "at=compute:1:4:kill"]
    job = run.start(*script, n=3, program=FAULTY_DISK, checkpoint__keep_every=10, **SHARDED)
    run.ends_unbroken(job, *FROZEN)
    assert resumes(job) == [3]
    assert copies(run) == [0, 1, 2]


@pytest.mark.parametrize("values", [{}, SHARDED], ids=["whole", "sharded"])
def test_a_resume_reads_each_byte_once_and_the_workers_share_that(run, values):
    script = ["pieces=12", "size=3000000"]
    values = {"training__steps": 2, "training__global_batch": 2, **values}
    run.start(*script, checkpoint__every_steps=1, **values).finish()
    job = run.start(*script, "tally=1", n=3, program=FAULTY_DISK, **values).finish()
    read, written = tallies(job)
    size = sum(map(len, run.tensors(2).values()))
    assert size <= sum(read) < size + 4096, "only the headers of the one before are read besides"
    assert max(read) < 0.55 * size
    assert written == (2, 0, 0), "only the trial of a save"


@pytest.mark.parametrize("part", ["model", "optimizer-00002"])
def test_damage_that_another_rank_finds_while_loading_falls_back_too(run, part):
    script = ["pieces=5", "state=bytes"]
    run.stop_at(10, *script, n=3, checkpoint__every_steps=4, **SHARDED)
    flip_a_bit(run.checkpoints / f"step-10/{part}.safetensors")
    job = run.start(*script, n=4, **SHARDED)
    run.ends_unbroken(job, *script)
    assert f"step-10 is damaged: {part}.safetensors does not match its checksum" in job.err
    assert resumes(job) == [8]


def test_a_fall_back_takes_the_settings_and_the_tensors_of_the_checkpoint_that_it_uses(run):
    run.stop_at(4)
    run.stop_at(8, "state=optional", scheduler__learning_rate=0.5)
    flip_a_bit(run.checkpoints / "step-8/model.safetensors")
    run.ends_unbroken(run.start())


def test_a_fall_back_past_two_damaged_checkpoints_to_other_settings_is_refused(run):
    run.stop_at(4)
    run.stop_at(8, scheduler__learning_rate=0.5, checkpoint__every_steps=6)
    for step in (6, 8):
        flip_a_bit(run.checkpoints / f"step-{step}/model.safetensors")
    job = run.start().finish(1)
    assert "the newest sound checkpoint, step-4, has other settings or tensors" in job.err
    for step in (6, 8):
        (run.checkpoints / f"step-{step}").rename(run.folder / f"bad-{step}")
    run.ends_unbroken(run.start())


def test_every_flipped_bit_of_a_header_is_damage_and_no_refusal(run):
    run.stop_at(5, "size=4", checkpoint__every_steps=4)
    path = run.checkpoints / "step-5/state.safetensors"
    path.write_bytes(path.read_bytes().replace(b"momentum", b"momentul"))
    job = run.start("size=4")
    run.ends_unbroken(job, "size=4")
    assert "state.safetensors: its header does not match its checksum" in job.err


@pytest.mark.parametrize(("count", "values"), [(1, {}), (5, SHARDED)])
def test_a_checkpoint_of_format_2_still_resumes_to_the_same_weights(run, count, values):
    shutil.copytree(ROOT / "tests/fixtures/format-2", run.path, symlinks=True)
    job = run.start("size=12", "pieces=3", "state=bytes", n=count, **values).finish()
    assert resumes(job) == [7]
    assert job.digest == "d8005e4e02c7319d"
    assert run.steps_in_metrics() == list(range(1, 27))


def test_a_run_that_began_in_format_1_prunes_its_old_checkpoints(run):
    shutil.copytree(ROOT / "tests/fixtures/format-1", run.path, symlinks=True)
    run.start("size=4", checkpoint__keep=1).finish()
    assert run.names() == ["latest", "step-26"]
    assert run.manifest(26)["format"] == 2


def test_keep_every_saves_those_steps_and_keeps_them_whatever_is_set_later(run):
    run.stop_at(9, checkpoint__keep_every=4, checkpoint__keep=1)
    assert run.steps() == [4, 8, 9]
    run.stop_at(14)
    assert run.steps() == [4, 8, 12, 14]
    run.ends_unbroken(run.start(checkpoint__keep_every="off", checkpoint__every_steps=8))
    assert run.steps() == [4, 8, 12, 26]
