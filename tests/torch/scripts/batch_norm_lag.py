"""Test accuracy after 20 steps of 8 micro-batches, for a network with BatchNorm.

accel-launch -n WORKERS batch_norm_lag.py all|first
"""

import copy
import runpy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from toys import digest

import accel

read = runpy.run_path(str(Path(__file__).parents[3] / "examples/train.py"))["fashion_mnist"]
folder = Path("/usr/share/datasets/fashion-mnist")
training, test = read(folder, "train", 20 * 8 * 16), read(folder, "t10k", 2000)


def scores(model, pixels):
    return model(pixels.view(-1, 1, 28, 28) / 255)


def block(channels_in, channels_out):
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride=2, padding=1)
    return convolution, nn.BatchNorm2d(channels_out), nn.ReLU()


model = nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
plain = copy.deepcopy(model)

optimizer = torch.optim.Adam(plain.parameters(), 0.003)
for number, (pixels, labels) in enumerate(torch.utils.data.DataLoader(training, 16), 1):
    (cross_entropy(scores(plain, pixels), labels) / 8).backward()
    if number % 8 == 0:
        optimizer.step()
        optimizer.zero_grad()
theirs = (scores(plain.eval(), test.tensors[0]).argmax(1) == test.tensors[1]).float().mean()

with accel.Run(
    model,
    torch.optim.Adam(model.parameters(), 0.003),
    training,
    micro_batch=16,
    global_batch=8 * 16,
    settings={"training.shuffle": "off"},
    batch_norm=sys.argv[1],
) as run:
    for step in run:
        for pixels, labels in step:
            step.backward(cross_entropy(scores(model, pixels), labels))
        step.update()
    right = run.evaluate(lambda batch: scores(model, batch[0]).argmax(1) == batch[1], test)
print(f"done steps=20 accel={right.float().mean():.4f} plain={theirs:.4f} digest={digest(model)}")
