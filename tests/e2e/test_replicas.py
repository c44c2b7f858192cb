"""Replicas are compared, and a rank whose copy differs is named."""

import random
import re
import signal

import pytest

from e2e.loopback import WITH_OPEN_MPI
from e2e.saved_runs import RESTARTS, SHARDED, Run, replaced, resumes
from harness import settings, worker

pytestmark = pytest.mark.alarms

STEPS = {"training__steps": 14}
SAVES = {"checkpoint__every_steps": 4, "checkpoint__keep": 1}
# Its state is compared in 32 parts, so a flip is seldom found in the step that follows.
LARGE = 600_000
# The top of a mantissa, which no rounding takes away.
BIT = 22


def flip(size, tensor, index, bit=BIT):
    return f"size={size}", f"flip={32 * (index + size * (tensor == 'momentum')) + bit}"


def failures(run):
    return [(event["rank"], event["text"]) for event in run.events("failure")]


def warnings(run):
    return [event["text"] for event in run.events("warning")]


def suspects(run):
    return [step for step in run.steps() if "suspect" in run.manifest(step)]


def test_thirty_seeded_flips_are_found_and_leave_no_trace(launch, tmp_path):
    """Any bit of the weights or of the momentum, on any of four ranks, at any step."""
    chance, size = random.Random(30), 3000
    samples = "samples=96"  # so that every rank computes in every step
    unbroken = Run(launch, tmp_path).unbroken(samples, **STEPS)
    for number in range(30):
        rank, step, tensor = chance.randrange(4), chance.randint(1, 14), chance.randrange(2)
        tensor, point = ("weights", "momentum")[tensor], chance.choice(["compute", "boundary"])
        script = (samples, *flip(size, tensor, chance.randrange(size), chance.randrange(32)))
        run = Run(launch, tmp_path, f"run-{number}")
        recovers = f"recovers={number % 2}"
        job = run.start(f"at={point}:{rank}:{step}:flip", *script, recovers, n=4, **STEPS, **SAVES)
        assert job.finish().digest == unbroken.digest, job.err
        ((named, text),) = failures(run)
        found = step - (point == "compute")
        words = f'after step {found}, rank {rank}\'s "{tensor}" differs from that of 3 other ranks'
        assert named == rank and words in text
        assert run.metrics() == unbroken.metrics() and not warnings(run)
        assert resumes(job) == [each for each in (4, 8, 12) if each < step][-1:]
        assert not (run.path / "difference.json").exists() or found == 14
        (tmp_path / f"flip-{rank}-{step}").unlink()


@pytest.mark.parametrize("tensor", ["weights", "momentum"])
def test_a_large_state_is_compared_within_32_steps(run, tensor):
    script, values = flip(LARGE, tensor, LARGE - 1), {"training__global_batch": 2}
    job = run.start("at=boundary:2:1:flip", *script, n=3, training__steps=34, **values)
    run.ends_unbroken(job, script[0], training__steps=34, **values)
    ((rank, text),) = failures(run)
    assert rank == 2 and 1 < int(re.search(r"after step (\d+)", text)[1]) <= 32


@pytest.mark.parametrize(
    ("script", "values"),
    [
        ((), {"checkpoint__every_steps": 3}),
        (("at=boundary:0:3:stop",), {}),
        ((), {"training__steps": 3}),
        (("hooks=1", "best=3"), {}),
    ],
    ids=["regular", "stop", "final", "named"],
)
def test_every_byte_is_compared_before_any_kind_of_save(run, script, values):
    values = {"training__steps": 4, "supervisor__max_restarts": 0, **values}
    job = run.start("at=boundary:1:3:flip", *flip(LARGE, "weights", 7), *script, n=3, **values)
    assert 'after step 3, rank 1\'s "weights" differs' in job.finish(1).err
    assert not list(run.path.glob("checkpoints/*/manifest.json"))


def test_the_summary_names_the_host_and_where_the_job_goes_back_to(run):
    job = run.start("at=boundary:1:6:flip", "flip=22", n=3, **STEPS, **SAVES).finish()
    assert re.search(r"root cause: rank 1 \(\S+, pid \d+\) failed at step 7 ", job.err)
    assert (
        "no rescue, because a wrong value may have reached every worker through the gradients; "
        "the last checkpoint is step 4\n"
    ) in job.err


