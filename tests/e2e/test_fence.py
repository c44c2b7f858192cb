"""A former coordinator and its workers can change nothing, wherever they were paused."""

import itertools
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from e2e.saved_runs import FAULTY_DISK, MISHAP, SHARDED, resumes
from harness import found, is_alive, process_state, wait_until, worker

TERM = worker("term")
LAST_STEP = 4
RECIPE = {"training__steps": LAST_STEP, "checkpoint__every_steps": 2, "checkpoint__keep": 1}
MODEL = ["pieces=3", "size=10", "hooks=1"]
ENDED = "has ended: another coordinator has taken over"


class Terms:
    """Plays the launchers' part in a run folder, whose trainers run without one."""

    def __init__(self, run, start, memory):
        self.run, self.start = run, start
        # There are hundreds of trials, and most of their time on a disk would go into syncs.
        run.path, run.checkpoints = memory / "run", memory / "run/checkpoints"
        self.origin = memory / "origin"
        self.right = run.unbroken(*MODEL, **RECIPE)
        run.path.mkdir()

    def claim(self, term, *script):
        (self.run.path / f"coordinator.{term}").touch()
        return self.start(TERM, "begin", self.run.path, term, *script)

    def begin(self, term):
        self.claim(term).finish()

    def end(self, term):
        self.start(TERM, "end", self.run.path, term).finish()

    def train(self, term, *script, program=MISHAP, **values):
        values = {**RECIPE, **values, "launch__run_dir": self.run.path, "term": term}
        env = {f"ACCEL_{key.replace('__', '_').upper()}": str(values[key]) for key in values}
        return self.start(program, "log=1", *MODEL, *script, env=env)

    def train_faulty(self, term, *script):
        """It takes no lock, as if it were on another machine and its lock had been broken."""
        disk = ["early=1", "lacks=flock", f"match={self.run.path}"]
        return self.train(term, *disk, *script, program=FAULTY_DISK)

    def trials(self):
        """Counts from 0, each time with the run folder as it is now."""
        self.run.path.rename(self.origin)
        for number in itertools.count():
            shutil.rmtree(self.run.path, ignore_errors=True)
            shutil.copytree(self.origin, self.run.path, symlinks=True)
            yield number

    def newest(self):
        sound = [path.parent.name for path in found(self.run.checkpoints, "*/manifest.json")]
        steps = [int(name[5:]) for name in sound if re.fullmatch(r"step-\d+", name)]
        return max((step for step in steps if step <= LAST_STEP), default=0)

    def check_end(self, job):
        assert job.finish().digest == self.right.digest
        assert self.run.metrics() == self.right.metrics()
        assert self.run.latest() == LAST_STEP
        assert self.run.values(LAST_STEP) == self.right.values(LAST_STEP)

    def contents(self):
        """With the times, because a former rank 0 would often write the very same bytes."""
        contents = {}
        for path in self.run.path.rglob("*"):
            if path.is_symlink():
                contents[path] = path.readlink(), path.lstat().st_mtime_ns
            elif path.is_dir() or path.parent.name == "tensorboard":
                contents[path] = None
            elif path.name != "accel.lock":
                contents[path] = path.read_bytes(), path.stat().st_mtime_ns
        return contents

    def hidden(self):
        return sorted(path.name for path in self.run.path.rglob(".*"))

    def leave_a_whole_save(self):
        """Kills a job of term 1 when it has all the parts of step 2, and is about to publish."""
        self.begin(1)
        faulty = self.run.folder / "faulty"
        faulty.touch()
        job = self.run.start(
            *MODEL,
            *["fault=stop", "on=rename", "match=.accel-writing"],
            program=FAULTY_DISK,
            wrapper=["env", "ACCEL_TERM=1"],
            training__shard_copies=1,
            **RECIPE | SHARDED,
        )
        job.until(lambda: "T" in map(process_state, job.workers().values()), "the pause")
        workers = job.workers().values()
        job.kill()
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to die")
        faulty.unlink()


@pytest.fixture
def memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def terms(run, start, memory):
    return Terms(run, start, memory)


def pauses(job):
    """Waits until all of its threads have stopped, or it has ended."""
    return os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == (
        os.CLD_STOPPED
    )


def start_of(job):
    finished = re.search(r"already finished, at step (\d+)", job.err)
    return max(resumes(job), default=int(finished[1]) if finished else 0)


def leave_stray_metrics(terms):
    (terms.run.path / "metrics.jsonl").write_text("{}\n")


def leave_all_kinds_of_work(terms):
    """A save to complete, a rescue to adopt, and things to put back, move aside and remove."""
    checkpoints = terms.run.checkpoints
    terms.leave_a_whole_save()
    twin = terms.origin.with_name("twin")
    shutil.copytree(terms.run.path, twin)
    terms.train("", "at=boundary:0:3:stop").finish()
    shutil.copytree(checkpoints / "step-3", twin / "checkpoints/best.old-1")
    (checkpoints / "step-3").rename(twin / "checkpoints/aside-attempt-1-step-3-rank-1")
    shutil.copy(terms.run.path / "metrics.jsonl", twin)
    shutil.rmtree(terms.run.path)
    twin.rename(terms.run.path)
    for name in ("latest", "step-9", ".accel-shards-0-step-1", ".accel-writing-0"):
        (checkpoints / name).mkdir()
    (checkpoints / "step-9/manifest.json").write_text("damaged")


