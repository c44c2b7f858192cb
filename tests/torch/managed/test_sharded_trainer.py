"""For a Trainer script, training.shard = optimizer changes neither the weights nor its folders."""

import re

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.loopback import TOKEN
from e2e.saved_runs import digests, replaced, resumes
from harness import LAUNCHER, settings

FIXED = {"training__reference_workers": 2}
SHARDED = {"training__shard": "optimizer", **FIXED}
ONE_COPY = {"training__shard_copies": 1, **SHARDED}
SCRIPT = "optimizers.py"


def outcome(job):
    return digests(job), re.search(r"optimizer.pt=(\w+)", job.out)[1]


def sharded_outcome(job):
    assert "the optimizer's state is sharded" in job.finish().err
    return outcome(job)


@pytest.mark.parametrize(
    ("optimizer", "n", "values"),
    [
        # So one save is cut short by the loss, and the next is made without that rank.
        ("adamw", 5, {**SHARDED, **IN_ROUNDS, "mishaps": "kill:2:4:gathering"}),
        ("sgd", 2, ONE_COPY),
    ],
)
def test_the_weights_and_the_saved_optimizer_are_the_unsharded_runs(managed, optimizer, n, values):
    alone = managed(SCRIPT, optimizer, n=1, name="alone", **FIXED)
    job = managed(SCRIPT, optimizer, n=n, **values)
    assert sharded_outcome(job) == outcome(alone)
    assert replaced(job) == [2] * (optimizer == "adamw") and not resumes(job)
    assert "need all ranks" not in job.err
    assert job.err.count("Clips.on_pre_optimizer_step may read .grad") == (optimizer == "sgd")
    assert job.err.count("may read .grad") == (optimizer == "sgd")


def test_adafactors_steps_outlive_a_kill_and_a_resume_from_trainers_folder(managed, tmp_path):
    alone = managed(SCRIPT, "adafactor", n=1, name="alone", **FIXED).finish()
    folder = tmp_path / "alone/out/checkpoint-3"
    env = {"SAVES_AS_WITH_GPUS": "1"}
    job = managed(SCRIPT, "adafactor", folder, n=3, mishaps="kill:0:6:forward", env=env, **SHARDED)
    assert sharded_outcome(job) == outcome(alone)
    assert "resuming exactly from step 3" in job.err and replaced(job) == [0]


def test_state_that_a_constructor_has_made_gives_way_to_that_of_trainers_folder(managed, tmp_path):
    alone = managed(SCRIPT, "adagrad", n=1, name="alone", **FIXED).finish()
    job = managed(SCRIPT, "adagrad", tmp_path / "alone/out/checkpoint-3", **ONE_COPY)
    assert sharded_outcome(job) == outcome(alone)


def test_muon_on_two_machines_with_the_oldest_libraries(managed, start, meeting):
    managed = type(managed)(start, managed.env, managed.folder, "oldest")
    alone = managed(SCRIPT, "muon", n=1, name="alone", **FIXED)
    flags = [*meeting.flags(2), "--managed", "-n", 1, "--run-dir", "run", *settings(**ONE_COPY)]
    program, env = [managed.script(SCRIPT), "muon"], {**managed.env, "ACCEL_TOKEN": TOKEN}
    nodes = [start(LAUNCHER, *flags, "--node-rank", rank, *program, env=env) for rank in (0, 1)]
    assert sharded_outcome(nodes[0]) == outcome(alone)
    assert digests(nodes[1]) == digests(alone)


def test_a_save_that_cannot_gather_the_optimizer_is_refused(managed, tmp_path):
    text = """
        from tiny import *

        class Saves(TrainerCallback):
            def on_log(self, args, state, control, model, **_):
                if RANK == 0:
                    trainer._save_checkpoint(model, None)

        trainer = language_trainer(max_steps=3, parts={"callbacks": [Saves()]})
        trainer.train()
    """
    job = managed(text, supervisor__max_restarts=0, **ONE_COPY).finish(1)
    assert "the script calls _save_checkpoint itself" in job.err
    assert not list(tmp_path.glob("run/out/checkpoint-*"))


def test_the_lower_levels_do_not_ignore_the_setting_in_silence(managed):
    loop = managed("loop.py", n=1, name="loop", **SHARDED)
    text = """
        import torch
        torch.optim.SGD([torch.ones(1)]).step()
    """
    watched = managed(text, n=1, **SHARDED)
    assert "training.shard does nothing for a script that is only watched" in watched.finish().err
    assert re.search("training.shard.*steps and saves its optimizer itself", loop.finish(2).err)
