"""A model with a compiled submodule. Release 436f81e puts `_orig_mod` into every name that it saves
from there: parameters, buffers, extra state, optimizer state, and what was frozen or put in eval
mode. This script has one of each."""

import torch
from common import FREEZE_STEP, done, interrupt_if_asked, load_if_asked, rows
from torch import nn
from torch.nn.functional import mse_loss

import accel


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        return x * self.gain

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


class CountingAdam(torch.optim.Adam):
    """Keeps a plain number for each parameter, which is saved apart from the tensors."""

    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["visits"] = state.get("visits", 0) + 1
            if parameter.grad is not None:
                parameter.data.mul_(1 - 0.01 / state["visits"])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        early, late = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
        layers = nn.Sequential(early, nn.Tanh(), late, Gain())
        self.encoder = torch.compile(layers, backend="eager")
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.encoder(x))


model = Network()
load_if_asked(model)
early, _, _, gain = model.encoder._orig_mod
optimizer = CountingAdam(model.parameters(), lr=0.02)

with accel.Run(model, optimizer, rows(60, 4), micro_batch=4, global_batch=12, epochs=3) as run:
    for step in run:
        for x, y in step:
            step.backward(mse_loss(model(x), y))
        interrupt_if_asked(run, step)
        step.update()
        if step.number == FREEZE_STEP:
            early.eval().requires_grad_(False)
            gain.gain = 0.5
    done(run, model)