@pytest.mark.parametrize(
    ("prepare", "script", "notes"),
    [
        (leave_stray_metrics, [], ["metrics.jsonl.old-1"]),
        (
            leave_all_kinds_of_work,
            ["exchange=0"],
            ["is committed", "adopted step 3", "back in its place", "damaged-1", "latest.old-1"],
        ),
    ],
    ids=["beginning", "resuming"],
)
def test_a_former_rank_0_changes_nothing_wherever_it_was_paused(terms, prepare, script, notes):
    prepare(terms)
    terms.begin(2)
    for number in terms.trials():
        former = terms.train_faulty(2, *script, "best=2", "fault=stop", f"number={number}")
        if not pauses(former):
            break
        print(number, (terms.run.folder / "operations").read_text().splitlines()[-1])
        published, had_best = terms.newest(), bool(found(terms.run.checkpoints, "best*"))
        terms.begin(3)
        # It prunes nothing, so that there is something left for the other to prune.
        successor = terms.train(3, checkpoint__keep="all")
        terms.check_end(successor)
        assert start_of(successor) >= max(published, 3 if "adopted step 3" in notes else 0)
        assert not had_best or (terms.run.checkpoints / "best/manifest.json").exists()
        assert set(terms.hidden()) == {".accel-term-3"}
        left = terms.contents()

        former.send(signal.SIGCONT)
        former.finish(None)
        assert terms.contents() == left
        assert published == LAST_STEP if former.status == 0 else ENDED in former.err
    terms.check_end(former)
    assert [note for note in notes if note not in former.err] == []
    assert number > 50


def test_a_former_coordinator_harms_no_later_term_wherever_it_was_paused(terms):
    terms.leave_a_whole_save()
    for number in terms.trials():
        former = terms.claim(2, f"stop={number}")
        if not pauses(former):
            break
        terms.begin(3)
        successor = terms.train(3)
        terms.check_end(successor)
        assert resumes(successor) == [2]
        left = terms.contents()
        former.send(signal.SIGCONT)
        assert "its term is 3, and this one's was 2" in former.finish(1).err
        terms.end(2)
        assert terms.contents() == left
    former.finish()
    assert number > 15


def test_a_restart_within_a_term_undoes_a_rename_that_was_cut_short(terms):
    leave_all_kinds_of_work(terms)
    terms.begin(2)
    (terms.run.folder / "faulty").touch()
    aside = "aside-attempt-1-step-3-rank-1"
    script = ["early=1", "fault=kill", "on=rename", f"match=.accel-term-2/{aside}"]
    terms.train(2, *script, program=FAULTY_DISK).finish(-signal.SIGKILL)
    assert aside not in terms.run.names()
    job = terms.train(2)
    terms.check_end(job)
    assert resumes(job) == [3]


@pytest.mark.parametrize("is_ended", [True, False], ids=["ended", "killed"])
def test_a_job_without_terms_completes_the_save_that_a_term_has_left(terms, is_ended):
    terms.leave_a_whole_save()
    if is_ended:
        terms.end(1)
        assert [name[:14] for name in terms.hidden()] == [".accel-writing"]
    job = terms.train("")
    terms.check_end(job)
    assert resumes(job) == [2]
    assert terms.hidden() == []


def test_in_a_term_the_run_folder_may_move_and_the_checkpoints_may_go(terms):
    run = terms.run
    terms.begin(1)
    job = terms.train(1, "at=compute:0:1:hold", "at=boundary:0:1:stop")
    run.await_hold(job, 1, 0)
    assert not run.checkpoints.exists()
    run.release(1)
    job.finish()
    terms.begin(2)
    job = terms.train(2, "at=compute:0:2:hold")
    run.await_hold(job, 2, 0)
    shutil.rmtree(run.checkpoints)
    run.path = run.path.rename(run.path.with_name("moved"))
    run.checkpoints = run.path / "checkpoints"
    run.release(2)
    terms.check_end(job)
    assert "it is made anew" in job.err
    terms.end(2)
    assert terms.hidden() == []


def test_in_a_term_the_checkpoints_may_lie_on_another_disk(terms, tmp_path):
    (tmp_path / "other").mkdir()
    terms.run.checkpoints.symlink_to(tmp_path / "other")
    terms.begin(1)
    terms.check_end(terms.train(1))
    terms.end(1)
    assert terms.run.names() == ["latest", f"step-{LAST_STEP}"]


def test_a_term_that_was_inherited_from_another_run_is_ignored(terms):
    job = terms.train(7)
    terms.check_end(job)
    assert "ACCEL_TERM" not in job.err
    assert 'ACCEL_TERM is "seven", which is no term' in terms.train("seven").finish(None).err
