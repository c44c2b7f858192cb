"""PyTorch scripts that were written for a release, and the runs that they left, today.

Importing PyTorch takes seconds in every worker, so each script combines many features."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest

from compat.versions import TODAY
from harness import TORCH_PYTHON, json_lines

SCRIPTS = Path(__file__).parent / "scripts"
# This is in the middle of an epoch, and after the scripts have frozen a part of their models.
STOP_STEP = 7
# These use `training.reduction = fast`, which repeats only on the same number of workers.
FAST = {"recomputed"}


def scripts(*names):
    names = names or ("images", "tokens", "compiled", "recomputed")
    return pytest.mark.parametrize(
        "script", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    )


@pytest.fixture
def run_script(train, script):
    def start_script(version, name, workers, *arguments):
        workers = 2 if script in FAST else workers
        return train(version, name, workers, SCRIPTS / f"{script}.py", *arguments)

    return start_script


@pytest.fixture(scope="session")
def references():
    return {}


@pytest.fixture
def reference(references, run_script, release, script):
    """The unbroken run under the release's own launcher, library and package."""
    if (release, script) not in references:
        training = run_script(release, "reference", 1).finish()
        assert len(training.done_lines()) == 1
        references[release, script] = training
    return references[release, script]


@scripts()
def test_the_released_package_gives_the_same_result_on_todays_runtime(
    run_script, release, reference
):
    run_script(replace(TODAY, package=release.package), "run", 2).finish().matches(reference)


@scripts()
def test_a_script_gives_the_same_result_with_todays_package(run_script, reference):
    run_script(TODAY, "run", 2).finish().matches(reference)


@scripts()
def test_a_run_that_the_release_stopped_resumes_today(run_script, release, reference):
    stopped = run_script(release, "run", 1, "--stop-after", STOP_STEP)
    assert stopped.finish(128 + signal.SIGTERM).saved() == ("stop", STOP_STEP)
    resumed = run_script(TODAY, "run", 2).finish()
    assert resumed.resumed_from() == [STOP_STEP]
    resumed.matches(reference)


@scripts("images", "compiled")
def test_a_run_that_the_release_rescued_resumes_today(run_script, release, reference):
    crashed = run_script(release, "run", 2, "--die-in", STOP_STEP + 1)
    assert crashed.finish(128 + signal.SIGKILL).saved() == ("rescue", STOP_STEP)
    resumed = run_script(TODAY, "run", 1).finish()
    assert resumed.resumed_from() == [STOP_STEP]
    resumed.matches(reference)


@scripts("compiled", "recomputed")
def test_todays_package_loads_the_releases_weights(start, script, reference):
    command = [TORCH_PYTHON, SCRIPTS / f"{script}.py", "--load", reference.run]
    job = start(*command, env=TODAY.environment()).finish()
    assert f"package={TODAY.package}/accel\n" in job.out
    assert f"loaded digest={reference.job.digest}\n" in job.out


@scripts("tokens")
def test_the_dynamic_scale_backs_off_before_the_stop(reference):
    """Otherwise the comparisons above would not notice a resume that forgot the scale."""
    skipped = [line["skipped"] for line in json_lines(reference.run / "metrics.jsonl")]
    assert any(skipped[:STOP_STEP]) and not all(skipped[:STOP_STEP])
