"""The checks of the promise, and --verify, for programs on accel.Run.

Each verification starts PyTorch five times, so most cases are for `make test-verify` alone.
"""

import pytest

from e2e.saved_runs import digests, resumes
from harness import ROOT, VERIFIES_IN_FULL, json_lines

SPLIT = """
    own = torch.Generator().manual_seed(SEED)
    data, _ = torch.utils.data.random_split(Noisy(64), [48, 16], generator=own)
    model = nn.Linear(4, 1)
    with accel.Run(model, sgd(model), data, micro_batch=4, global_batch=16) as run:
        train(run, model)
"""


@pytest.mark.alarms
def test_ranks_that_split_the_data_differently_draw_a_warning(python, tmp_path):
    python(SPLIT.replace("SEED", 'int(os.environ["RANK"])'), n=2).finish()
    events = json_lines(tmp_path / "run/events.jsonl")
    (warning,) = [event["text"] for event in events if event["event"] == "warning"]
    assert warning.startswith("the data set differs between ranks 0 and 1")


FLAWED = """
    FLAW, calls = os.environ.get("FLAW"), 0
    if FLAW == "unseeded":
        torch.seed()
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    data = Noisy(96)
    if FLAW == "split":
        own = torch.Generator().manual_seed(os.getpid())
        data, _ = torch.utils.data.random_split(data, [80, 16], generator=own)
    with accel.Run(model, optimizer, data, micro_batch=4, global_batch=8) as run:
        for step in run:
            calls += 1
            noise = {"noisy": os.getpid() / 1e6, "rank": run.rank, "unsaved": calls}.get(FLAW, 0)
            for x, y in step:
                step.backward(mse_loss(model(x), y + noise * (step.number > 2)))
            step.update()
            if FLAW == "flip" and (step.number, run.rank) == (6, 1) and not Path("once").exists():
                Path("once").touch()
                optimizer.state[model[3].weight]["exp_avg_sq"].view(torch.int32)[0, 2] ^= 1
    done(run, model)
"""

FLAWS = {
    "unsaved": ('"0.weight" differs after step 5', "state that is not saved"),
    "unseeded": ('"0.weight" differs before step 1', "an unseeded start. Seed whatever"),
    "split": ('"0.weight" differs after step 1', "an unseeded start. The data set differs"),
    "noisy": ('"0.weight" differs after step 3', "a pass that does not repeat"),
    "rank": ('"0.weight" differs after step 3', "a dependence on the rank"),
}


@pytest.mark.verifies
@pytest.mark.parametrize("flaw", FLAWS if VERIFIES_IN_FULL else ["unsaved"])
def test_a_flaw_is_named(python, flaw):
    job = python(FLAWED, n=1, flags=["--verify"], env={"FLAW": flaw}).finish(1)
    finding, cause = FLAWS[flaw]
    assert f"NOT THE SAME BITS: {finding}" in job.out and f"likely cause is {cause}" in job.out


if VERIFIES_IN_FULL:

    @pytest.mark.verifies
    @pytest.mark.parametrize(
        "example",
        [["train.py", "--samples", 5000], ["finetune.py", ROOT / "LICENSE", "--block", 24]],
        ids=["train", "finetune"],
    )
    def test_the_examples_are_verified(launch, activated, example):
        program, *arguments = example
        flags = ["--verify", "--verify-steps", 4, "-n", 2]
        env = {**activated, "HF_HUB_OFFLINE": "0"}
        job = launch(*flags, ROOT / "examples" / program, *arguments, env=env)
        assert job.finish().out.endswith("verified: the same bits up to step 4\n")

    @pytest.mark.verifies
    @pytest.mark.alarms
    def test_a_flip_in_the_optimizers_state_leaves_no_trace(python):
        job = python(FLAWED, n=3, env={"FLAW": "flip"}, checkpoint__every_steps=4)
        assert digests(job) == digests(python(FLAWED, n=1, folder="alone"))
        assert 'rank 1\'s "optimizer.3.weight.exp_avg_sq" differs' in job.err
        assert resumes(job) == [4]