def test_a_difference_after_the_last_step_is_not_placed_in_a_further_one(run):
    job = run.start("at=boundary:1:14:flip", "flip=22", n=3, **STEPS, **SAVES).finish()
    assert re.search(r"root cause: rank 1 \(\S+, pid \d+\) failed after the last step in ", job.err)
    (failure,) = run.events("failure")
    assert "step" not in failure


def test_a_flip_that_makes_the_gradient_infinite_is_cured_and_not_blamed_on_the_data(run):
    size = f"size={LARGE}"
    job = run.start("at=compute:1:2:spoil", size, n=3, training__steps=3)
    run.ends_unbroken(job, size, training__steps=3)
    assert [rank for rank, _ in failures(run)] == [1] and "not finite" not in job.err


@pytest.mark.parametrize(
    ("n", "words"),
    [
        (4, r"rank 0 \(\S+, pid \d+\) holds replicas that differ from those of most survivors"),
        (3, "the survivors' replicas differ, and no majority shows which are right"),
    ],
)
def test_a_rescue_is_made_only_if_the_survivors_agree(run, n, words):
    script = ("at=boundary:0:5:flip", *flip(LARGE, "momentum", 7), "at=compute:1:6:kill")
    job = run.start(*script, n=n, training__steps=7, **SAVES)
    run.ends_unbroken(job, script[1], training__steps=7)
    assert re.match(words, warnings(run)[0])
    assert resumes(job) == [4] and "no rescue, because the survivors' replicas differ" in job.err


def test_a_replacement_never_copies_a_wrong_replica(run):
    script = ("at=boundary:1:5:flip", *flip(LARGE, "momentum", 7), "at=compute:0:6:kill")
    job = run.start(*script, "recovers=1", n=4, training__steps=7)
    run.ends_unbroken(job, script[1], training__steps=7)
    assert not replaced(job) and not resumes(job)
    assert 'after step 5, rank 1\'s "momentum" differs from that of 2 other ranks' in job.err


def test_survivors_without_a_majority_go_back_rather_than_on(run):
    script = ("at=boundary:1:5:flip", *flip(LARGE, "momentum", 7), "at=compute:0:6:kill")
    job = run.start(*script, "recovers=1", n=3, training__steps=7)
    run.ends_unbroken(job, script[1], training__steps=7)
    assert 'because after step 5, "momentum" differs between ranks 1 and 2' in job.err


def test_without_a_majority_the_run_goes_on_as_suspect_and_keeps_the_last_agreed(run, ctl):
    job = run.start("at=boundary:1:6:flip", "flip=22", **STEPS, **SAVES).finish()
    reason = (
        'after step 6, "weights" differs between ranks 0 and 1, and no majority shows which is '
        "right"
    )
    (warning,) = warnings(run)
    assert warning.startswith(f"{reason}; training goes on, but") and not resumes(job)
    assert (run.steps(), suspects(run)) == ([4, 14], [14])
    assert run.manifest(14)["suspect"] == reason
    listed = ctl("checkpoints", run.path).finish().out.splitlines()
    assert [line.split()[1] for line in listed] == ["SUSPECT", "sound"] and reason in listed[0]

    job = run.start(n=3, training__steps=20, **SAVES).finish()
    assert f"this checkpoint is suspect, and so will all later ones be: {reason}" in job.err
    assert (run.steps(), suspects(run)) == ([4, 20], [20])

    ctl("rewind", run.path, 4).finish()
    run.ends_unbroken(run.start(**STEPS, **SAVES), **STEPS)
    assert not suspects(run)


def test_a_suspect_checkpoint_has_rank_0s_values(run):
    script = flip(LARGE * 2, "momentum", LARGE * 2 - 1)
    run.start(
        "at=boundary:1:2:flip", *script, training__steps=4, checkpoint__every_steps=2
    ).finish()
    assert suspects(run) == [2, 4]
    assert run.values(2) == run.unbroken(script[0], training__steps=2).values(2)


@pytest.mark.parametrize("size", [3000, LARGE])
def test_a_difference_that_comes_again_is_the_programs_own(run, size):
    job = run.start("own=2", "own_from=6", f"size={size}", n=3, **STEPS, **SAVES).finish()
    assert [rank for rank, _ in failures(run)] == [2] and resumes(job) == [4]
    (warning,) = warnings(run)
    assert "has come again after a restart, so it seems to be the program's own" in warning
    assert (run.steps(), suspects(run)) == ([4, 14], [14])


