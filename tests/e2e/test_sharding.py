"""A sharded optimizer gives the unsharded run's bits, whatever happens to its workers."""

import random

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.saved_runs import FAULTY_DISK, SHARDED, Run, resumes
from harness import BUILD, ROOT, found

PIECES = ("pieces=7", "size=9000", "rounds=1")
ONE_COPY = {**SHARDED, "training__shard_copies": 1}


@pytest.mark.threads
@pytest.mark.parametrize("seed", range(12))
def test_any_layout_gives_the_unsharded_bits(run, seed):
    draw = random.Random(seed)
    workers, copies = draw.choice([(2, 1), (3, 1), (3, 2), (4, 2), (5, 2), (5, 3), (7, 2)])
    script = [f"pieces={draw.choice([1, 2, 7, 30])}", f"size={draw.choice([90, 4096, 9001])}"]
    recipe = {"training__global_batch": draw.randint(1, 31), "training__steps": 9}
    recipe["training__clip_norm"] = draw.choice(["off", 1])
    dealing = IN_ROUNDS if seed % 3 else {"training__bucket_kib": 4}
    sharding = {**SHARDED, "training__shard_copies": copies, "checkpoint__every_steps": 4}
    job = run.start(*script, "rounds=1", n=workers, **recipe, **dealing, **sharding)
    run.ends_unbroken(job, *script, **recipe)
    assert f"sharded over {workers} workers, in {copies} cop" in job.err
    assert run.values(8) == run.unbroken(*script, **{**recipe, "training__steps": 8}).values(8)


@pytest.mark.parametrize(("workers", "copies"), [(2, 1), (3, 2), (5, 2)])
def test_lm_bin_gives_its_unsharded_digest(launch, tmp_path, workers, copies):
    def digest(name, **values):
        run, program = Run(launch, tmp_path, name), BUILD / "examples/lm.bin"
        flags = [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]
        flags += ["--set=training.steps=12", "--run-dir", run.path, "-n", workers]
        return launch(*flags, program, ROOT / "LICENSE").finish().digest, run.values(12)

    assert digest("sharded", **SHARDED, training__shard_copies=copies) == digest("plain")


def test_each_shard_is_written_once_by_its_first_owner(run):
    run.start("pieces=4", n=3, **SHARDED).finish()
    shards = [f"optimizer-0000{number}.safetensors" for number in (1, 2, 3)]
    assert sorted(run.tensors(26)) == ["model.safetensors", *shards]
    assert run.values(26) == run.unbroken("pieces=4").values(26)


def test_sharding_may_be_switched_at_any_resume(run):
    run.stop_at(3, *PIECES, n=2)
    run.stop_at(7, *PIECES, n=5, **SHARDED, **IN_ROUNDS)
    run.stop_at(11, *PIECES, n=3, **ONE_COPY)
    run.stop_at(15, *PIECES, n=1, **SHARDED)
    run.stop_at(19, *PIECES, n=4, **SHARDED, training__shard_copies=3)
    run.ends_unbroken(run.start(*PIECES, n=3), *PIECES)


def test_a_resize_deals_the_shards_anew(run, ctl):
    job = run.start(*PIECES, "at=compute:0:6:hold", n=3, **SHARDED)
    run.await_hold(job, 6, 0)
    ctl("resize", 5, run.path).says("")
    job.says("resizing from 3 to 5")
    run.release(6)
    run.ends_unbroken(job, *PIECES)
    assert resumes(job) == [6]
    assert run.manifest(26)["workers"] == 5


@pytest.mark.parametrize("victim", range(3))
def test_a_death_costs_only_the_step_in_flight(run, victim):
    job = run.start(*PIECES, f"at=compute:{victim}:9:kill", n=3, **SHARDED, **IN_ROUNDS)
    run.ends_unbroken(job, *PIECES)
    assert resumes(job) == [8]
    assert run.names() == ["latest", "step-26"]


