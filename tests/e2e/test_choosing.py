"""accel-ctl rewind and fork."""

import itertools
import shutil
import tempfile

import pytest

from e2e.saved_runs import ENDLESS, SHARDED, Run, resumes
from e2e.tabular import batching, mixed_table, train_fixture  # noqa: F401
from harness import ROOT, json_lines, preloading, worker

EVERY_FIVE = {"checkpoint__every_steps": 5, "checkpoint__keep": "all"}
NOTE = "rewound-to.txt"

# Kills its process before the file operation of the number in DIE_AT.
KILLER = r"""
#include <dlfcn.h>
#include <stdlib.h>
int raise(int);
static int count;
#define BEFORE(name) long name(long a, long b, long c) { \
    if (count++ == atoi(getenv("DIE_AT"))) raise(9); \
    return ((long (*)(long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c); }
BEFORE(mkdir) BEFORE(rename) BEFORE(symlink) BEFORE(unlink) BEFORE(ftruncate) BEFORE(write)
"""


@pytest.fixture
def dying_at(tmp_path):
    """dying_at(number) gives the environment for that."""
    fixed = preloading(KILLER, tmp_path / "killer.so")
    return lambda number: {**fixed, "DIE_AT": str(number)}


@pytest.fixture
def new(launch, tmp_path):
    return Run(launch, tmp_path, "new")


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != NOTE]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def first_lines(text, count):
    return b"".join(text.splitlines(keepends=True)[:count])