def test_a_later_launch_knows_the_programs_own_difference_too(run):
    values = {**STEPS, "supervisor__max_restarts": 0}
    run.start("own=2", "own_from=6", n=3, **values).finish(1)
    assert "the program's own" in run.start("own=2", "own_from=6", n=3, **values).finish().err


def test_a_rewind_forgets_the_difference(run, ctl):
    run.start("own=2", "own_from=6", n=3, **STEPS, **SAVES).finish()
    ctl("rewind", run.path, 4).finish()
    assert not (run.path / "difference.json").exists()


def test_a_rank_that_changes_its_model_after_the_loop_does_not_fail_the_job(run):
    run.start("export=1", n=3, **STEPS, supervisor__max_restarts=0).finish()
    (warning,) = warnings(run)
    assert warning.endswith("rank 0's values are saved, and marked as suspect")
    assert '"suspect"' in (run.checkpoints / "export/manifest.json").read_text()
    assert not suspects(run)


def test_two_flips_in_one_tensor_of_one_rank_are_not_taken_for_the_programs_own(run):
    script = ("at=boundary:1:6:flip", "at=boundary:1:10:flip", "flip=22")
    job = run.start(*script, n=3, **STEPS, **SAVES)
    run.ends_unbroken(job, **STEPS)
    assert resumes(job) == [4, 8] and not warnings(run)


# With pieces=4 on four ranks, rank 3 is the first owner of "weights.0", and rank 1 the second.
@pytest.mark.parametrize(
    ("rank", "words"),
    [
        (0, 'rank 0\'s "weights.0" differs from that of 3 other ranks'),
        (3, 'rank 3\'s "weights.0" differs from that of 3 other ranks'),
        (1, '"weights.0" differs between its owners, ranks 1 and 3; the others have been sent'),
    ],
)
def test_a_sharded_runs_weights_are_compared(run, rank, words):
    """The update overwrites them, so they are compared whole in every step."""
    model, steps = ("pieces=4", f"size={LARGE}"), {"training__steps": 3}
    job = run.start(f"at=boundary:{rank}:1:flip", "flip=22", *model, n=4, **steps, **SHARDED)
    run.ends_unbroken(job, *model, **steps)
    ((named, text),) = failures(run)
    assert named == rank and words in text


def test_the_owners_of_a_shard_compare_its_optimizer_state(run):
    script = ("at=boundary:3:6:flip", *flip(3000, "momentum", 0), "pieces=4")
    job = run.start(*script, n=4, training__shard_copies=3, **STEPS, **SAVES, **SHARDED)
    run.ends_unbroken(job, "pieces=4", **STEPS)
    assert 'rank 3\'s "momentum.0" differs from that of 2 other ranks' in failures(run)[0][1]


def test_two_owners_that_differ_have_no_majority(run):
    script = ("at=boundary:3:6:flip", *flip(3000, "momentum", 0), "pieces=4")
    run.start(*script, n=4, **STEPS, **SAVES, **SHARDED).finish()
    assert warnings(run)[0].startswith('after step 6, "momentum.0" differs between ranks 1 and 3')
    assert suspects(run) == [14]


def test_the_owners_compare_their_shards_before_a_rescue(run):
    script = ("at=boundary:3:5:flip", *flip(LARGE, "momentum", 0), "pieces=4")
    job = run.start(*script, "at=compute:0:6:kill", n=4, training__steps=7, **SHARDED)
    run.ends_unbroken(job, script[1], "pieces=4", training__steps=7)
    assert not resumes(job) and "the survivors' replicas differ" in job.err


def test_a_stop_does_not_save_a_wrong_replica(run):
    script = ("at=boundary:1:6:flip", "at=boundary:1:6:hold", *flip(LARGE, "weights", 7))
    job = run.start(*script, n=3, **STEPS, **SAVES, **RESTARTS)
    run.await_hold(job, 6, 1)
    job.send(signal.SIGTERM)
    job.says("stopping")
    run.release(6)
    assert 'rank 1\'s "weights" differs' in job.finish(1).err and run.steps() == [4]


@pytest.mark.mpi
def test_a_rank_on_another_machine_is_named(run, meeting):
    flags = ["--run-dir", run.path, "-n", 2, WITH_OPEN_MPI, *settings(**STEPS, **SAVES)]
    program = [worker("mishap"), "log=1", "at=boundary:3:6:flip", "flip=22"]
    first, second = (meeting.node(2, *flags, *program, rank=rank) for rank in range(2))
    second.finish()
    run.ends_unbroken(first, **STEPS)
    assert [rank for rank, _ in failures(run)] == [3]
