"""accel-ctl on a job that runs, and on its folder afterwards."""

import json
import os
import re
import shutil
import signal
from html.parser import HTMLParser

import pytest

from e2e.saved_runs import ENDLESS, MISHAP
from e2e.scripted import ENDLESS_GRACE, go, pids, script
from harness import json_lines, preloading, process_state, worker


@pytest.fixture
def training(run):
    job = run.start("trace=1", "compute=1", training__steps=ENDLESS)
    run.await_progress(job, 6)
    return job


def status(ctl, folder="run"):
    return json.loads(ctl("status", folder, "--json").finish().out)


@pytest.mark.threads
def test_save_resize_and_stop_leave_the_unbroken_runs_weights(run, training, ctl):
    saved = int(re.fullmatch(r"step (\d+) is saved\n", ctl("save", "run").finish().out)[1])
    assert run.steps() == [saved]
    for count in (5, 1):
        ctl("resize", count, "run").finish()
        assert len(training.workers()) == status(ctl)["workers"] == count
    assert "not running; the last job ended with status 143" in ctl("stop", "run").finish().out
    training.finish(143)
    run.is_saved_at(run.latest())
    assert status(ctl)["saved_step"] == run.latest()
    assert status(ctl)["restarts"] == 0
    assert "no job is running" in ctl("save", "run").finish(1).err


def test_status_and_stacks_show_the_rank_that_is_held_up(run, ctl):
    job = run.start("at=compute:1:5:hold", n=3)
    run.await_hold(job, 5, 1)
    job.until(
        lambda: [rank["phase"] for rank in status(ctl)["ranks"]]
        == ["waiting", "compute", "waiting"]
    )
    assert re.search(
        rf"\n +1 .* {job.workers()[1]}  compute +4 ", ctl("status", "run").finish().out
    )
    stacks = ctl("stacks", "run").finish().out
    assert re.search(r"rank 1 on .*\n(.+\n)*.*mishap\.h", stacks)
    watcher = ctl("status", "--watch", "--json", "run")
    watcher.says('"running"')
    run.release(5)
    run.ends_unbroken(job)
    assert json.loads(watcher.finish().out.splitlines()[-1])["state"] == "not running"


def test_any_program_on_several_machines_can_be_looked_at(meeting, ctl):
    jobs = [meeting.node(2, "--run-dir", "run", *script("ready()"), rank=rank) for rank in (0, 1)]
    workers = pids(jobs[0], "ready", 2)
    jobs[0].until(lambda: [rank["pid"] for rank in status(ctl)["ranks"]] == workers)
    assert re.findall(r"(?m)^rank (\d) on", ctl("stacks", "run").finish().out) in (
        ["0", "1"],
        ["1", "0"],
    )
    assert "not in the runtime's training loop" in ctl("save", "run").finish(1).err
    go(jobs[0]).finish()


def test_a_resize_that_cannot_work_is_refused_and_the_job_goes_on(run, ctl):
    job = run.start("state=worker", "at=compute:0:5:hold")
    run.await_hold(job, 5, 0)
    assert "state for each worker" in ctl("resize", 3, "run").finish(1).err
    assert "1 to 1024 workers" in ctl("resize", 0, "run").finish(1).err
    run.release(5)
    job.finish()


def test_a_failure_right_after_a_resize_is_restarted(run, ctl):
    job = run.start("at=compute:0:5:hold", "at=compute:2:6:kill")
    run.await_hold(job, 5, 0)
    resizing = ctl("resize", 3, "run")
    job.says("resizing")
    run.release(5)
    run.ends_unbroken(job)
    assert "rank 2" in job.err
    resizing.finish(None)


def test_a_resize_does_not_wait_for_ever_for_a_wrapper(run, ctl):
    wrapper = ["sh", "-c", '"$@" || exec sleep 600', "sh"]
    job = run.start("trace=1", wrapper=wrapper, training__steps=ENDLESS, supervisor__grace="0.2s")
    run.await_progress(job, 6)
    ctl("resize", 3, "run").finish()
    assert "the grace of 0.2 s ran out" in job.err
    assert status(ctl)["restarts"] == 0


def test_a_resize_that_a_later_one_replaces_says_so(run, ctl):
    job = run.start("at=compute:0:5:hold", "compute=1", training__steps=ENDLESS)
    run.await_hold(job, 5, 0)
    first = ctl("resize", 3, "run")
    job.says("to 3 workers")
    second = ctl("resize", 4, "run")
    job.says("to 4 workers")
    run.release(5)
    second.finish()
    assert "a later resize" in first.finish(1).err


