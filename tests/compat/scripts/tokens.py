"""A language model with tied weights, under f16 autocast with a dynamic loss scale. Its lines
differ in length, so each micro-batch is weighted by its tokens."""

import torch
from common import done, interrupt_if_asked
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import accel

PAD, WORDS = 0, 12


def padded(lines):
    return pad_sequence(lines, batch_first=True, padding_value=PAD)


def staircase(tick, total):
    return 1 - tick // 2 * 2 / total


lines = [torch.randint(1, WORDS, (2 + number % 7,)) for number in range(58)]
model = nn.Sequential(
    nn.Embedding(WORDS, 8),
    nn.Linear(8, 8),
    nn.GELU(),
    nn.Dropout(0.1),
    nn.LayerNorm(8),
    nn.Linear(8, WORDS, bias=False),
)
model[-1].weight = model[0].weight
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

with accel.Run(
    model,
    optimizer,
    lines,
    micro_batch=2,
    global_batch=10,
    steps=18,
    loss_scale="dynamic",
    clip_norm=2,
    schedule=staircase,
    collate=padded,
) as run:
    for step in run:
        for batch in step:
            targets = batch[:, 1:].flatten()
            with torch.autocast("cpu", torch.float16):
                loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), targets, ignore_index=PAD)
            tokens = (targets != PAD).sum()
            step.log("tokens", tokens)
            step.backward(loss, tokens)
        interrupt_if_asked(run, step)
        step.log("applied", step.update())
    done(run, model)
