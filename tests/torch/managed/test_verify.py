"""--verify on unchanged scripts. Most cases are for `make test-verify` alone."""

import pytest

from harness import VERIFIES_IN_FULL

TRAINERS = ["stream.py", "classify.py", "translate.py", "prefer.py", "sft_lora.py"]
LOOPS = [
    ("loop.py", 10),
    ("loop.py stream scaler", 10),
    ("accelerate_cases.py B", 10),
    ("accelerate_cases.py C", 1),
    ("accelerate_cases.py E", 10),
]

pytestmark = pytest.mark.verifies


@pytest.mark.parametrize("script", TRAINERS if VERIFIES_IN_FULL else TRAINERS[:1])
def test_a_trainer_is_verified_and_writes_no_checkpoint_of_its_own(managed, tmp_path, script):
    job = managed(script, n=1, flags=["--verify"], env={"HF_HUB_OFFLINE": "0"})
    assert job.finish().out.endswith("and a resume\nverified: the same bits up to step 8\n")
    assert not list(tmp_path.glob("run/**/checkpoint-*"))


if VERIFIES_IN_FULL:

    @pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adafactor", "adagrad", "muon"])
    def test_the_state_of_each_optimizer_is_verified(managed, optimizer):
        out = managed("optimizers.py", optimizer, n=1, flags=["--verify"]).finish().out
        assert out.endswith("and a resume\nverified: the same bits up to step 6\n")

    @pytest.mark.parametrize(("command", "steps"), LOOPS)
    def test_an_accelerate_loop_is_verified_without_a_kill(managed, tmp_path, command, steps):
        out = managed(*command.split(), flags=["--verify", "--verify-steps", 10]).finish().out
        assert "a kill and a resume is left out, because the script does its own saving" in out
        assert out.endswith(f"the same bits up to step {steps}, in the runs that were made\n")
        assert not list((tmp_path / "run").iterdir()) and not (tmp_path / "saved").exists()

    def test_a_loop_that_counts_its_iterations_depends_on_the_workers(managed):
        out = managed("accelerate_cases.py", "A", flags=["--verify"]).finish(1).out
        assert "and the first from 0 to 8" in out and "a dependence on the rank" in out

    def test_a_loop_that_writes_into_its_saved_state_is_told_what_to_do(managed):
        job = managed("loop.py", "save=4", flags=["--verify"]).finish(1)
        assert "end the runs before this save with --verify-steps" in job.err
        managed("loop.py", "save=4", flags=["--verify", "--verify-steps", 3]).finish()

    @pytest.mark.alarms
    def test_trainers_own_checkpoint_passes_the_suspicion_on(managed, tmp_path):
        script = """
            from tiny import *

            class Flips(TrainerCallback):
                def on_step_end(self, args, state, control, model, **_):
                    if (state.global_step, args.process_index) == (2, 1):
                        next(model.parameters()).data.view(-1)[0] += 1

            trainer = language_trainer(max_steps=4, save_steps=2, parts={"callbacks": [Flips()]})
            trainer.train(resume_from_checkpoint=sys.argv[1] or None)
            """
        assert "no majority" in managed(script, "").finish().err
        job = managed(script, tmp_path / "run/out/checkpoint-2", n=1, name="next").finish()
        assert "checkpoint-2 is from a suspect run: after step 2" in job.err
        assert '"suspect"' in (tmp_path / "next/run/checkpoints/step-4/manifest.json").read_text()

    def test_a_script_that_is_only_watched_is_refused(managed):
        script = """
            import torch
            weight = torch.zeros(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight], 0.1)
            while True:
                optimizer.step()
            """
        assert "is only watched" in managed(script, n=1, flags=["--verify"]).finish(2).out
