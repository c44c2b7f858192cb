"""accel-launch --verify."""

import signal

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import MISHAP, SHARDED
from harness import LAUNCHER, LM, ROOT, TRAIN, found, is_alive, settings, wait_until

SKIPS = settings(training__skip_steps="1-8")
PASSED = """\
running up to 8 steps on 3 workers
running them again
running them on 2 workers
running them with a kill after step 4, and a resume
verified: the same bits up to step 8
"""


@pytest.mark.parametrize(
    "command",
    [
        [TRAIN],
        [LM, ROOT / "LICENSE"],
        [*settings(**IN_ROUNDS, **SHARDED), MISHAP, "pieces=9", "state=bytes", "rounds=1"],
        [
            *settings(training__accumulation_steps=2, checkpoint__every_steps=1),
            MISHAP,
            "recovers=1",
        ],
    ],
    ids=["mnist", "lm", "sharded", "accumulating"],
)
def test_a_sound_program_is_verified_and_nothing_is_left(launch, tmp_path, command):
    assert launch("--verify", "-n", 3, *command).finish().out == PASSED
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flaw", "finding", "cause"),
    [
        ("unseeded", '"weights.0" differs before step 1', "an unseeded start"),
        ("noisy", '"weights.1" differs after step 3, as does 1 other tensor', "a pass that does"),
        ("rank", '"weights.1" differs after step 3, as does 1 other tensor', "a dependence on the"),
        ("unsaved", '"weights.0" differs after step 5', "state that is not saved"),
    ],
)
@pytest.mark.parametrize("n", [1, 3])
def test_each_flaw_is_named_with_its_step_and_tensor(launch, tmp_path, n, flaw, finding, cause):
    job = launch("--verify", "-n", n, MISHAP, "pieces=2", f"flaw={flaw}").finish(1)
    *_, found_line, cause_line = job.out.splitlines()
    assert found_line == f"NOT THE SAME BITS: {finding}"
    assert cause_line.startswith(f"the likely cause is {cause}")
    assert not list(tmp_path.iterdir())


def test_replicas_that_differ_are_a_dependence_on_the_rank(launch):
    job = launch("--verify", "-n", 3, MISHAP, "own=2", "own_from=8").finish(1)
    assert '"momentum" differs after step 8 between rank 2 and the ranks before it' in job.out
    assert "a dependence on the rank" in job.out


def test_the_real_run_folder_the_hooks_and_the_end_of_the_program_are_left_alone(run, tmp_path):
    run.stop_at(2)
    before, events = run.contents(), run.events("start")
    values = settings(hooks__on_end="touch hooked", checkpoint__resume="require")
    flags = ["--verify", "--run-dir", run.path, "--log-dir", "logs", *values, "--verify-steps", 100]
    job = run.launch(*flags, "sh", "-c", f"exec {MISHAP} >>output").finish()
    assert "kill after step 13" in job.out and (tmp_path / "output").read_text() == ""
    assert (run.contents(), run.events("start")) == (before, events)
    assert not found(tmp_path, "hooked") + found(tmp_path, "logs")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["--set=training.reduction=fast", MISHAP],
            "another number of workers is left out, because training.reduction is fast",
        ),
        (
            [MISHAP, "state=worker"],
            "another number of workers is left out, because some state is per worker",
        ),
        (
            ["--set=training.steps=1", MISHAP],
            "a kill and a resume is left out, because the program has only one step",
        ),
    ],
)
def test_a_run_that_cannot_be_made_is_left_out_by_name(launch, arguments, words):
    out = launch("--verify", "-n", 2, *arguments).finish().out
    assert words in out and out.endswith(", in the runs that were made\n")


def test_a_program_that_fails_is_not_verified_and_its_output_is_kept(launch, tmp_path):
    job = launch("--verify", "sh", "-c", "echo no data; exit 3").finish(1)
    (log,) = found(tmp_path, "accel-verify-*/first.log")
    assert f"that run ended with status 3; all of its output is in {log.parent.name}" in job.out
    assert "no data" in job.err and "no data" in log.read_text()


def test_what_cannot_be_verified_is_refused(launch, meeting, tmp_path):
    assert "made no step on accel's runtime" in launch("--verify", "true").finish(2).out
    assert "changed no tensor" in launch("--verify", *SKIPS, MISHAP).finish(2).out
    assert "works on one machine" in meeting.node(2, "--verify", MISHAP, rank=0).finish(2).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_ends_the_runs_and_leaves_nothing(start, tmp_path, number):
    in_background = ["sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh", LAUNCHER]
    job = start(*in_background, "--verify", "sh", "-c", "echo $$ >new; mv new pid; exec sleep 1000")
    job.until((tmp_path / "pid").exists)
    job.send(number)
    job.finish(128 + number)
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))
    assert [path.name for path in tmp_path.iterdir()] == ["pid"]
