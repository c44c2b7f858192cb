"""Unchanged Trainer scripts have one digest and one log, whatever happens to their workers."""

import json
import signal

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.kills import MANY_RESTARTS, Killer, kill_count, kinds
from e2e.saved_runs import RESTARTS, SHARDED, digests, replaced, resumes

FIXED = {"training__reference_workers": 2}
# A line of the metrics has its own of the first five, and the rest are Trainer's closing summary.
UNPLOTTED = {"step", "epoch", "loss", "grad_norm", "learning_rate", "train_loss", "total_flos"}


def interrupted(job, folder, pause):
    job.until((folder / "run" / pause.replace(":", "-")).exists, "the pause")
    job.send(signal.SIGINT)
    return job.finish(130)


def test_sft_with_lora_on_any_workers_after_any_rank_is_killed_and_after_ctrl_c(either, tmp_path):
    online = {"HF_HUB_OFFLINE": "0"}
    alone = either("sft_lora.py", n=1, name="alone", env=online, **FIXED)
    assert len(digests(alone)) == 1
    assert "managed: the whole promise, because it trains with SFTTrainer" in alone.err

    # The reference is not given: it is the first start's two workers, and is remembered.
    mishaps = "pause:0:3:forward kill:0:5:save kill:1:8:forward kill:2:11:update"
    interrupted(either("sft_lora.py", n=2, mishaps=mishaps), tmp_path, "pause:0:3:forward")
    job = either("sft_lora.py", n=3, mishaps=mishaps)
    assert digests(job) == digests(alone)
    assert resumes(job) == [3, 5] and sorted(replaced(job)) == [1, 2]
    state = "out/checkpoint-14/trainer_state.json"
    assert either.history("run", state) == either.history("alone", state)
    assert {"loss", "num_tokens", "mean_token_accuracy"} < set(either.history("run", state)[-1])
    assert json.loads((tmp_path / "run/out/checkpoint-5/trainer_state.json").read_text())


def check_classifier(history):
    evaluations = [entry for entry in history if "eval_loss" in entry]
    assert [entry["step"] for entry in evaluations] == [3, 6, 9, 12, 12]  # it stops early
    assert (
        sum(
            entry.keys() == {"own_loss", "epoch", "step", "num_input_tokens_seen"}
            for entry in history
        )
        > 60
    )
    assert {entry["eval_seen"] for entry in evaluations} == {11}
    assert evaluations[-1]["eval_loss"] == min(entry["eval_loss"] for entry in evaluations[:-1])


def check_translator(history):
    evaluations = [entry for entry in history if "eval_loss" in entry]
    assert [(entry["step"], entry["eval_seen"]) for entry in evaluations] == [
        (3, 10),
        (6, 10),
        (8, 10),
    ]


def check_preferences(history):
    assert [entry["step"] for entry in history if "eval_rewards/margins" in entry] == [3, 6, 9]


def check_stream(history):
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [3, 6, 9, 10]


@pytest.mark.parametrize(
    ("script", "kill", "resumed", "check"),
    [
        ("classify.py", "kill:1:9:evaluation", 9, check_classifier),
        ("translate.py", "kill:0:6:forward", 5, check_translator),
        ("prefer.py", "kill:1:6:evaluation", 6, check_preferences),
        ("stream.py", "kill:1:6:evaluation", 6, check_stream),
    ],
)
def test_other_trainers_likewise(either, tmp_path, script, kill, resumed, check):
    alone = either(script, n=1, name="alone", **FIXED)
    assert len(digests(alone)) == 1
    check(either.history("alone"))

    # Each start costs seconds of imports, so the two ends of the versions share the ways to go on.
    if either.end == "oldest":
        job = either(script, n=2, mishaps=kill, **RESTARTS, **FIXED, **IN_ROUNDS)
        outcome = [resumed], []
    else:
        pause = "pause:0:4:forward"
        interrupted(either(script, n=1, mishaps=pause, **FIXED), tmp_path, pause)
        job = either(script, n=3, mishaps=kill, training__audit_every=2, **FIXED, **IN_ROUNDS)
        outcome = [4], [int(kill.split(":")[1])]
    assert digests(job) == digests(alone)
    assert "go in rounds" in job.err and "leave only after" not in job.err
    assert (resumes(job), replaced(job)) == outcome
    assert json.dumps(either.history("run")) == json.dumps(either.history("alone"))
    metrics = [(tmp_path / name / "run/metrics.jsonl").read_text() for name in ("run", "alone")]
    assert metrics[0] == metrics[1]
    logged = {name for entry in either.history("run") for name in entry}
    plotted = {
        name for line in metrics[0].splitlines() for name in json.loads(line).get("user", ())
    }
    assert plotted == logged - UNPLOTTED
    assert ('"skipped":true' in metrics[0]) == (script == "stream.py")


PACED = """
    import time
    from tiny import *

    PACE_S, LAST = map(float, sys.argv[1:])

    class Paced(Trainer):
        def compute_loss(self, model, *rest, **more):
            time.sleep(PACE_S * model.training)
            return super().compute_loss(model, *rest, **more)

    class Ends(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == LAST or (
                Path("last").exists() and state.global_step == int(Path("last").read_text())
            )

    trainer = language_trainer(
        Paced, max_steps=10**6, gradient_accumulation_steps=3, eval_strategy="steps", eval_steps=7,
        save_steps=20, save_total_limit=1, parts={"callbacks": [Ends()]},
    )
    trainer.train()
    report(trainer)
    """


@pytest.mark.kills
@pytest.mark.parametrize("kind", kinds("sharded", in_full=["whole"]))
def test_random_kills_change_nothing(managed, tmp_path, kind):
    values = {**IN_ROUNDS, **SHARDED} if kind == "sharded" else {}
    job = managed(PACED, 0.2, 0, n=3, **FIXED, **values, **MANY_RESTARTS)
    killer = Killer(job, tmp_path / "run/run", 0.5)
    assert killer.kill(kill_count(1, 20)) >= 0.9
    last = killer.status()["ranks"][0]["step"] + 5
    (tmp_path / "next").write_text(str(last))
    (tmp_path / "next").rename(tmp_path / "run/last")
    alone = managed(PACED, 0, last, n=1, name="alone", **FIXED)
    assert len(digests(alone)) == 1 and digests(job) == digests(alone)
    assert managed.history("run") == managed.history("alone")
    metrics = [(tmp_path / name / "run/metrics.jsonl").read_text() for name in ("run", "alone")]
    assert metrics[0] == metrics[1]
