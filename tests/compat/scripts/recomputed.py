"""A model with checkpoint_wrapper around its linear layers, whose names in `named_parameters` and
in `state_dict` therefore differ. It also uses the fast reduction."""

import torch
from common import FREEZE_STEP, done, interrupt_if_asked, load_if_asked, rows
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import mse_loss

import accel

model = nn.Sequential(
    checkpoint_wrapper(nn.Linear(4, 8)),
    nn.Tanh(),
    nn.Dropout(0.2),
    checkpoint_wrapper(nn.Linear(8, 8)),
    nn.BatchNorm1d(8),
    nn.Linear(8, 1),
)
load_if_asked(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with accel.Run(
    model,
    optimizer,
    rows(140, 4),
    micro_batch=4,
    global_batch=28,
    epochs=3,
    settings={"training.reduction": "fast"},
) as run:
    for step in run:
        for x, y in step:
            step.backward(mse_loss(model(x), y))
        interrupt_if_asked(run, step)
        step.update()
        if step.number == FREEZE_STEP:
            model[0].eval().requires_grad_(False)
    done(run, model)