def test_a_death_in_the_hooks_costs_no_step(run):
    script = [*PIECES, "hooks=1", "best=5"]
    job = run.start(*script, "at=hook:1:9:kill", n=3, **SHARDED)
    run.ends_unbroken(job, *script)
    assert "resuming from step 9, whose hooks were cut short" in job.err
    assert len(list(run.checkpoints.glob("best/optimizer-*"))) == 3


def test_a_stop_that_is_short_of_time_saves_the_shards_of_the_step_before(run):
    values = {"training__global_batch": 9000, "supervisor__grace": 2}
    script = [*PIECES, "size=30", "samples=100000"]
    job = run.start("at=compute:*:2:crawl", *reversed(script), n=3, **ONE_COPY, **values)
    job.until(lambda: len(list(run.folder.glob("crawl-*"))) == 3, "the slow step")
    job.process.terminate()
    job.finish(143)
    assert run.commits() == [(1, "rescue")]
    assert run.values(1) == run.unbroken(*reversed(script), training__steps=1, **values).values(1)


def goes_back(run, job, why):
    run.ends_unbroken(job, *PIECES)
    assert why in job.err
    assert "the last checkpoint is step 4" in job.err
    assert resumes(job) == [4, 4]
    assert run.names() == ["latest", "step-26", "step-4"]


def test_with_one_copy_a_death_goes_back_to_the_last_checkpoint(run):
    run.stop_at(4, *PIECES)
    job = run.start(*PIECES, "at=compute:1:9:kill", n=3, **ONE_COPY)
    goes_back(run, job, "rank 1's shard of the optimizer's state (training.shard_copies = 1)")


def test_so_does_the_death_of_both_owners(run):
    run.stop_at(4, *PIECES)
    deaths = [f"at=compute:{rank}:9:{action}" for rank in (1, 3) for action in ("hold", "kill")]
    job = run.start(*PIECES, *deaths, n=4, **SHARDED)
    run.await_hold(job, 9, 1, 3)
    run.release(9)
    goes_back(run, job, "rank 1's shard of the optimizer's state (training.shard_copies = 2)")


def test_so_does_a_death_in_the_update(run):
    run.stop_at(4, *PIECES)
    holds = ["at=update:*:9:hold", "at=update:1:9:kill"]
    job = run.start(*PIECES, *holds, n=3, **SHARDED)
    run.await_hold(job, 9, 0, 1, 2)
    run.release(9)
    goes_back(run, job, "the failure came during the sharded update")


def test_a_program_without_the_flag_is_refused_on_any_number_of_workers(run):
    job = run.start(n=1, **SHARDED).finish(2)
    assert "training.shard = optimizer (--set), but the program lacks the flag" in job.err


def test_so_are_parameters_that_overlap_in_memory(run):
    job = run.start("pieces=3", "overlap=1", n=1, **SHARDED).finish(1)
    assert 'cannot shard "weights.2" and "again", which overlap in memory' in job.err


def test_an_update_that_is_not_shared_is_refused(run):
    job = run.start(*PIECES, "unshared=1", n=3, **SHARDED).finish(1)
    assert "accel_next_step was called where accel_share_update was expected" in job.err


def test_as_many_copies_as_workers_are_said_to_save_nothing(run):
    job = run.start(*PIECES, n=2, **SHARDED)
    run.ends_unbroken(job, *PIECES)
    assert "training.shard saves no memory on 2 workers" in job.err
    assert sorted(run.tensors(26)) == ["model.safetensors", "state.safetensors"]


@pytest.mark.threads
def test_nothing_is_published_until_the_slowest_writer_has_finished(run):
    (run.folder / "faulty").touch()
    script = [*PIECES, "fault=hold", "on=fsync", "victim=2", "at=compute:*:9:hold"]
    values = {"training__steps": 9, "checkpoint__every_steps": 5}
    job = run.start(*script, n=3, program=FAULTY_DISK, **SHARDED, **values)
    run.await_hold(job, 9, 0, 1, 2)
    assert run.steps() == []
    (run.folder / "faulty").unlink()
    run.release(9)
    job.finish()
    assert run.values(5) == run.unbroken(*PIECES, training__steps=5).values(5)