def test_a_save_that_a_crash_overtakes_is_made_by_the_next_attempt(run, ctl):
    job = run.start("at=compute:0:5:hold", "at=sync:0:5:kill", n=1, training__steps=ENDLESS)
    run.await_hold(job, 5, 0)
    job.send(signal.SIGSTOP)
    job.until(lambda: process_state(job.pid) == "T")
    saving = ctl("save", "run")
    (letter,) = saving.until(lambda: list(run.path.glob("control/*.ask")))
    job.send(signal.SIGCONT)
    job.until(lambda: not letter.exists())
    status(ctl)  # requests are served in turn
    run.release(5)
    saving.finish()
    assert run.latest() >= 4


def test_stacks_show_why_a_worker_will_not_stop(run, ctl):
    job = run.start("at=compute:1:5:hold", supervisor__grace=ENDLESS_GRACE[1])
    run.await_hold(job, 5, 1)
    job.send(signal.SIGTERM)
    job.says("stopping")
    assert "mishap.h" in ctl("stacks", "run").finish().out


def test_it_works_on_a_file_system_without_locks(run, training, ctl, tmp_path):
    source = "#include <errno.h>\nint flock(int fd, int how) { errno = ENOSYS; return -1; }"
    env = preloading(source, tmp_path / "lockless.so")
    assert "run: running" in ctl("status", "run", env=env).finish().out
    assert "not running" in ctl("stop", "run", env=env).finish().out


def test_a_run_that_goes_on_without_the_launcher_is_known_as_such(run, start, ctl):
    run.stop_at(4)
    job = start(MISHAP, "at=compute:0:6:hold", env={"ACCEL_LAUNCH_RUN_DIR": "run"})
    run.await_hold(job, 6, 0)
    assert "runs without accel-launch" in ctl("status", "run").finish(1).err


def test_only_the_owner_can_ask(run, training, ctl):
    control = run.path / "control"
    assert control.stat().st_mode & 0o777 == 0o700
    if os.geteuid() == 0:  # nobody else can make a file for another user
        (control / "x.draft").write_text("stop")
        shutil.chown(control / "x.draft", "nobody")
        (control / "x.draft").rename(control / "x.ask")
        training.until(lambda: not (control / "x.ask").exists())
    assert status(ctl)["state"] == "running"


def test_a_request_that_is_given_up_is_not_carried_out_later(run, training, ctl):
    training.send(signal.SIGSTOP)
    asking = ctl("stop", "run", umask=0o077)
    (letter,) = asking.until(lambda: list(run.path.glob("control/*.ask")))
    assert letter.stat().st_mode & 0o004  # or the job could not read one of root's
    asking.send(signal.SIGTERM)
    asking.finish(-signal.SIGTERM)
    training.send(signal.SIGCONT)
    assert status(ctl)["state"] == "running"


def test_checkpoints_are_verified_and_left_alone(run, ctl):
    run.stop_at(10, checkpoint__every_steps=4)
    assert re.findall(r"step-(\d+) +sound", ctl("checkpoints", "run").finish().out) == [
        "10",
        "8",
        "4",
    ]
    (run.checkpoints / "step-8/model.safetensors").write_bytes(b"x")
    before = run.contents()
    rows = json.loads(ctl("checkpoints", "--json", "run").finish(1).out)
    assert [row["sound"] for row in rows] == [True, False, True]
    assert run.contents() == before


@pytest.mark.alarms
def test_status_and_report_say_while_a_run_is_suspect(run, ctl):
    run.stop_at(4)
    job = run.start("at=boundary:1:6:flip", "flip=22", training__steps=ENDLESS)
    job.says("training goes on, but")
    ctl("save", "run").finish()
    reason = status(ctl)["suspect"]
    assert reason.startswith('after step 6, "weights" differs') and job.running()
    assert f"SUSPECT: {reason}" in ctl("stop", "run").finish().out
    (run.checkpoints / "latest").unlink()  # as on a file system without links
    for command in ("status", "report"):
        assert f"SUSPECT: {reason}" in ctl(command, "run").finish().out
        assert json.loads(ctl(command, "--json", "run").finish().out)["suspect"] == reason
    ctl("rewind", "run", 4).finish()
    assert "suspect" not in status(ctl)