def damage(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_rewind_sets_all_that_is_later_aside_and_the_run_goes_on_unbroken(run, ctl):
    script = "hooks=1", "best=12"
    run.start(*script, **EVERY_FIVE).finish()
    shutil.copytree(run.checkpoints / "step-25", run.checkpoints / "aside-attempt-0-step-25-rank-1")
    shutil.copytree(run.checkpoints / "step-5", run.checkpoints / "early")
    files, metrics = files_in(run.checkpoints), run.metrics()
    assert ctl("rewind", "run", 10).finish().out == (
        "set aside in run/rewound-1: aside-attempt-0-step-25-rank-1, best, step-26, step-25, "
        "step-20, step-15, a copy of metrics.jsonl\nthe next start resumes from step 10\n"
    )
    assert run.names() == ["early", "latest", "step-10", "step-5"]
    assert run.latest() == 10
    assert files_in(run.checkpoints) | files_in(run.path / "rewound-1/checkpoints") == files
    assert (run.path / "rewound-1/metrics.jsonl").read_bytes() == metrics
    assert run.metrics() == first_lines(metrics, 10)
    assert ctl("rewind", "run", "step-10").finish().out == "the next start resumes from step 10\n"

    job = run.start(*script, n=3, training__skip_steps="12-14")
    run.ends_unbroken(job, *script, training__skip_steps="12-14")
    assert resumes(job) == [10]
    out = ctl("rewind", "run", 5).finish().out
    assert "run/rewound-2" in out
    assert "training.skip_steps = 12-14 was set after this checkpoint; set it again" in out


def test_rewind_names_the_settings_that_go_back_and_its_step_is_not_pruned(run, ctl):
    run.stop_at(5)
    run.start(training__clip_norm=3, **EVERY_FIVE).finish()
    forgotten = [line for line in ctl("rewind", "run", 5).finish().out.split("\n") if "=" in line]
    assert forgotten == [
        f"{setting} was set after this checkpoint; set it again to keep it"
        for setting in ("training.clip_norm = 3", "checkpoint.keep = all")
    ]
    assert ctl("rewind", "run", 20).finish(1).err.endswith("fork can take it from run/rewound-1\n")
    run.start(checkpoint__every_steps=5, checkpoint__keep=1).finish()
    assert run.steps() == [5, 26]
    (run.checkpoints / "step-5" / NOTE).unlink()
    run.start(training__steps=30).finish()
    assert run.steps() == [30]


def test_checkpoints_on_another_disk_are_set_aside_on_that_disk(run, new, ctl):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        run.path.mkdir()
        run.checkpoints.symlink_to(other)
        run.start(**EVERY_FIVE).finish()
        ctl("rewind", "run", 10).finish()
        assert run.names() == ["latest", "rewound-1.kept", "step-10", "step-5"]
        job = run.start()
        run.ends_unbroken(job)
        assert resumes(job) == [10]
        ctl("fork", "run/rewound-1", 20, "new").finish()
    assert resumes(new.start().finish()) == [20]


def test_rewind_goes_by_commit_as_well_as_by_step(run, ctl):
    run.stop_at(12, **EVERY_FIVE)
    for step in (10, 12):
        (run.checkpoints / f"step-{step}").rename(run.folder / f"step-{step}")
    for step in (6, 7, 8):
        run.stop_at(step)
    (run.folder / "step-10").rename(run.checkpoints / "step-10")
    ctl("rewind", "run", 10).finish()
    assert run.steps() == [5, 6, 10]
    assert resumes(run.start().finish()) == [10]


def test_what_cannot_be_chosen_is_refused_and_nothing_changes(run, ctl, tmp_path):
    run.stop_at(12, "hooks=1", "best=7", **EVERY_FIVE)
    damage(run.checkpoints / "step-5/model.safetensors")
    shutil.copytree(run.checkpoints / "step-10", run.checkpoints / "step-3")
    before, beside = run.contents(), set(tmp_path.iterdir())
    for command, more in (("rewind", []), ("fork", ["new"])):
        for step, status, expected in (
            (7, 1, "run has no checkpoint of step 7; it has steps 12, 10, 3, 5\n"),
            (5, 1, "run/checkpoints/step-5 cannot be used: model.safetensors does not match"),
            (3, 1, "has been renamed: it holds a regular checkpoint of step 10"),
            ("best", 2, "no run goes on from a named checkpoint"),
            ("ten", 2, 'STEP is "ten", but must be a step\'s number\n'),
        ):
            assert expected in ctl(command, "run", step, *more).finish(status).err
        assert "usage: accel-ctl" in ctl(command, 10, *more).finish(2).err
        assert "is not a run folder" in ctl(command, "nowhere", 10, *more).finish(2).err
    assert "run is not empty; name a new folder" in ctl("fork", "run", 10, "run").finish(1).err
    assert "is for checkpoints" in ctl("fork", "run", 10, "run/checkpoints/step-20").finish(1).err
    assert run.contents() == before
    assert set(tmp_path.iterdir()) == beside
    assert not list(run.path.glob("rewound-*"))


def test_a_running_job_can_be_forked_but_not_rewound(run, new, ctl):
    job = run.start("at=compute:0:8:hold", training__steps=ENDLESS, **EVERY_FIVE)
    run.await_hold(job, 8, 0)
    job.until((run.checkpoints / "step-5").exists)
    assert "a job is running in run; end it first" in ctl("rewind", "run", 5).finish(1).err
    new.path.mkdir()
    ctl("fork", "run", 5, "new/").finish()
    new.ends_unbroken(new.start(training__steps=9), training__steps=9)


@pytest.mark.parametrize("command", [("rewind", "run", 10), ("fork", "run", 10, "new")])
def test_a_kill_at_any_file_operation_loses_nothing(run, new, ctl, dying_at, command):
    run.stop_at(17, **EVERY_FIVE)
    original = run.path.rename(run.folder / "original")
    files, metrics = files_in(original / "checkpoints"), (original / "metrics.jsonl").read_bytes()
    for number in itertools.count():
        for folder in (run.path, new.path):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, run.path, symlinks=True)
        if ctl(*command, env=dying_at(number)).finish(None).status == 0:
            break
        assert run.metrics().count(b"\n") >= max(run.steps())
        assert not new.path.exists()
        ctl(*command).finish()
        found = [files_in(folder) for folder in run.path.glob("**/checkpoints")]
        assert dict(pair for each in found for pair in each.items()) == files
        assert metrics in [path.read_bytes() for path in run.path.glob("**/metrics.jsonl")]
        result = run if command[0] == "rewind" else new
        assert (max(result.steps()), result.latest()) == (10, 10)
        assert result.metrics() == first_lines(metrics, 10)
        assert not list(run.folder.glob(".new*"))
    assert number > 10


def test_an_unchanged_fork_has_its_parents_bits_and_its_own_files(run, new, ctl):
    digest = run.start("state=bytes", **EVERY_FIVE).finish().digest
    before = run.contents()
    out = ctl("fork", "run", 10, "new").finish().out
    assert out == "forked at step 10; start the new run with --run-dir new\n"
    assert run.contents() == before
    assert new.metrics() == first_lines(run.metrics(), 10)
    assert {path.stat().st_nlink for path in (new.checkpoints / "step-10").iterdir()} == {1}
    parent, manifest = run.manifest(10)["run"], new.manifest(10)
    assert manifest["forked_from"] == {"run": parent, "step": 10, "folder": str(run.path)}
    assert manifest["run"] != parent
    job = new.start("state=bytes", n=3).finish()
    assert (job.digest, new.metrics()) == (digest, run.metrics())
    assert "changed" not in job.err
    assert "forked_from" not in new.manifest(26)


def test_what_a_rewind_has_set_aside_can_be_forked(run, new, ctl):
    digest = run.start(**EVERY_FIVE).finish().digest
    ctl("rewind", "run", 5).finish()
    ctl("fork", "run/rewound-1", 20, "new").finish()
    assert new.start().finish().digest == digest
    assert new.steps_in_metrics() == list(range(1, 27))


