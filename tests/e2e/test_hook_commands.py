"""The shell commands of [hooks]."""

import json
import os
import re
import signal

import pytest

from e2e.scripted import events, go, keeper_of, notes, peak_memory_mb, script, wait_for_deaths
from harness import json_lines, settings

AWAIT_WORD = "until [ -e word ]; do sleep 0.01; done"


def hook_pid(job):
    path = job.folder / "pid"
    return int(job.until(lambda: path.exists() and path.read_text(), "the hook to start"))


def test_each_hook_gets_its_line_of_the_events_and_the_folder(run, tmp_path):
    hooks = {f"hooks__on_{name}": f"cat >>{name}" for name in ("failure", "checkpoint", "end")}
    job = run.start(
        "at=compute:1:5:kill", training__steps=8, checkpoint__every_steps=2, **hooks
    ).finish()
    lines = (run.path / "events.jsonl").read_text().splitlines()
    for name, kind in ("failure", "failure"), ("checkpoint", "checkpoint"), ("end", "verdict"):
        wanted = [line for line in lines if json.loads(line)["event"] == kind]
        assert wanted
        assert (tmp_path / name).read_text().splitlines() == [
            f'{line[:-1]},"run_folder":"{run.path}"}}' for line in wanted
        ]
    assert "hooks." not in job.err


def test_a_hook_needs_no_folder_and_gets_neither_the_token_nor_blocked_signals(launch, tmp_path):
    hook = "cat >end; env >variables; exec grep SigBlk /proc/self/status >mask"
    env = {"ACCEL_TOKEN": "a-token-that-only-the-tests-know", "OTHER": "1"}
    launch(*settings(hooks__on_end=hook), "sh", "-c", "exit 3", env=env).finish(3)
    (event,) = json_lines(tmp_path / "end")
    assert event == {"time": event["time"], "event": "verdict", "status": 3, "restarts": 0}
    variables = (tmp_path / "variables").read_text()
    assert "OTHER=1" in variables
    assert "a-token" not in variables
    assert int((tmp_path / "mask").read_text().split()[1], 16) == 0


@pytest.mark.parametrize(
    ("hook", "warning"),
    [
        (
            r"seq 3; printf 'a\n\nb\033c\n' >&2; echo d; exit 7",
            "exited with status 7; its last words:\n    2\n    3\n    a\n    b c\n    d",
        ),
        ("kill -USR1 $$", "was killed by SIGUSR1"),
    ],
)
def test_a_hook_that_fails_is_only_a_warning(launch, hook, warning):
    job = launch("--run-dir", "run", *settings(hooks__on_end=hook), "true").finish(0)
    assert job.err == f"accel-launch: hooks.on_end {warning}\n"
    assert events(job, "warning")[0]["text"] == f"hooks.on_end {warning}"


@pytest.mark.parametrize(("rest", "who"), [("wait", ""), ("true", "a background process of ")])
def test_a_hook_is_killed_with_its_children_at_the_timeout(launch, rest, who):
    hook = f"trap '' TERM; sleep 1000 & echo $! >pid; {rest}"
    job = launch(*settings(hooks__on_end=hook, hooks__timeout=0.7), "true").finish(0)
    assert job.err == f"accel-launch: {who}hooks.on_end was killed after hooks.timeout (0.7 s)\n"
    wait_for_deaths([hook_pid(job)])


def test_a_process_that_leaves_the_hook_s_group_is_not_waited_for(launch):
    hook = "setsid sleep 1000 & echo $! >pid"
    job = launch(*settings(hooks__on_end=hook, hooks__timeout="1h"), "true").finish(0)
    os.kill(hook_pid(job), signal.SIGKILL)
    assert job.err == ""


@pytest.mark.heavy
def test_a_flood_from_a_hook_takes_no_memory(launch, tmp_path):
    hook = f"head -c 100000000 /dev/zero; echo $$ >pid; {AWAIT_WORD}"
    job = launch(*settings(hooks__on_end=hook), "true")
    hook_pid(job)
    assert peak_memory_mb(job.pid) < 16
    (tmp_path / "word").touch()
    assert job.finish(0).err == ""


def test_a_slow_hook_skips_the_oldest_events_and_delays_nothing(run, tmp_path):
    hooks = {"hooks__on_checkpoint": f"cat >>seen; {AWAIT_WORD}", "hooks__on_end": "touch word"}
    job = run.start(
        training__steps=24, checkpoint__every_steps=1, hooks__timeout="1h", **hooks
    ).finish()
    saved = [event["step"] for event in events(job, "checkpoint")]
    assert [event["step"] for event in json_lines(tmp_path / "seen")] == saved[:1] + saved[-16:]
    assert (
        f"hooks.on_checkpoint is too slow, and was skipped for {len(saved) - 17} events, "
        f"from step {saved[1]} to {saved[-17]}\n"
    ) in job.err


def test_the_exit_waits_for_one_timeout_however_many_events_are_due(run):
    hooks = {"hooks__on_checkpoint": "sleep 1000", "hooks__timeout": 0.7}
    job = run.start(training__steps=12, checkpoint__every_steps=1, **hooks).finish()
    skipped = sum(map(int, re.findall(r"was skipped for (\d+) event", job.err)))
    assert skipped > 0
    assert skipped + job.err.count("was killed") == len(events(job, "checkpoint"))


@pytest.mark.parametrize("early", [True, False], ids=["stopped", "signalled at its end"])
def test_a_stop_signal_leaves_the_last_hook_its_time(launch, early):
    timeout = 2.3 if early else 0.7  # the first is longer than the wait for a slow reader
    hook = settings(hooks__on_end="echo $$ >pid; sleep 1000", hooks__timeout=timeout)
    job = launch(*hook, *script("ready()"))
    notes(job, "ready", 1)
    if not early:
        hook_pid(go(job))
    job.send(signal.SIGTERM)
    assert "hooks.on_end was killed after hooks.timeout" in job.finish(143 if early else 0).err


def test_a_second_interrupt_ends_the_launcher_and_the_hook(launch):
    hook = settings(hooks__on_end="echo $$ >pid; exec sleep 1000", hooks__timeout="1h")
    job = launch(*hook, *script("ready()"))
    notes(job, "ready", 1)
    job.send(signal.SIGINT)
    pid = hook_pid(job)
    job.send(signal.SIGINT)
    job.finish(130)
    wait_for_deaths([pid])


def test_a_hook_outlives_a_keeper_that_is_killed(launch, tmp_path):
    hook = f"echo $$ >pid; {AWAIT_WORD}; echo done >>done"
    hooks = settings(hooks__on_failure=hook, hooks__on_end="touch word")
    job = launch(*hooks, "--max-restarts", 1, *script("ready() if ATTEMPT else sys.exit(3)"))
    notes(job, "ready", 1)
    os.kill(keeper_of(job), signal.SIGKILL)
    job.finish(None)
    assert (tmp_path / "done").read_text() == "done\n" * 2


def test_one_machine_runs_the_hooks_of_a_job_on_several(meeting, tmp_path):
    hook = "cat >>end; false"
    jobs = [meeting.node(2, "true", rank=rank, hooks__on_end=hook) for rank in (0, 1)]
    assert "hooks.on_end exited with status 1" in jobs[0].finish(0).err
    jobs[1].finish(0)
    assert len(json_lines(tmp_path / "end")) == 1
