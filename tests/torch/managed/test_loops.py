"""Accelerate loops: right windows, exact sums, and an exact place in the data."""

import json
import re

import pytest

from e2e.saved_runs import digests

FIXED = {"training__reference_workers": 2}


def test_the_four_cases_are_right(either):
    assert "right: 10 updates" in either("accelerate_cases.py", "A").finish().out
    either("accelerate_cases.py", "B").finish()
    assert "right: 0 of 10 batches differ" in either("accelerate_cases.py", "B").finish().out
    assert "right: gradients [1.0, 1.0]" in either("accelerate_cases.py", "C").finish().out
    job = either("accelerate_cases.py", "E", scheduler__unit="steps").finish()
    assert "right: updates 2 and 9" in job.out
    assert "managed: exact sums and save_state, but no rescue" in job.err
    assert "past its end" not in job.err


def test_the_scheduler_keeps_accelerates_rule_and_names_the_cure(managed, tmp_path):
    job = managed("accelerate_cases.py", "E", n=1, training__reference_workers=4).finish()
    lines = (tmp_path / "run/run/metrics.jsonl").read_text().splitlines()
    rates = [json.loads(line)["lr"] for line in lines]
    assert rates == pytest.approx([0, 0.0005, 0.001, 0.0009330127018922195, *rates[4:8]], abs=1e-12)
    job = managed("accelerate_cases.py", "E", n=2, name="two").finish()
    assert job.err.count("has run past its end") == 1
    assert "--set scheduler.unit=steps" in job.err
    assert json.loads((tmp_path / "two/run/metrics.jsonl").read_text().splitlines()[-1])["lr"] == 0


def test_any_workers_validation_and_a_resume_with_or_without_a_skip_give_one_digest(managed):
    whole = managed("loop.py", name="whole")
    assert len(digests(whole)) == 1
    assert "updates=12 ticks=24 losses=11" in whole.out

    three = managed("loop.py", "validate", "loaders=1", n=3, name="three", **FIXED)
    assert digests(three) == digests(whole)
    assert "in order: True" in three.out

    managed("loop.py", "save=5").finish()
    assert digests(managed("loop.py", "load", "skip", n=3)) == digests(whole)
    managed("loop.py", "load", "save=8", n=1).finish()  # over the first, at an epoch's end
    assert digests(managed("loop.py", "load", n=1)) == digests(whole)


def test_batch_norm_follows_rank_0_when_only_that_has_called_the_model(managed):
    alone = managed("loop.py", "sample", n=1, name="alone", **FIXED)
    assert len(digests(alone)) == 1
    job = managed("loop.py", "sample")
    assert len(digests(job)) == 1
    assert (
        re.findall(r"tracked=\d+", job.out)
        == re.findall(r"tracked=\d+", alone.out)
        == ["tracked=41"]
    )


def test_a_stream_and_a_scaler_that_overflows_resume_too(managed):
    whole = managed("loop.py", "stream", "scaler", n=1, name="whole", **FIXED)
    assert len(digests(whole)) == 1
    assert 0 < int(re.search(r"ticks=(\d+)", whole.out)[1]) < 24  # skipped updates do not tick
    managed("loop.py", "stream", "scaler", "save=10").finish()
    assert digests(managed("loop.py", "stream", "scaler", "load", n=1)) == digests(whole)


START = """
import json, os, sys, torch
from pathlib import Path
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
"""


def test_a_gan_and_a_window_read_ahead_train_as_under_stock_accelerate(managed, tmp_path):
    script = (
        START
        + """
accelerator = Accelerator()
maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (maker, judge)]
maker, judge, *optimizers, loader = accelerator.prepare(
    maker, judge, *optimizers, DataLoader(torch.randn(24, 2), 2)
)
for x in loader:
    for optimizer, sign in zip(optimizers, (1, -1)):
        optimizer.zero_grad()
        accelerator.backward(sign * judge(maker(x)).tanh().mean())
        optimizer.step()
if accelerator.is_main_process:
    weights = [each.flatten() for model in (maker, judge) for each in model.module.parameters()]
    Path("weights").write_text(json.dumps(torch.cat(weights).tolist()))
accelerator.wait_for_everyone()
accelerator.end_training()
"""
    )
    ahead = script.replace("Accelerator()", "Accelerator(gradient_accumulation_steps=3)").replace(
        script[script.index("for x in loader") : script.index("if accelerator.is_main")],
        """batches = iter(loader)
for _ in range(2):
    window = [next(batches) for _ in range(3)]
    count = accelerator.gather(torch.tensor(sum(map(len, window)))).sum()
    for x in window:
        accelerator.backward(judge(maker(x)).sum() * 6 / count)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
""",
    )
    for text, gathers in ((script, False), (ahead, True)):
        job = managed(text).finish()
        managed(text, name="stock", launch__managed="off").finish()
        ours, stocks = (
            json.loads((tmp_path / name / "weights").read_text()) for name in ("run", "stock")
        )
        assert ours == pytest.approx(stocks, abs=1e-6)
        assert ("gather was called between fetching a batch and its backward" in job.err) == gathers


