"""Trainer's checkpoint-N folders, between managed runs and stock ones."""

import shutil

from e2e.saved_runs import digests

SCRIPT = """
import sys
from tiny import *

trainer = language_trainer(
    max_steps=9, save_steps=3, eval_strategy="epoch", train_sampling_strategy="group_by_length",
    **json.loads(os.environ.get("CHANGES", "{}")),
)
trainer.train(sys.argv[1] == "newest" or sys.argv[1] if sys.argv[1:] else None)
report(trainer)
"""


def test_a_managed_folder_resumes_exactly_on_other_workers_and_stock_trainer_takes_it(
    either, tmp_path
):
    # One worker gets the batch of two either way. But 5.3 also divides by the accumulation.
    changes = '{"gradient_accumulation_steps": 4}' if either.end == "newest" else "{}"
    whole = either(SCRIPT, n=2, name="whole")
    assert len(digests(whole)) == 1
    shutil.copytree(tmp_path / "whole/out", tmp_path / "run/out")
    # As a failure in mid-save leaves it. The folder before dates from just before an epoch's end.
    (tmp_path / "run/out/checkpoint-9/trainer_state.json").write_text("{")

    job = either(SCRIPT, "newest", n=1, env={"CHANGES": changes})
    assert digests(job) == digests(whole)
    assert "checkpoint-9 was not written to its end" in job.err
    assert "resuming exactly from step 6 of out/checkpoint-6" in job.err
    assert either.history("run") == either.history("whole")

    stock = either.stock(SCRIPT, tmp_path / "whole/out/checkpoint-6").finish()
    assert "steps=9" in stock.out


def test_a_stock_folder_says_what_is_lost_and_a_changed_or_damaged_one_is_refused(
    managed, tmp_path
):
    managed.stock(SCRIPT).finish()
    job = managed(SCRIPT, tmp_path / "stock/out/checkpoint-3", n=1).finish()
    assert (
        "the order of the data, the random numbers and the running loss cannot be restored"
        in job.err
    )
    rates = [
        [entry["learning_rate"] for entry in managed.history(name) if "loss" in entry]
        for name in ("run", "stock")
    ]
    assert rates[0] == rates[1]
    assert '{"step":4,' in (tmp_path / "run/run/metrics.jsonl").read_text().split("\n")[0]

    folder = tmp_path / "run/out/checkpoint-6"
    job = managed(SCRIPT, folder, n=1, name="seeded", env={"CHANGES": '{"seed": 1}'}).finish(1)
    assert "the seed was 42 and is now 1" in job.err

    data = bytearray((folder / "accel.state").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "accel.state").write_bytes(data)
    assert "accel.state is damaged" in managed(SCRIPT, folder, n=1, name="damaged").finish(1).err


def test_every_rank_finds_the_folder_in_on_save_and_the_next_step_finds_the_run_saved(
    managed, tmp_path
):
    script = """
        import time
        from tiny import *

        class Late(Trainer):
            def _save(self, folder, state_dict=None):
                # Rank 1 must not have to wait for rank 0 to make the folder.
                while RANK == 0 and not Path(folder, "rank-1").exists():
                    time.sleep(0.01)
                super()._save(folder, state_dict)

        class Saves(TrainerCallback):
            def on_save(self, args, state, control, **_):
                Path(f"out/checkpoint-{state.global_step}/rank-{RANK}").touch()

            def on_step_begin(self, args, state, control, **_):
                if state.global_step:
                    assert Path(f"run/checkpoints/step-{state.global_step}").is_dir()

        trainer = language_trainer(Late, max_steps=3, save_steps=1, parts={"callbacks": [Saves()]})
        trainer.train()
    """
    managed(script, supervisor__max_restarts=0).finish()
    assert len(list(tmp_path.glob("run/out/checkpoint-*/rank-*"))) == 3 * 2
