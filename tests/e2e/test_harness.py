"""The report of a failed test shows every job that the test started."""

import re
import shutil
import sys

import pytest

from harness import ROOT

TESTS = r"""
import pytest

def test_fails(start, launch):
    launch("sh", "-c", "echo out-$((1 + 1)); echo err-$((1 + 2)) >&2; exit 7").finish(7)
    start("sh", "-c", "echo waits-$((2 + 2)); exec tail -f /dev/null", "\udcff").says("waits")
    start("seq", 1000000).finish()
    pytest.fail("on purpose")

def test_passes(start):
    start("echo", "unseen").finish()

@pytest.fixture
def broken(start):
    for number in range(1, 41):
        start("echo", f"number-{number}").finish()
    raise OSError

def test_cannot_be_set_up(broken):
    pass
"""


@pytest.mark.parametrize("processes", [0, 1], ids=["plain", "xdist"])
def test_a_failure_shows_each_jobs_command_status_and_output(start, tmp_path, processes):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_inner.py").write_text(TESTS)
    flags = ["-n", processes, "--basetemp", tmp_path / "inner", "--tb=short"]
    job = start(sys.executable, "-m", "pytest", *flags, env={"PYTHONPATH": str(ROOT / "tests")})
    report = job.finish(1).out
    assert "1 failed, 1 passed, 1 error" in report
    jobs = dict(re.findall(r"(?ms)^-+ job (\d+ of \d+) -+\n(.*?)(?=^[-=]{5})", report))

    assert re.match(r"command: \S+/accel-launch sh -c 'echo out-", jobs["1 of 3"])
    assert re.search(r"(?s)\nstatus: 7\nstdout:\nout-2\nstderr:\n.*err-3", jobs["1 of 3"])
    assert "\nstatus: still running\nstdout:\nwaits-4\n" in jobs["2 of 3"]
    assert re.search(r"(?s)stdout:\n1\n2\n.* bytes left out.*\n1000000\n", jobs["3 of 3"])
    assert len(jobs["3 of 3"]) < 7000
    assert "stdout:\nnumber-40\n" in jobs["40 of 40"] and "1 of 40" not in jobs
    assert "unseen" not in report
