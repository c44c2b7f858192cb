"""The launcher's eyes on each of the three levels, and the way in."""

import json
import os
import signal
import sys

import pytest

from e2e.loopback import TOKEN
from e2e.saved_runs import digests, resumes
from harness import CTL, LAUNCHER, json_lines

SLOW_DATA = """
import os, time, torch
from pathlib import Path

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        if os.environ["RANK"] == "1":
            time.sleep(0.05)
            while Path("hang").exists():
                time.sleep(0.01)
        return {"input_ids": torch.tensor([3 + index % 30, 4, 5])}
"""
TRAINER = """
from tiny import *
language_trainer(data=Slow(), gradient_accumulation_steps=1, logging_steps=500).train()
"""
LOOP = """
from accelerate import Accelerator
accelerator, model = Accelerator(), torch.nn.Embedding(40, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(Slow(), 2)
)
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(batch["input_ids"]).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.gather(loss)
"""
DDP = """
import hashlib, sys
torch.distributed.init_process_group("gloo")
torch.manual_seed(int(os.environ["RANK"]))
model = torch.nn.Sequential(torch.nn.Embedding(40, 4), torch.nn.Dropout())
if sys.argv[2:]:
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
for _, batch in zip(range(int(sys.argv[1])), torch.utils.data.DataLoader(Slow(), 2, shuffle=True)):
    model(batch["input_ids"]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
weights = next(model.parameters()).detach()
weights = weights.full_tensor() if sys.argv[2:] else weights
print(f"digest={hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
HANG = r'rank 1 \(.*\) has been in "data" for .* at step \d+; rank 0 waits for it'


@pytest.mark.parametrize("script", [TRAINER, LOOP], ids=["trainer", "loop"])
def test_a_slow_loader_and_then_a_hang_are_named_by_phase_and_rank(either, start, tmp_path, script):
    job = either(SLOW_DATA + script)
    job.says(r'rank 1 \(.*\) takes \d+ times as long for a micro-batch .* mostly in "data"')
    if either.end == "oldest":
        return  # the rest has nothing to do with the libraries
    (tmp_path / "run/hang").touch()
    job.says(HANG)
    stacks = start(CTL, "stacks", tmp_path / "run/run").finish().out
    first, second = stacks.split("rank 1 on")
    assert "in __getitem__" in second
    assert "accel/_managed/" in first
    (tmp_path / "run/hang").unlink()
    job.says("the job moves again")


def test_a_watched_script_shows_its_split_and_its_hang_and_is_not_restarted(
    managed, start, tmp_path
):
    job = managed(SLOW_DATA + DDP, 100_000)
    job.says("managed: only watched, because it trains with neither Trainer nor Accelerate")

    def status():
        return json.loads(start(CTL, "status", "--json", tmp_path / "run/run").finish().out)

    ranks = job.until(lambda: (now := status())["step"] > 10 and now, "ten steps")["ranks"]
    assert ranks[1]["seconds"]["data"] > max(0.5, 3 * ranks[0]["seconds"]["data"])
    assert ranks[0]["seconds"]["compute"] > 0
    refused = start(CTL, "save", tmp_path / "run/run").finish(1)
    assert "the script keeps its own state" in refused.err

    (tmp_path / "run/hang").touch()
    assert "counts as a hang" not in job.says(f"{HANG}.*")[0]
    os.kill(job.workers()[1], signal.SIGKILL)
    job.finish(128 + signal.SIGKILL)
    assert "root cause: rank 1" in job.err
    assert "restart" not in job.err


@pytest.mark.parametrize("sharded", [[], ["sharded"]], ids=["ddp", "fsdp"])
def test_watching_changes_no_bit(managed, sharded):
    job = managed(SLOW_DATA + DDP, 5, *sharded)
    stock = managed(SLOW_DATA + DDP, 5, *sharded, name="stock", launch__managed="off")
    assert len(digests(job)) == 1
    assert digests(job) == digests(stock)
    assert "only watched" in job.err


def test_a_trainer_is_resized_while_it_runs(managed, start, tmp_path):
    script = """
        import time
        from accel._native.session import Session
        from tiny import *

        class Waits(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                while state.global_step == 3 and args.world_size == 2:
                    if Session.current.lib.accel_stop_is_pending(Session.current.handle):
                        break
                    time.sleep(0.01)

        trainer = language_trainer(max_steps=8, parts={"callbacks": [Waits()]})
        trainer.train()
        report(trainer)
        """
    job = managed(script)
    job.until(lambda: len(json_lines(tmp_path / "run/run/metrics.jsonl")) == 3, "three steps")
    start(CTL, "resize", tmp_path / "run/run", 1).finish()
    alone = managed(script, n=1, name="alone", training__reference_workers=2)
    assert digests(job) == digests(alone)
    assert resumes(job) == [4]


def test_manage_in_the_script_does_the_same_even_without_a_launcher(managed, start, tmp_path):
    script = """
        from tiny import *
        import accel
        accel.manage()
        trainer = language_trainer(max_steps=3)
        trainer.train()
        report(trainer)
        """
    by_line = start(
        managed.python, managed.script(script), env={**managed.env, "OMP_NUM_THREADS": "1"}
    )
    assert digests(by_line) == digests(managed(script, n=1))
    assert "managed: the whole promise" in by_line.err


def test_it_imports_no_library_early_and_keeps_the_environments_own_sitecustomize(managed):
    job = managed(
        """
        import gc, sys
        print(sorted({"torch", "numpy", "accelerate"} & set(sys.modules)), gc.get_threshold()[0])
        """,
        n=1,
    ).finish()
    assert "[] 200000" in job.out  # from tests/torch/scripts/sitecustomize.py
    assert "--managed did nothing" in job.err


def test_a_python_without_the_package_is_told_how_to_get_it(launch):
    job = launch("--managed", "-n", 2, sys.executable, "-c", "print('ran')", env={"PYTHONPATH": ""})
    assert "ran" not in job.finish(2).out
    assert job.err.count("] accel-launch: --managed needs accel's Python package") == 1
    assert "-m pip install" in job.err


def test_a_trainer_and_a_loop_on_two_machines_have_one_machines_bits(managed, start, meeting):
    def on_two(script, mishaps):
        program = [managed.script("mishaps.py"), managed.script(script)]
        env = {**managed.env, "ACCEL_TOKEN": TOKEN, "MISHAPS": mishaps}
        flags = [*meeting.flags(2), "--managed", "-n", 1, "--run-dir", f"run-{script}"]
        nodes = [start(LAUNCHER, *flags, "--node-rank", rank, *program, env=env) for rank in (0, 1)]
        nodes[1].finish()
        return nodes[0]

    fixed = {"n": 1, "training__reference_workers": 2}
    job = on_two("stream.py", "kill:1:5:forward")
    assert digests(job) == digests(managed("stream.py", **fixed))
    assert resumes(job) == [4]
    assert digests(on_two("loop.py", "")) == digests(managed("loop.py", name="loop", **fixed))
