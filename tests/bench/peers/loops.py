"""One model under accel.Run, under DistributedDataParallel, or in a plain loop. `zero` is DDP with
ZeroRedundancyOptimizer, and with the gradients as views of its buckets, which saves it a copy.

    loops.py {accel,ddp,zero,plain} LAYERS WIDTH ROWS MICRO_BATCHES_PER_WORKER STEPS

Rank 0 prints the median time of a step and of a backward pass, and the most memory that any rank
has added to what it had after its imports, per parameter. That is PSS, so shared memory counts.
"""

import contextlib
import itertools
import os
import statistics
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import accel

kind, (layers, width, rows, each, steps) = sys.argv[1], map(int, sys.argv[2:])
rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WARM_UP = 2
has_group = kind in ("ddp", "zero")
ticks, backwards, samples = [], [], []


def memory():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def sample_memory():
    while len(ticks) < steps:
        if len(ticks) >= WARM_UP:
            samples.append(memory())
        time.sleep(0.05)


def with_accel():
    batches = {"micro_batch": 1, "global_batch": each * workers}
    with accel.Run(model, optimizer, data, steps=steps, **batches) as run:
        for step in run:
            ticks.append(time.perf_counter())
            for x in step:
                step.backward(model(x).square().mean())
            step.update()


def with_pytorch():
    wrapped, stepped = model, optimizer
    if has_group:
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=kind == "zero")
    if kind == "zero":
        stepped = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, lr=1e-4, fused=True
        )
    for number in range(steps):
        ticks.append(time.perf_counter())
        for i in range(each):
            with wrapped.no_sync() if has_group and i < each - 1 else contextlib.nullcontext():
                loss = wrapped(data[number * each + i]).square().mean() / each
                began = time.perf_counter()
                loss.backward()
                backwards.append(time.perf_counter() - began)
        stepped.step()
        stepped.zero_grad(set_to_none=kind != "zero")


torch.optim.AdamW([nn.Parameter(torch.zeros(1))])  # it imports a good part of PyTorch
if has_group:
    dist.init_process_group("gloo")
before = memory()
if os.environ.get("SAMPLE_MEMORY"):
    threading.Thread(target=sample_memory, daemon=True).start()
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
data = torch.randn(steps * each * workers, rows, width)
(with_accel if kind == "accel" else with_pytorch)()
if has_group:
    dist.barrier()
    dist.destroy_process_group()

times = [later - earlier for earlier, later in itertools.pairwise(ticks[1:])]
if samples:
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"memory{rank}={(max(samples) - before) / count} ")
if rank == 0:
    print(f"step={statistics.median(times)} backward={statistics.median(backwards or [0])} ")
