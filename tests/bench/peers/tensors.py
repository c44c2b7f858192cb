"""tensors.py [fused]: the median step of 1,000 small tensors, under accel.Run and in a plain loop.

The two take steps in turn, in one process, so that a change in the machine's speed meets both.
"""

import statistics
import sys
import time

import torch
from torch import nn

import accel

STEPS = 100
data = torch.randn(STEPS, 8, 16)


def make():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(500)))
    return model, torch.optim.AdamW(model.parameters(), fused="fused" in sys.argv or None)


def plain_steps():
    model, optimizer = make()
    for x in data:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def accel_steps():
    model, optimizer = make()
    with accel.Run(model, optimizer, data, micro_batch=1, steps=STEPS) as run:
        for step in run:
            for x in step:
                step.backward(model(x).square().mean())
            step.update()
            yield


loops = {"plain": plain_steps(), "accel": accel_steps()}
times = {name: [] for name in loops}
for _ in range(STEPS + 1):
    for name, steps in loops.items():
        began = time.perf_counter()
        next(steps, None)
        times[name].append(time.perf_counter() - began)
for name, values in times.items():
    print(f"{name}={statistics.median(values)} ")