@pytest.mark.parametrize(
    ("script", "changed", "said", "steps"),
    [
        ([], {"training__seed": 4}, "training.seed was 0 and is now 4", 26),
        ([], {"training__micro_batch": 4}, "training.micro_batch was 2 and is now 4", 26),
        ([], {"training__global_batch": 30}, "from sample 60 instead of 80, and the run ends", 16),
        ([], {"training__accumulation_steps": 1}, "goes on from sample 80, and the run ends", 40),
        (["samples=20"], {}, "the data had 100 samples and now has 20 samples", 16),
    ],
)
def test_a_fork_may_change_until_its_first_checkpoint(run, new, ctl, script, changed, said, steps):
    recipe = {"scheduler__kind": "linear", "scheduler__learning_rate": 0.01}
    digest = run.start(**recipe, **EVERY_FIVE).finish().digest
    calm = Run(run.launch, run.folder, "calm")
    for name in ("new", "calm"):
        ctl("fork", "run", 10, name).finish()
    job = calm.start(*script, n=1, **recipe, **changed).finish()
    assert said in job.err
    assert job.digest != digest
    assert calm.steps_in_metrics() == list(range(1, steps + 1))
    assert json_lines(calm.path / "metrics.jsonl")[-1]["lr"] == pytest.approx(0.01 / steps)

    kills = "at=update:*:12:kill", "at=compute:1:14:kill"
    rough = new.start(*script, *kills, n=3, **recipe, **changed).finish()
    assert resumes(rough) == [10, 10, 13]
    assert (rough.digest, new.metrics()) == (job.digest, calm.metrics())
    assert "cannot resume in" in new.start(**recipe).finish(2).err


def test_a_fork_keeps_a_schedules_own_end_and_the_other_rules(run, new, ctl):
    run.stop_at(10, scheduler__kind="linear", scheduler__total=50)
    ctl("fork", "run", 10, "new").finish()
    assert "scheduler.kind was linear and is now constant" in new.start().finish(2).err
    new.start(scheduler__kind="linear", training__global_batch=20).finish()
    assert new.manifest(16)["settings"]["scheduler.total"] == "50"


@pytest.mark.parametrize(("stream", "first"), [(False, 6), (True, 9)])
def test_with_another_batch_no_sample_is_missed_but_a_stream_never_goes_back(
    train, ctl, stream, first
):
    rows, recipe = mixed_table(14, 1), {"stream": stream, "training__shuffle": "off"}
    train(rows, at=2, **batching(1, 4), **recipe)
    ctl("fork", "run", 2, "new").finish()
    assert train(rows, 2, "new", **batching(1, 3), **recipe).samples(0) == list(range(first, 14))


def test_both_work_on_format_1(run, new, ctl):
    shutil.copytree(ROOT / "tests/fixtures/format-1", run.path, symlinks=True)
    ctl("fork", "run", 7, "new").finish()
    run.start("size=4", program=worker("plain")).finish()
    ctl("rewind", "run", 7).finish()
    for each in (run, new):
        job = each.start("size=4", program=worker("plain")).finish()
        assert (resumes(job), job.digest) == ([7], "2e7200c06ab8e7c5")
        assert each.steps_in_metrics() == list(range(1, 27))


def test_a_fork_of_a_rescue_does_its_hooks_again_and_stays(run, new, ctl):
    run.start("hooks=1", "at=hook:1:7:kill", supervisor__max_restarts=0).finish(None)
    assert "hooks_due" in run.manifest(7)
    ctl("fork", "run", 7, "new").finish()
    new.ends_unbroken(new.start("hooks=1"), "hooks=1")
    assert new.steps() == [7, 26]


def test_both_take_all_parts_of_a_sharded_run_which_then_skips_steps(run, new, ctl):
    script = "pieces=3", "frozen=600000"
    recipe = {"training__steps": 8, "training__skip_steps": "5-6"}
    run.stop_at(5, *script, n=3, checkpoint__every_steps=1, checkpoint__keep="all", **SHARDED)
    ctl("fork", "run", 3, "new").finish()
    original, copy = (each.checkpoints / "step-3" for each in (run, new))
    assert files_in(copy).keys() == files_in(original).keys()
    assert max(path.stat().st_nlink for path in original.iterdir()) > 1
    assert max(path.stat().st_nlink for path in copy.iterdir()) == 1
    ctl("rewind", "run", 3).finish()
    run.ends_unbroken(run.start(*script, n=3, **recipe, **SHARDED), *script, **recipe)
    new.ends_unbroken(new.start(*script, **recipe), *script, **recipe)