def test_the_report_counts_failures_and_repeated_steps(run, ctl):
    run.stop_at(4)
    run.start("at=compute:0:9:kill", n=1).finish()
    with (run.path / "timings.jsonl").open("a") as timings:
        timings.write('nonsense\n{"step":')
    text = ctl("report", "run").finish().out
    assert re.match(r"run: 26 steps, loss from .* 1 failure, 4 steps repeated; \d+% of the", text)
    assert "was killed by SIGKILL at step 9" in text
    report = json.loads(ctl("report", "--json", "run").finish().out)
    assert report["steps_run"] == 30
    assert 0 < report["useful_seconds"] < report["seconds"]


def test_a_workers_text_stays_text(launch, ctl, tmp_path):
    words = "</pre>\t<script>alert('&')</script>"
    launch("--run-dir", "<b>", "sh", "-c", 'printf "$0\\377\\n" >&2; exit 3', words).finish(3)
    ctl("report", "<b>", "--html", "page.html").finish()
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "b", "link", "img"} & set(tags)
    assert words in "".join(texts)
    (failure,) = json.loads(ctl("report", "--json", "<b>").finish().out)["failures"]
    assert failure in json_lines(tmp_path / "<b>/events.jsonl")


def plots_of(ctl, tmp_path, *folders):
    """Each plot's HTML by its title. tests/browser checks the looks, but under no sanitizer."""
    ctl("report", *folders, "--html", "page.html").finish()
    page = (tmp_path / "page.html").read_text()
    assert page.endswith("</html>\n") and not re.search(r"[ M=-](nan|inf)\b", page)
    return dict(re.findall(r"(?s)<figcaption><h3>(.*?)</h3>(.*?)</figure>", page))


def test_a_page_plots_awkward_values(run, ctl, tmp_path):
    script = ("awkward=1", "evaluate=100", "crash=70", "late=1")
    values = {"training__steps": 600, "checkpoint__every_steps": 50, "checkpoint__keep": 2}
    run.start(*script, n=1, program=worker("curves"), **values).finish()
    (run.checkpoints / "step-550/manifest.json").write_text("{")
    plots = plots_of(ctl, tmp_path, "run")
    for name in ("constant", "zero", "negative", "tiny", "huge", "narrow", "decades", "gaps"):
        assert "class=curve" in plots[name] and "class=band" in plots[name]
    assert "no value is finite" in plots["never_finite"]
    assert ">last 7<" in plots["constant"]
    counter = "last 1.0000006e+09; lowest 1e+09 at step 1; highest 1.0000006e+09 at step 600"
    assert counter in plots["counter"]
    assert re.findall(r'class="mark (\w+)"', plots["Loss"]) == [
        *["gone"] * 10,
        *["checkpoint", "unusable", "failure", "failure"],
    ]


def test_a_page_compares_two_runs(run, ctl, tmp_path):
    run.start("awkward=1", "crash=7", n=1, program=worker("curves"), training__steps=30).finish()
    other = run.unbroken(training__steps=12).path.name
    plots = plots_of(ctl, tmp_path, "run", other)
    assert plots["Loss"].count("<circle") == 30 + 12
    assert "run: Failure at step 7" in plots["Loss"]
    assert f"{other}: not logged" in plots["counter"] and "run: not logged" in plots["weight"]
    assert "lowest 1000000001 at step 1; highest 1000000030 at step 30" in plots["counter"]
    assert "<title>1000000002 at step 2<" in plots["counter"]


def test_the_newest_folder_is_the_default_and_others_are_refused(launch, ctl):
    assert "name a run folder" in ctl("status").finish(2).err
    launch("--run-dir", "accel-runs/a", "true").finish()
    assert ctl("status").finish().out.startswith("accel-runs/a: not running")
    assert "is not a run folder" in ctl("report", ".").finish(2).err
    assert 'did you mean "status"' in ctl("staus").finish(2).err


def test_a_stop_that_saves_nothing_fails(run, ctl):
    job = run.start("at=update:0:5:hold", n=1, supervisor__grace="1s")
    run.await_hold(job, 5, 0)
    job.until(lambda: status(ctl)["step"] == 4)
    assert "step 4 was not saved" in ctl("stop", "run").finish(1).err


def test_a_long_step_is_useful_time_and_a_hang_is_not(run, ctl):
    run.stop_at(1)
    stretches = [(1, 1, False), (1, 0, False), (2, 1, False), (2, 0, True), (3, 1, True)]
    lines = [
        {"step": step, "steps": steps, "seconds": 2, "compute": [2], "caused": [0], "last": last}
        for step, steps, last in stretches
    ]
    (run.path / "timings.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    report = json.loads(ctl("report", "--json", "run").finish().out)
    assert (report["useful_seconds"], report["seconds"]) == (8, 10)
