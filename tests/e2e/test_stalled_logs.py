"""The launcher's writing, when it cannot go as planned. tests/unit/disk_sink.c has the exit."""

import re

import pytest

from e2e.scripted import events, go, notes, peak_memory_mb, script
from harness import preloading

STALLING = r"""
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int fd, const void *data, size_t size) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/attempt-0/rank-"))
        while (access("disk-is-back", F_OK) < 0)
            usleep(2000);
    return syscall(SYS_write, fd, data, size);
}
"""

NO_THREADS = """
#include <errno.h>

int pthread_create(void *thread, void *attributes, void *work, void *argument) { return EAGAIN; }
"""


@pytest.mark.heavy
def test_a_stalled_disk_is_named_and_the_workers_go_on(launch, tmp_path):
    body = "[write(b'~' * 1_000_000) for _ in range(40)]; ready(); write(b'the end')"
    flags = ["-n", 2, "--run-dir", "run", "--redirects", 1]
    job = launch(*flags, *script(body), env=preloading(STALLING, tmp_path / "stalling.so"))
    notes(job, "ready", 2)
    job.until(lambda: events(job, "warning"))
    assert events(job, "warning")[0]["text"] == (
        "the disk with the logs has stalled for 5 s; the job goes on, and what does not fit in "
        "8 MiB is dropped until the disk is back"
    )
    assert peak_memory_mb(job.pid) < 24
    (tmp_path / "disk-is-back").touch()
    said = int(job.says(r"the disk with the logs is back after .*; (\d+) bytes were dropped")[1])
    go(job).finish()
    marked = 0
    for rank in (0, 1):
        log = (tmp_path / f"run/logs/attempt-0/rank-{rank}.out").read_text()
        missing = sum(map(int, re.findall(r"\n\[accel-launch: (\d+) bytes of output are mis", log)))
        assert log.count("~") + missing == 40_000_000
        assert log.endswith("the end")
        marked += missing
    assert marked == said


def test_a_launcher_with_no_thread_says_so_once_and_loses_nothing(launch, tmp_path):
    env = preloading(NO_THREADS, tmp_path / "no-threads.so")
    job = launch("--log-dir", "logs", "sh", "-c", "echo out; echo err >&2", env=env).finish()
    assert job.err.count("cannot start a thread for writing: Resource temporarily") == 1
    assert job.out == (tmp_path / "logs/attempt-0/rank-0.out").read_text() == "out\n"