@pytest.mark.parametrize("point", ["compute", "update"], ids=["rescued", "not_rescued"])
def test_a_save_whose_parts_are_all_written_outlasts_a_death(run, point):
    """The writers are held until the step has begun, so no boundary finds them finished."""
    (run.folder / "faulty").touch()
    script = [*PIECES, "fault=hold", "on=fsync", "victim=1"]
    script += [f"at={point}:*:5:hold", f"at={point}:2:5:kill"]
    job = run.start(*script, n=3, program=FAULTY_DISK, checkpoint__keep_every=4, **SHARDED)
    run.await_hold(job, 5, 0, 1, 2)
    (run.folder / "faulty").unlink()
    job.until(lambda: any(p.stat().st_size for p in found(run.checkpoints, "*/rank-2.*")), "rank 2")
    run.release(5)
    run.ends_unbroken(job, *PIECES)
    assert "the parts of step 4 were all written, so it is committed" in job.err
    assert resumes(job) == [4]
    assert run.steps() == [*range(4, 26, 4), 26]
    assert run.values(4) == run.unbroken(*PIECES, training__steps=4).values(4)


def test_such_a_save_outlasts_a_death_just_before_it_is_published(run):
    (run.folder / "faulty").touch()
    script = [*PIECES, "fault=kill", "on=rename"]
    job = run.start(*script, n=3, program=FAULTY_DISK, checkpoint__keep_every=4, **SHARDED)
    run.ends_unbroken(job, *PIECES)
    assert "the parts of step 4 were all written, so it is committed" in job.err
    assert run.values(4) == run.unbroken(*PIECES, training__steps=4).values(4)
    assert not list(run.checkpoints.glob("*/*.receipt"))


def test_a_rewind_sets_such_a_save_aside(run, ctl):
    run.stop_at(2, *PIECES)
    (run.folder / "faulty").touch()
    script = [*PIECES, "fault=hold", "on=fsync", "victim=1", "at=update:*:5:hold"]
    values = {"checkpoint__every_steps": 4, "supervisor__max_restarts": 0, **SHARDED}
    job = run.start(*script, "at=update:2:5:kill", n=3, program=FAULTY_DISK, **values)
    run.await_hold(job, 5, 0, 1, 2)
    (run.folder / "faulty").unlink()
    job.until(lambda: any(p.stat().st_size for p in found(run.checkpoints, "*/rank-2.*")), "rank 2")
    run.release(5)
    job.finish(137)
    ctl("rewind", run.path, 2).finish()
    assert resumes(run.start(*PIECES).finish()) == [2]


def test_a_save_that_a_death_cuts_short_is_reported(run):
    script = [*PIECES, "fault=kill", "on=fsync", "victim=1", "at=compute:*:5:hold"]
    (run.folder / "faulty").touch()
    job = run.start(*script, n=3, program=FAULTY_DISK, checkpoint__keep_every=4, **SHARDED)
    job.says("rank 1 .* has failed")
    run.release(5)
    run.ends_unbroken(job, *PIECES)
    assert "the save of step 4 was cut short, and is lost: rank 1 has left no receipt" in job.err


@pytest.mark.threads
def test_another_writers_full_disk_fails_that_save_alone(run):
    (run.folder / "faulty").touch()
    script = [*PIECES, "fault=ENOSPC", "on=write", "victim=1", "at=compute:*:11:hold"]
    values = {"checkpoint__every_steps": 5, "checkpoint__keep": "all"}
    job = run.start(*script, n=3, program=FAULTY_DISK, **SHARDED, **values)
    job.says(r"step 5 was not saved: rank 1: cannot write \S+/optimizer-00002\S+ No space left")
    run.await_hold(job, 11, 0, 1, 2)
    (run.folder / "faulty").unlink()
    run.release(11)
    run.ends_unbroken(job, *PIECES)
    assert [step for step in run.steps() if step != 10] == [15, 20, 25, 26]
    assert not [name for name in run.names() if name.startswith(".")]