SIMPLE = (
    START
    + """
accelerator, model = Accelerator(gradient_accumulation_steps=2), nn.Linear(1, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(torch.ones(12, 1))
)
def learn(x):
    with accelerator.accumulate(model):
        accelerator.backward(model(x).mean())
        optimizer.step()
        optimizer.zero_grad()
"""
)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (
            "for x in loader: model(x).mean().backward(); optimizer.step()",
            "came from loss.backward()",
        ),
        ("for x in loader: learn(x); learn(x)", "a second backward pass for one batch"),
        ("import itertools\nfor x in itertools.cycle(loader): learn(x)", "as with itertools.cycle"),
        ("for _ in range(9): learn(next(iter(loader)))", "it would never update"),
        (
            "for n, x in enumerate(loader):\n accelerator.backward(model(x).mean())\n"
            " if n % 2 == 0: optimizer.step(); optimizer.zero_grad()",
            "the optimizer was not stepped",
        ),
        (
            "accelerator.save_state('s'); accelerator.load_state('s')\n"
            "for n, x in enumerate(loader):\n if n >= 2: learn(x)",
            "passed over 2 more batches",
        ),
    ],
)
def test_a_loop_that_would_be_wrong_is_refused(managed, loop, message):
    assert message in managed(SIMPLE + loop, n=1).finish(1).err


def test_a_save_that_dies_at_any_file_operation_leaves_the_old_state_or_the_new(managed):
    job = managed(
        SIMPLE
        + """
import shutil

class Death(BaseException): ...

def dying(stock):
    def call(*arguments, **keywords):
        global operations_left
        operations_left -= 1
        if operations_left < 0:
            raise Death
        return stock(*arguments, **keywords)
    return call

for owner, name in zip((os, os, os, torch, shutil), "fsync rename replace save rmtree".split()):
    setattr(owner, name, dying(getattr(owner, name)))

def set_to(value):
    model.module.bias.data.fill_(value)
    optimizer.param_groups[0]["lr"] = value

outcomes = []
for allowed in range(1000):
    operations_left = 1000
    set_to(1.0)
    accelerator.save_state("saved")
    Path("saved/own").write_text("kept")
    set_to(2.0)
    operations_left = allowed
    try:
        accelerator.save_state("saved")
        break
    except Death:
        operations_left = 1000
        set_to(3.0)
        accelerator.load_state("saved")
        assert model.module.bias.item() == optimizer.param_groups[0]["lr"]
        outcomes.append(model.module.bias.item())
print("outcomes", sorted(set(outcomes)), outcomes == sorted(outcomes), open("saved/own").read())

operations_left = 1000
data = bytearray(Path("saved/model.safetensors").read_bytes())
data[-1] ^= 1
Path("saved/model.safetensors").write_bytes(data)
accelerator.load_state("saved")
""",
        n=1,
    ).finish(1)
    assert "outcomes [1.0, 2.0] True kept" in job.out
    assert "is damaged: model.safetensors is not what was written" in job.err


def test_numbered_saves_keep_the_newest_and_a_pass_that_only_looks_keeps_the_place(
    managed, tmp_path
):
    job = managed(
        START
        + """
from accelerate.utils import ProjectConfiguration
for old in (5, 6):
    Path(f"checkpoints/checkpoint_{old}").mkdir(parents=True)
config = ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=1)
accelerator = Accelerator(project_config=config)
model, loader = accelerator.prepare(nn.Linear(1, 1), DataLoader(torch.arange(5.0)[:, None]))

def train(batches):
    for x, _ in zip(loader, range(batches - 1)):
        accelerator.backward(model(x).mean())
        print(int(x), end=" ")

train(3)
accelerator.save_state()
accelerator.load_state()
print("looks at", [int(x) for x in loader], end=" ")
train(9)
print(os.listdir("checkpoints"))
""",
        n=1,
    ).finish()
    assert "0 1 looks at [2, 3, 4] 2 3 4 ['checkpoint_0']" in job.out
