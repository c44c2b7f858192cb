"""training.skip_steps and forks in managed scripts."""

from functools import partial

import pytest

from e2e.saved_runs import digests, replaced, resumes
from harness import json_lines

FIXED = {"training__reference_workers": 2}
SCRIPT = """
    import sys, tiny
    trainer = tiny.language_trainer(num_train_epochs=3, seed=int(sys.argv[1]), logging_steps=2)
    trainer.train()
    tiny.report(trainer)
"""


def lines(tmp_path, name):
    return json_lines(tmp_path / name / "run/metrics.jsonl")


def test_trainer_skips_steps_and_is_forked_with_another_seed_and_batch(managed, ctl, tmp_path):
    saving = {"checkpoint__every_steps": 1, "checkpoint__keep": "all"}
    parent = managed(SCRIPT, 0, n=1, name="parent", training__skip_steps="3-4,6", **FIXED, **saving)
    parent.finish()
    steps = lines(tmp_path, "parent")
    assert [line["step"] for line in steps if line["skipped"]] == [3, 4, 6]
    logged = {each["step"]: each["loss"] for each in managed.history("parent") if "loss" in each}
    assert list(logged) == [2, 6, 8]
    assert logged[6] == pytest.approx(steps[4]["loss"], rel=1e-3)

    for name, step in (("same", 2), ("other", 7)):
        ctl("fork", "parent/run", step, f"{name}/run").finish()
    job = managed(SCRIPT, 0, name="same", mishaps="kill:1:5:forward")
    assert digests(job) == digests(parent)
    assert resumes(job) == [2] and replaced(job) == [1]
    assert managed.history("same") == managed.history("parent")

    # Trainer would make 2 epochs of 11 steps of these, and the run is in its third.
    smaller = {"n": 1, "name": "other", "training__global_batch": 2, "supervisor__max_restarts": 0}
    assert "with training.steps = 15 or" in managed(SCRIPT, 1, **smaller).finish(1).err
    job = managed(SCRIPT, 1, **smaller, training__steps=15).finish()
    assert "training.seed was 0 and is now 1" in job.err
    after = [(line["epoch"], line["samples"]) for line in lines(tmp_path, "other")[7:]]
    assert after == [(2, 2)] * 7 + [(2, 1)]


def test_trainer_reads_a_stream_past_skipped_steps(managed, tmp_path):
    skips = {"training__skip_steps": "6-7", **FIXED}
    alone = managed("stream.py", n=1, name="alone", **skips)
    assert digests(managed("stream.py", **skips)) == digests(alone)
    steps = lines(tmp_path, "run")
    assert steps == lines(tmp_path, "alone")
    assert [(line["epoch"], line["loss"]) for line in steps[5:7]] == [(1, None), (2, None)]
    assert [each["step"] for each in managed.history("run") if "eval_loss" in each] == [3, 6, 9, 10]


def test_scripts_that_count_their_own_steps_refuse_to_skip_any(managed):
    options = {"n": 1, "training__skip_steps": 3, "supervisor__max_restarts": 0}
    plain = "import torch; torch.optim.SGD([torch.zeros(1)]).step()"
    watched, loop = managed(plain, name="plain", **options), managed("loop.py", **options)
    assert "does not work in a script that is only watched" in watched.finish(1).err
    assert "does not work in an Accelerate loop" in loop.finish(None).err
    assert loop.status != 0


def test_trainers_folder_is_not_resumed_without_the_settings_of_its_run(managed, tmp_path):
    text = """
        import sys, tiny
        trainer = tiny.language_trainer(max_steps=6, save_steps=3)
        trainer.train(resume_from_checkpoint=sys.argv[1] or None)
        tiny.report(trainer)
    """
    skips, rate = {"training__skip_steps": 5}, {"scheduler__learning_rate": 0.002}
    start = partial(managed, text, n=1, scheduler__kind="linear", supervisor__max_restarts=0)
    first = start("", name="first", **skips, **rate).finish()
    resume = partial(start, "../first/out/checkpoint-3")
    for values, words in (
        (rate, "training.skip_steps was 5 and is now off; choose one with --set"),
        (skips, "scheduler.learning_rate was 0.002 and is now 0.01; choose one with --set"),
        ({**skips, **rate, "training__shuffle": "off"}, "was on and is now off; restore that"),
    ):
        assert words in resume(**values).finish(1).err
    assert not list(tmp_path.glob("run/run/checkpoints/step-*"))
    same, other = resume(**skips, **rate), resume(name="other", training__skip_steps="off", **rate)
    assert digests(same) == digests(first) != digests(other)
    assert "checkpoint-3: training.skip_steps was 5 and is now off" in other.err


def test_a_best_model_that_is_gone_or_is_another_runs_is_not_loaded(managed, ctl, tmp_path):
    text = """
        import sys, tiny
        trainer = tiny.language_trainer(
            max_steps=6, save_steps=2, eval_steps=2, eval_strategy="steps", save_total_limit=1,
            load_best_model_at_end="last" not in sys.argv, metric_for_best_model="earliness",
            parts={"compute_metrics": lambda _: {"earliness": -trainer.state.global_step}},
        )
        trainer.train()
        tiny.report(trainer)
    """
    start = partial(managed, text, n=1, checkpoint__keep="all", supervisor__max_restarts=0)
    first, other = start(), start(name="other", training__skip_steps=1)
    assert digests(first) != digests(other)
    ctl("rewind", "run/run", 4).finish()
    best = tmp_path / "run/out/checkpoint-2"
    best.rename(tmp_path / "kept")
    err = start().finish(1).err
    assert "out/checkpoint-2, which is gone; unless a later one is better" in err
    assert "which is gone, so load_best_model_at_end cannot load it" in err
    assert digests(start("last")) != digests(first)
    best.symlink_to(tmp_path / "other/out/checkpoint-2")
    assert "which another run has written again, so" in start().finish(1).err
    best.unlink()
    (tmp_path / "kept").rename(best)
    assert digests(start(n=2)) == digests(first)
