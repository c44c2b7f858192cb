"""Which run folder a Slurm job gets when it names none. Slurm's variables stand in for Slurm."""

import re

import pytest

from e2e.saved_runs import MISHAP, resumes
from harness import settings

FRESH = "this run starts from step 0 in a new folder"
FIRST = "[checkpoint]\nkeep = 2\n[training]\nepochs = 2\n[env]\nNOTE = a\n"


@pytest.fixture
def submit(launch, tmp_path):
    """Runs one command of job 7, which stops at step 3 unless it resumes."""
    (tmp_path / "trainer").symlink_to(MISHAP)

    def command(text, *flags, requeues=0, file="accel.ini", status=0, env=None):
        (tmp_path / file).write_text(text)
        (tmp_path / "stop-0-3").unlink(missing_ok=True)  # or the trainer would stop only once
        env = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(requeues), **(env or {})}
        job = launch(*flags, "./trainer", "at=boundary:0:3:stop", env=env).finish(status)
        job.name = re.search(r"run folder accel-runs/(\S+)", job.err)[1]
        return job

    return command


def seed(number):
    return f"[training]\nseed = {number}\n"


def test_a_setting_without_bearing_on_the_result_is_no_part_of_the_name(submit):
    submit(FIRST)
    assert resumes(submit(FIRST.replace("keep = 2", "keep = 5"))) == [3]


@pytest.mark.parametrize("edit", [("epochs = 2", "epochs = 4"), ("NOTE = a", "OTHER = b")])
def test_an_edit_during_the_wait_resumes_at_every_later_start(submit, edit):
    first = submit(FIRST)
    assert resumes(submit(FIRST.replace(*edit), requeues=1)) == [3]
    for requeues in (1, 2):
        assert submit(FIRST.replace(*edit), requeues=requeues).name == first.name


def test_an_edit_that_a_resume_forbids_is_refused(submit):
    submit(seed(1))
    assert "cannot change on resume" in submit(seed(2), requeues=1, status=2).err
    assert resumes(submit(seed(1), requeues=2)) == [3]


def test_each_command_of_a_sweep_keeps_its_own_folder_through_an_edit(submit):
    def sweep(text, **options):
        return [
            submit(text, *settings(training__seed=1), **options),
            submit(text, *settings(scheduler__learning_rate=0.5), **options),
            submit(text, *settings(env__X=1), **options),
            submit(text, env={"ACCEL_TRAINING_SEED": "2"}, **options),
            submit(text + "X = 2", "-c", "a.ini", file="a.ini", **options),
            submit(text + "X = 3", "-c", "b.ini", file="b.ini", **options),
        ]

    before = sweep(FIRST)
    after = sweep(FIRST.replace("epochs = 2", "epochs = 4"), requeues=1)
    assert len({job.name for job in before}) == 6
    assert [job.name for job in after] == [job.name for job in before]
    assert not any(FRESH in job.err for job in before + after)


@pytest.mark.parametrize("begun", [0, 1, 2])
def test_a_sweep_that_rewrites_one_file_has_a_folder_for_each_run(submit, begun):
    for number in range(begun):
        submit(seed(number))
    after = [submit(seed(number), requeues=1) for number in range(3)]
    assert [resumes(job) for job in after] == [[3]] * begun + [[]] * (3 - begun)


def test_a_file_that_has_a_new_name_at_each_start_resumes(submit):
    submit(FIRST, "-c", "tmp1", file="tmp1")
    assert resumes(submit(FIRST, "-c", "tmp2", file="tmp2", requeues=1)) == [3]


def test_a_fresh_start_beside_a_checkpoint_is_never_silent(submit):
    first, second = submit(seed(1)), submit(seed(2))
    assert re.search(f"{FRESH}.*{first.name}", second.err)
    unclear = submit(seed(3), requeues=1)
    assert all(words in unclear.err for words in (FRESH, first.name, second.name))
    assert FRESH in submit(seed(1), *settings(training__epochs=5), requeues=2).err


@pytest.mark.parametrize(
    ("text", "name"),
    [(FIRST, "slurm-7-8bb18bd4"), (FIRST + "[training]\nshard_copies = 1\n", "slurm-7-8bb18bd4")],
    ids=["release 436f81e", "commit faa2184"],
)
def test_a_folder_is_found_under_the_name_that_an_old_build_gave_it(submit, tmp_path, text, name):
    (tmp_path / "accel-runs" / submit(text).name).rename(tmp_path / "accel-runs" / name)
    assert submit(text).name == name


def test_after_an_edit_old_folders_are_told_apart_by_their_records(submit, tmp_path):
    runs = tmp_path / "accel-runs"
    for number in (1, 2):
        made = submit(FIRST, *settings(training__seed=number)).name
        (runs / made).rename(runs / f"slurm-7-0000000{number}")
    edited = FIRST.replace("keep = 2", "keep = 5").replace("epochs = 2", "epochs = 4")
    jobs = [submit(edited, *settings(training__seed=number), requeues=1) for number in (3, 2, 1)]
    assert [resumes(job) for job in jobs] == [[], [3], [3]]
