"""The script from `accel-config sbatch`: what it asks for, and the run folder that it pins."""

import pytest

from e2e.saved_runs import MISHAP, resumes

TERMS = "[slurm]\npartition = big\naccount = lab\ntime = 90\ngpus_per_node = 4\ncpus_per_gpu = 3\n"


@pytest.fixture
def write(config, tmp_path):
    def with_settings(text, *words):
        (tmp_path / "accel.ini").write_text(text)
        script = config("sbatch", *words).finish().out
        (tmp_path / "job.sh").write_text(script)
        return script

    return with_settings


def options(script):
    return [line[10:] for line in script.splitlines() if line.startswith("#SBATCH --")]


def test_the_settings_become_options_unless_the_command_line_has_them(write):
    asked = options(write(TERMS, "--time-min=5", "true"))
    assert {"partition=big", "account=lab", "time=90", "cpus-per-task=12"} <= set(asked)
    given = ["partition=small", "account=me", "time=5", "cpus-per-gpu=1"]
    asked = options(write(TERMS, *(f"--{option}" for option in given), "true"))
    assert [option for option in asked if option.startswith(("p", "a", "t", "c"))] == given
    assert "cpus-per-task=6" in options(write("[slurm]\ncpus_per_gpu = 3", "--", "-n", 2, "true"))


@pytest.mark.parametrize(
    ("text", "words", "asked", "flag"),
    [
        ("nodes = 4", "", 6, " --nodes 4 "),
        ("nodes = 4", "--nodes=8", 8, " --nodes 6 "),
        ("nodes = 4\n[cluster]\nnodes = 2:3", "", 5, None),
        ("", "-- --nodes 3", 5, " --nodes 3 "),
    ],
)
def test_spares_are_asked_for_but_not_used(write, text, words, asked, flag):
    script = write(f"[slurm]\nspares = 2\n{text}", *words.split(), "true")
    assert {f"nodes={asked}", "no-kill"} <= set(options(script))
    command = script.partition("\nexec ")[2]
    assert command.count(flag or " --nodes ") == bool(flag)


def test_what_slurm_could_not_grant_is_refused(config, tmp_path):
    assert "no time limit" in config("set", "slurm.time", "4h").finish(2).err
    (tmp_path / "accel.ini").write_text("[slurm]\nspares = 2")
    assert "leaves no node" in config("sbatch", "--nodes=2", "true").finish(2).err
    (tmp_path / "accel.ini").write_text("[slurm]\ntime = 4h")
    assert "slurm.time = 4h (accel.ini:2)" in config("sbatch", "true").finish(2).err


def test_a_script_resumes_from_anywhere_and_a_new_one_does_not(write, start, tmp_path):
    trainer = [MISHAP, "at=boundary:0:3:stop"]
    write("", *trainer)
    start("sh", "job.sh").finish()
    (tmp_path / "elsewhere").mkdir()
    assert resumes(start("sh", "../job.sh", cwd=tmp_path / "elsewhere").finish()) == [3]
    write("", *trainer)
    assert resumes(start("sh", "job.sh").finish()) == []


@pytest.mark.parametrize(
    ("text", "flags", "folder"),
    [
        ("", [], "accel-runs/*"),
        ("[launch]\nrun_dir = it's $HOME", [], "it's $HOME"),
        ("[launch]\nrun_dir = other", ["--", "--run-dir", "mine", "--"], "mine"),
    ],
)
def test_the_tasks_of_an_array_never_share_a_folder(write, start, tmp_path, text, flags, folder):
    write(text, *flags, "true")
    for task in ("0", "1", ""):
        start("sh", "job.sh", env={"SLURM_ARRAY_TASK_ID": task}).finish()
    for below in ("task-0/", "task-1/", ""):
        assert len(list(tmp_path.glob(f"{folder}/{below}events.jsonl"))) == 1


def test_the_variable_still_names_the_folder_at_submission(write, start, tmp_path):
    write("", "true")
    start("sh", "job.sh", env={"ACCEL_LAUNCH_RUN_DIR": "mine"}).finish()
    assert (tmp_path / "mine/events.jsonl").exists()
