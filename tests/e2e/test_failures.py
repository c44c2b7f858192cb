"""What the user is told when a worker fails, and with what status."""

import os
import re
import signal
from pathlib import Path

import pytest

from e2e.scripted import ENDLESS_GRACE, events, go, pids, script, summary, survivors
from harness import BUILD, LAUNCHER, wait_until, worker

ONCE = ("--run-dir", "run", "--max-restarts", 0)


def test_the_first_failure_leads_and_the_later_ones_are_consequences(launch):
    body = """
        ignore(signal.SIGTERM)
        ready()
        if RANK == 1:
            print("".join(f"line {i}\\n" for i in range(40)) + "no such file", file=sys.stderr)
            os._exit(7)
        wait_for("reaped")
        print("connection reset", file=sys.stderr)
        os._exit(9)
    """
    job = launch("-n", 4, *ENDLESS_GRACE, *script(body))
    culprit = pids(job, "ready", 4)[1]
    go(job).until(lambda: not Path(f"/proc/{culprit}").exists())
    (job.folder / "reaped").touch()
    assert summary(job.finish(7)).splitlines() == [
        "root cause: rank 1 exited with status 7",
        "  rank 1's last lines on stderr:",
        *(f"    line {i}" for i in range(26, 40)),
        "    no such file",
        "  as a consequence, ranks 0,2-3 exited with status 9",
    ]
    assert f"rank 1 ({os.uname().nodename}, pid {culprit})" in job.err


def test_a_failure_ends_the_peers_without_waiting_for_the_grace(launch):
    job = launch("-n", 4, *ENDLESS_GRACE, *script("ready(); os._exit(3) if RANK == 2 else idle()"))
    workers = pids(job, "ready", 4)
    assert summary(go(job).finish(3)).splitlines() == [
        "root cause: rank 2 exited with status 3",
        "  as a consequence, ranks 0-1,3 were ended by the launcher's SIGTERM",
    ]
    assert not survivors(workers)


def test_a_peer_that_ignores_the_dismissal_is_killed_at_the_grace(launch):
    body = "ignore(signal.SIGTERM); ready(); os._exit(3) if RANK else idle()"
    job = launch("-n", 2, "--grace", 0.3, *script(body))
    pids(job, "ready", 2)
    assert "rank 0 was ended by the launcher's SIGKILL" in summary(go(job).finish(3))
    assert "the grace of 0.3 s ran out, so rank 0 got SIGKILL" in job.err


def test_a_kill_from_outside_is_said_to_be_neither_ours_nor_for_memory(launch):
    job = launch("-n", 2, *script("ready()"))
    os.kill(pids(job, "ready", 2)[1], signal.SIGKILL)
    assert summary(job.finish(137)).startswith(
        "root cause: rank 1 was killed by SIGKILL; accel-launch did not send that signal\n"
    )
    assert "memory" not in job.err


@pytest.fixture
def small_cgroup():
    """A memory cgroup of 64 MiB, inside our own so that any limit on us still holds."""
    groups = Path("/proc/self/cgroup").read_text()
    if own := re.search(r":memory:(.*)", groups):
        parent, limit = f"/sys/fs/cgroup/memory{own[1]}", "memory.limit_in_bytes"
    else:
        parent, limit = "/sys/fs/cgroup" + re.search(r"0::(.*)", groups)[1], "memory.max"
    group = Path(parent) / f"accel-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / limit).write_text(str(64 << 20))
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"needs root, to make a memory cgroup: {error}")
    yield group
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "an empty cgroup")
    group.rmdir()


@pytest.mark.heavy
def test_out_of_memory_is_said_when_the_kernel_killed_the_worker(small_cgroup, start):
    body = "hoard = [os.urandom(1024) * 1024 for _ in range(2048 * RANK)]; RANK or idle()"
    enter = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
    job = start("sh", "-c", enter, small_cgroup, LAUNCHER, "-n", 2, *script(body)).finish(137)
    assert summary(job).startswith(
        "root cause: rank 1 was killed by SIGKILL; "
        "the kernel killed it because it was out of memory"
    )
    assert "training.shard" not in job.err


@pytest.mark.heavy
@pytest.mark.parametrize("count", [1, 2])
def test_trainers_that_run_out_of_memory_are_told_of_sharding(small_cgroup, start, count):
    enter = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
    trainer = [LAUNCHER, "-n", count, *ONCE, worker("mishap"), "size=20000000"]
    job = start("sh", "-c", enter, small_cgroup, *trainer).finish(137)
    assert "because it was out of memory" in job.err
    assert ("\n  training.shard = optimizer divides" in job.err) == (count > 1)


def test_a_trainer_that_exits_0_while_the_others_wait_is_a_failure(launch):
    job = launch("-n", 3, *ONCE, worker("unruly"), "act=exit", "code=0").finish(1)
    assert summary(job).startswith(
        'root cause: rank 1 exited with status 0 at step 5 in "compute", '
        "while the others waited for it\n"
    )


