"""What the ranks must have in common, and settings that the program must have its way with."""

import pytest

from harness import settings, worker

SYNCED = "start next_step next_batch add sync"


@pytest.mark.parametrize(
    ("words", "difference"),
    [
        (
            "0:group_factor=0.5 1:group_factor=0.25 start",
            'set up different runs: rank 0 has "the factor 0.5 for group 0" where rank 1 has "the '
            'factor 0.25 for group 0"',
        ),
        (
            f"open_adopt=1 {SYNCED} 0:late_state=2 1:late_state=3 next_step",
            'have drifted apart: rank 0 has "state late F32 [2]" where rank 1 has "state '
            'late F32 [3]"',
        ),
        (
            f"open_adopt=1 {SYNCED} 1:late_state=2 hooks_begin",
            'rank 0 has "no more tensors" where rank 1 has "state late F32 [2]"',
        ),
        (
            f"{SYNCED} 0:rate=0.1 1:rate=0.2 next_step",
            'rank 0 has "the rate 0.1 for group 1" where rank 1 has "the rate 0.2 for group 1"',
        ),
        (
            "start 0:save_as=1 1:save_as=2",
            'rank 0 saves the checkpoint "best", but rank 1 saves "other"',
        ),
    ],
)
def test_a_difference_between_the_ranks_is_shown(launch, words, difference):
    assert difference in launch("-n", 2, worker("calls"), *words.split()).finish(1).err


@pytest.mark.parametrize(
    "choice", [{"training__global_batch": 4}, {"training__accumulation_steps": 2}]
)
def test_a_pinned_setting_refuses_any_other_value(launch, choice):
    job = launch(*settings(**choice), worker("calls"), "pin", "start").finish(2)
    ((key, value),) = choice.items()
    assert (
        f"{key.replace('__', '.')} = {value} (--set), but the program needs training.global_batch "
        "= 2, because its buffers hold two samples"
    ) in job.err


def test_a_pinned_setting_accepts_its_own_value_in_any_spelling(launch):
    job = launch(*settings(training__global_batch="2e0"), worker("calls"), "pin", "start").finish()
    assert " global_batch=2 " in job.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("start save_as=0", '"step-1" is no name for a checkpoint'),
        ("start save_as=3", '"../best" is no name for a checkpoint'),
        ("start next_step next_batch save_as=1", "accel_save_as was called where accel_add was"),
        ("start next_step hooks_begin", "accel_hooks_begin was called where accel_next_batch was"),
        (
            f"{SYNCED[:-5]} next_batch add sync hooks_begin request=4 next_step",
            "where accel_hooks_end",
        ),
        (
            "start next_step next_batch log log_mean add next_batch add sync",
            "both as a sum and as a mean",
        ),
        ("start next_step rate=nan", "gives group 1 the rate nan at step 1"),
        ("start next_step abandon next_batch", "the program has abandoned the run"),
    ],
)
def test_wrong_use_is_named(start, words, message):
    assert message in start(worker("calls"), *words.split()).finish(1).out


def test_optional_state_may_be_missing_from_a_checkpoint_but_is_loaded_if_it_is_there(run):
    run.stop_at(3)
    assert "has no such tensor" in run.start("state=forward").finish(1).err
    other = run.unbroken(training__steps=3)
    other.start("state=optional", training__steps=9).finish()
    run.stop_at(6, "state=optional", training__steps=9)
    run.start("state=optional").finish()
    assert run.tensors(9) == other.tensors(9)
