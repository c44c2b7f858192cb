"""The launcher's own helpers and resources fail it."""

import os
import re
import signal

import pytest

from e2e.scripted import go, keeper_of, pids, script, summary
from harness import preloading

# The launcher's calls of FUNCTION on paths with "slow" in them wait while the file "stall" exists.
STALLING = r"""
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
long FUNCTION(const char *path, long second) {
    while (!strcmp(program_invocation_short_name, "accel-launch") && strstr(path, "slow") &&
           access("stall", F_OK) == 0) {
        close(creat("stalled", 0666));
        usleep(1000);
    }
    return ((long (*)(const char *, long))dlsym(RTLD_NEXT, __func__))(path, second);
}
"""

NO_THREADS = r"""
#include <errno.h>
int pthread_create(void) { return EAGAIN; }
"""

# From its main function on, the launcher gets only LAST allocations.
SCARCE_MEMORY = r"""
#include <errno.h>
#include <stdlib.h>
#include <string.h>
void *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static _Atomic long calls;
static int is_refused(void) {
    const char *last = getenv("LAST");
    int refused = last && !strcmp(program_invocation_short_name, "accel-launch") &&
                  ++calls > atol(last);
    errno = refused ? ENOMEM : errno;
    return refused;
}
void *calloc(size_t count, size_t size) { return is_refused() ? NULL : __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return is_refused() ? NULL : __libc_realloc(old, size); }
void *malloc(size_t size) { return is_refused() ? NULL : __libc_realloc(NULL, size); }
"""


def stalling(function, folder):
    return preloading(STALLING.replace("FUNCTION", function), folder / "stalling.so")


def test_a_stopped_keeper_is_named_and_does_not_defeat_a_stop(launch):
    job = launch("-n", 2, *script("ready()"))
    pids(job, "ready", 2)
    keeper = keeper_of(job)
    os.kill(keeper, signal.SIGSTOP)
    job.send(signal.SIGTERM)
    assert f"accel-keeper (pid {keeper}) had been stopped" in job.finish(143).err


def test_a_worker_that_is_killed_from_outside_is_shown_with_its_size(launch):
    job = launch(*script("held = b'x' * (200 << 20); os.kill(os.getpid(), signal.SIGKILL)"))
    size = re.search(r"it had held up to ([\d.]+) MiB of RAM", summary(job.finish(137)))
    assert 200 <= float(size[1]) < 300


def test_a_launcher_that_is_killed_while_it_waits_for_nodes_leaves_nothing(meeting, tmp_path):
    (tmp_path / "tmp").mkdir()
    job = meeting.host(2, "true", env={"TMPDIR": str(tmp_path / "tmp")})
    job.says("waiting for node")
    job.kill()
    assert not list((tmp_path / "tmp").iterdir())


def test_a_disk_that_stalls_before_a_restart_does_not_defeat_a_stop(launch, tmp_path):
    body = "ready(); sys.exit(3)"
    flags = ["--max-restarts", 1, "--log-dir", "slow"]
    job = launch(*flags, *script(body), env=stalling("mkdir", tmp_path))
    pids(job, "ready", 1)
    (tmp_path / "stall").touch()
    go(job).until((tmp_path / "stalled").exists)
    job.send(signal.SIGTERM)
    job.finish(143)


def test_a_disk_that_stalls_after_an_attempt_does_not_hold_up_the_next(launch, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "stall").touch()
    env = {"TMPDIR": str(tmp_path / "slow"), **stalling("remove", tmp_path)}
    job = launch("--max-restarts", 1, *script("ready() if ATTEMPT else sys.exit(3)"), env=env)
    pids(job, "ready", 1)
    assert (tmp_path / "stalled").exists()
    (tmp_path / "stall").unlink()
    go(job).finish()


def test_a_launcher_that_cannot_get_a_thread_says_so_and_goes_on(launch, tmp_path):
    env = preloading(NO_THREADS, tmp_path / "no_threads.so")
    job = launch("--run-dir", "run", "-n", 2, "echo", "done", env=env).finish()
    assert job.out.count("done") == 2
    assert "a slow disk can now hold the launcher up" in job.err


@pytest.mark.heavy
def test_a_launcher_that_runs_out_of_memory_says_so_wherever_that_happens(launch, tmp_path):
    env = preloading(SCARCE_MEMORY, tmp_path / "scarce.so")
    for last in range(0, 5000, 3):
        job = launch("--run-dir", f"run-{last}", "echo", "done", env={**env, "LAST": str(last)})
        if job.finish(None).status == 0:
            break
        assert job.status > 0 and "memory" in job.err, last
    assert last > 100
    assert job.out == "done\n"