def test_a_rank_that_exits_0_without_ever_joining_is_a_failure(launch):
    job = launch("-n", 3, "sh", "-c", '[ $RANK = 2 ] || exec "$0"', worker("plain")).finish(1)
    assert summary(job).startswith(
        "root cause: rank 2 exited with status 0, while the others waited for it\n"
    )


def test_other_programs_ranks_may_finish_at_different_times(launch):
    job = launch("-n", 2, *script("note(f'ready.{RANK}', os.getpid()); RANK and wait_for('go')"))
    early = pids(job, "ready", 2)[0]
    job.until(lambda: not Path(f"/proc/{early}").exists())
    assert go(job).finish(0).err == ""


def test_a_trainer_s_crash_gives_step_phase_stack_and_rescue(launch):
    job = launch("-n", 3, *ONCE, worker("unruly"), "act=crash").finish(139)
    assert re.fullmatch(
        r"""root cause: rank 1 was killed by SIGSEGV at step 5 in "compute"
  rank 1's last lines on stderr:
    about to crash
  stack of rank 1, innermost call first:
    touch_forbidden_page at unruly.c:\d+(
    misbehave at unruly.c:\d+)?
    main at unruly.c:\d+
  as a consequence, ranks 0,2 stopped training
  a survivor saved step 4, the last one finished
  each rank's output is in run/logs/attempt-0""",
        summary(job),
    )
    (failure,) = events(job, "failure")
    wanted = {"rank": 1, "step": 5, "phase": "compute", "signal": "SIGSEGV", "status": 139}
    assert {key: failure[key] for key in wanted} == wanted
    assert failure["stderr"] == "about to crash\n"
    assert failure["rescued"] == 4
    assert failure["stacks"][0]["text"].startswith("touch_forbidden_page at")
    assert failure["consequences"] == [{"ranks": "0,2", "text": "stopped training"}]
    assert failure["text"] in job.err


@pytest.mark.parametrize(
    ("act", "function"), [("crash", "touch_forbidden_page"), ("overflow", "descend")]
)
def test_any_c_program_s_crash_gives_a_stack(launch, act, function):
    job = launch(worker("bystander"), act).finish(139)
    assert re.match(
        rf"root cause: rank 0 was killed by SIGSEGV\n.*\n    {function}\S* at bystander.c:\d+\n",
        summary(job),
    )


def test_a_python_crash_gives_python_s_frames_and_equal_stacks_are_grouped(launch):
    body = """
        def load_batch():
            os.kill(os.getpid(), signal.SIGSEGV)
        ignore(signal.SIGTERM)
        ready()
        load_batch()
    """
    job = launch("-n", 3, *script(body))
    pids(job, "ready", 3)
    text = summary(go(job).finish(139))
    assert re.findall("stack of (.*), innermost", text) == ["ranks 0-2"]
    assert re.search(r"line 4 in load_batch\n.*line 7 in <module>\n", text)
    assert "_PyEval" not in text
    assert "Fatal Python error" not in text


def test_a_stack_is_read_even_while_the_worker_is_sent_sigcont(launch):
    """The launcher sends one with every dismissal, which may meet a second rank's crash."""
    body = """
        import ctypes, subprocess
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))  # PR_SET_PTRACER: anybody
        target = os.getpid()
        if os.fork() == 0:
            while True:
                os.kill(target, signal.SIGCONT)
        subprocess.run([sys.argv[1], *[str(target)] * 5], check=True)
    """
    job = launch(*script(body), BUILD / "libexec/accel/accel-stack").finish(0)
    assert job.out.count("= ") == 5
    assert "cannot be read" not in job.out


def test_a_child_s_crash_is_not_passed_off_as_the_worker_s(launch):
    job = launch("sh", "-c", '"$0" crash; exit 5', worker("bystander")).finish(5)
    assert "(from the crash of a process that it started)\n    touch_forbidden" in summary(job)


def test_last_lines_are_shown_as_a_terminal_would_leave_them(launch):
    body = r"write(b'\r1%\r99%\n\n\033[31mred\033[0m\r\n' + b'x' * 900, 2); os._exit(1)"
    lines = summary(launch(*script(body)).finish(1)).splitlines()
    assert lines[2:] == ["    99%", "    red", "    " + "x" * 400 + "..."]


def test_a_rank_that_only_lost_its_peer_is_not_blamed_for_dying_first(launch):
    body = """
        if RANK == 0:
            note("victim", os.getpid())
            sys.exit("RuntimeError: Connection closed by peer")
        wait_for("victim")
        while os.path.exists(f"/proc/{open('victim').read()}"):
            time.sleep(0.002)
        write(b"ValueError: the real one\\n", 2)
        os._exit(7)
    """
    text = summary(launch("-n", 2, *script(body)).finish(7))
    assert text.startswith("root cause: rank 1 exited with status 7")
    assert "the real one" in text
