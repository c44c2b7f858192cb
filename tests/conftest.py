import os
import signal

import pytest

pytest.register_assert_rewrite("harness", "e2e.saved_runs")

from e2e.loopback import Meeting  # noqa: E402
from e2e.saved_runs import Run  # noqa: E402
from e2e.terminal import Terminal  # noqa: E402
from harness import CONFIG, CTL, LAUNCHER, NEEDS_GPU, Job  # noqa: E402

JOBS = pytest.StashKey[list]()
MOST_JOBS_REPORTED = 32


def pytest_configure():
    """Keeps jobs from inheriting the signals that nohup or a shell's `&` has the tests ignore."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN):
        if signal.getsignal(number) == signal.SIG_IGN:
            # Unlike SIG_IGN, a handler that does nothing gives way to the default at an exec.
            signal.signal(number, lambda *_: None)


@pytest.fixture
def start(request, tmp_path, tmp_path_factory):
    """start(*command, env=..., **popen) runs a command in the test's own folder."""
    captures = tmp_path_factory.mktemp("output")
    jobs = request.node.stash[JOBS] = []

    def start_job(*command, **options):
        jobs.append(Job(command, tmp_path, captures / str(len(jobs)), **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill()
    # So every test, the chaos tests among them, is also one for false alarms.
    if not request.node.get_closest_marker("alarms"):
        assert not [alarm for job in jobs if (alarm := job.alarm())]


@pytest.fixture
def launch(start):
    """launch(*arguments) starts accel-launch; follow it with .finish(status)."""
    return lambda *arguments, **options: start(LAUNCHER, *arguments, **options)


@pytest.fixture
def run(launch, tmp_path):
    """The run folder "run", for the scripted trainer."""
    return Run(launch, tmp_path)


@pytest.fixture
def meeting(launch):
    meeting = Meeting(launch)
    with meeting.reservations:
        yield meeting


@pytest.fixture
def terminal(start):
    terminal = Terminal(start)
    yield terminal
    terminal.close()


@pytest.fixture
def config(start):
    return lambda *arguments, **options: start(CONFIG, *arguments, **options)


@pytest.fixture
def ctl(start):
    return lambda *arguments, **options: start(CTL, *arguments, **options)


def describe_jobs(jobs):
    """Sections for a report. If there are too many jobs, the latest are nearest to the failure."""
    numbered = list(enumerate(jobs, 1))[-MOST_JOBS_REPORTED:]
    return [(f"job {number} of {len(jobs)}", job.describe()) for number, job in numbered]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # A rare failure may never come again, and its cause is often in another job than the one that
    # the assertion looked at. Sections travel with the report, so xdist shows them too.
    if report.failed:
        report.sections += describe_jobs(item.stash.get(JOBS, []))
    # CI has all that the tests need, so a skip there would hide a broken set-up.
    if report.skipped and os.environ.get("CI") and NEEDS_GPU not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
