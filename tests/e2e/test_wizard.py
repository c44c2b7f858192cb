"""accel-config's questions, on a terminal and on a pipe."""

import termios

import pytest

from e2e.terminal import CTRL_C
from harness import CONFIG, worker

DOWN, UP = "\x1b[B", "\x1bOA"
MINE = """# my notes
[Launch]
  Workers : 3   # not more
[training]
seed = 7
[env]
NOTE = "a # b"
"""


def answer(terminal, *pairs):
    for question, keys in pairs:
        terminal.expect(question)
        terminal.type(keys)


def begin(terminal, *variables):
    terminal.run("env", "TERM=xterm", *variables, CONFIG, "-c", "my.ini")


@pytest.fixture
def interview(config, tmp_path):
    def with_answers(*lines, **options):
        (tmp_path / "answers").write_text("".join(f"{line}\n" for line in lines))
        with (tmp_path / "answers").open() as answers:
            return config("-c", "my.ini", stdin=answers, **options)

    return with_answers


def test_a_workstation_takes_enter_and_the_launcher_runs_the_file(terminal, launch):
    begin(terminal)
    answer(terminal, ("> On this machine", DOWN), ("> Under Slurm", UP), ("> On this", "\r"))
    answer(terminal, ("How many workers", "0\n"), ("from 1 to 1024", "3\n"))
    answer(terminal, ("forward pass", "2\n"), ("one step", "12\n"), ("checkpoints", "\n"))
    answer(terminal, ("= 3 workers, 2 micro-batches each per step", ""), ("> Yes", "\r"))
    assert terminal.status() == 0
    job = launch("-c", "my.ini", worker("plain")).finish()
    assert "micro_batch=2 global_batch=12 " in job.err
    assert "reference_workers=3" in job.err


@pytest.mark.parametrize(("key", "status"), [(CTRL_C, 130), ("\x04", 1)])
@pytest.mark.parametrize("before", [[], [("> On this", "\r")]], ids=["menu", "prompt"])
def test_giving_up_leaves_the_file_and_the_terminal(terminal, tmp_path, before, key, status):
    (tmp_path / "my.ini").write_text(MINE)
    modes = termios.tcgetattr(terminal.fd)
    begin(terminal)
    answer(terminal, *before, (r"workers.*\[3\] " if before else "by hand", key))
    terminal.expect("nothing was written")
    assert terminal.status() == status
    assert termios.tcgetattr(terminal.fd) == modes
    assert (tmp_path / "my.ini").read_text() == MINE


def test_a_dumb_terminal_gets_numbers_and_no_color_gets_no_bold(terminal):
    terminal.run(CONFIG)
    assert "\x1b" not in terminal.expect(r"(?s).*Choice \[1\]")[0]
    terminal.type(CTRL_C)
    terminal.status()
    begin(terminal, "NO_COLOR=1")
    assert "\x1b[1m" not in terminal.expect(r"(?s).*> On this machine")[0]


def test_a_second_run_changes_only_what_is_answered_anew(interview, tmp_path):
    path = tmp_path / "my.ini"
    path.write_text(MINE)
    interview(*[""] * 6).finish()
    assert path.read_text() == MINE
    interview("", 2, "", "", "", "").finish()
    assert path.read_text() == MINE.replace("  Workers : 3", "workers = 2")
    interview("", 1, "", "", "", "no").finish(1)
    interview("", 1).finish(1)
    assert "workers = 2" in path.read_text()


def test_detected_gpus_are_offered_and_answers_are_checked(interview):
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    job = interview("", "x", "0,1", 3, "", 8, 4, 64, "soon", "1h", "", env=env).finish()
    assert "This machine has 4 GPUs" in job.out
    for words in ('"x" is no GPU', "at most one for each of the 2", "is more than", '"soon"'):
        assert words in job.out
    assert "1 node x 2 GPUs = 2 workers, 4 micro-batches each per step" in job.out


def test_each_kind_of_cluster_replaces_the_last(interview, config):
    job = interview(2, 2, 4, "", 8, 256, "", "").finish()
    assert "2 nodes x 4 GPUs = 8 workers, 4 micro-batches each per step" in job.out
    assert "#SBATCH --gres=gpu:4\n" in config("-c", "my.ini", "sbatch", "x").finish().out
    job = interview(3, "", "a[", "a[1-3]", 2, "", "", "", "").finish()
    assert "3 nodes x 2 each = 6 workers, 5 or 6 micro-batches" in job.out
    interview(4, "3:2", "2:3", "a:b", "a:1", "", "", "", "", "").finish()
    shown = config("-c", "my.ini", "show").finish().out
    assert "cluster.hosts" not in shown
    assert "= a:1 " in shown


def test_a_letter_chooses_from_a_menu(terminal, tmp_path):
    begin(terminal)
    answer(
        terminal, ("> On this machine", "\r"), ("How many workers", "\n\n\n\n"), ("> Yes", "n\r")
    )
    assert terminal.status() == 1
    assert not (tmp_path / "my.ini").exists()


def test_a_move_to_slurm_drops_this_machines_workers_and_keeps_the_range(interview, tmp_path):
    (tmp_path / "my.ini").write_text("[launch]\nworkers=2\ngpus=none\n[cluster]\nnodes=1:2\n")
    words = interview(2, 2, 4, *[""] * 5).finish().out
    assert "removed launch.gpus = none" in words
    assert "2 nodes x 4 GPUs = 8 workers" in words
    assert "nodes=1:2" in (tmp_path / "my.ini").read_text()


SLURM_OPTIONS = ["partition=big", "account=lab", "time=2-0", "cpus-per-task=24"]


def check_slurm_answers(config):
    script = config("-c", "my.ini", "sbatch", "x").finish().out
    assert all(f"#SBATCH --{option}\n" in script for option in SLURM_OPTIONS), script
    assert "\nrun_dir=runs/a\n" in script


def test_a_terminal_is_asked_for_the_folder_and_for_what_slurm_needs(terminal, config):
    begin(terminal)
    answer(terminal, ("> On this machine", "2\r"), ("How many nodes", "2\n4\n\n\n\n\n"))
    answer(terminal, ("Run folder", "runs/a\n"), ("Partition", "a b\n"), ("blanks", "big\n"))
    answer(terminal, ("Account", "lab\n"), ("Time limit", "4h\n"), ("no time limit", "2-0\n"))
    answer(terminal, ("CPUs for each GPU", "6\n"), ("> Yes", "\r"))
    assert terminal.status() == 0
    check_slurm_answers(config)


def test_a_pipe_gets_those_questions_only_if_it_asks_for_them(interview, config):
    as_released = [2, 2, 4, "", "", "", ""]
    assert "Partition?" not in interview(*as_released, "yes").finish().out
    interview(*as_released, 3, "runs/a", "big", "lab", "2-0", 6, "yes").finish()
    check_slurm_answers(config)
