"""A classifier with BatchNorm, dropout, augmentation in loader processes, two optimizers, an
average of its weights, evaluation and logging. Its stem is frozen during the run."""

import random

import numpy
import torch
from common import FREEZE_STEP, done, interrupt_if_asked
from torch import nn
from torch.nn.functional import cross_entropy

import accel


class Images:
    """Augments with all three global generators."""

    def __init__(self, count):
        self.images, self.labels = torch.randn(count, 1, 6, 6), torch.randint(3, (count,))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].flip(2) if random.random() < 0.5 else self.images[index]
        return image * numpy.random.uniform(0.8, 1.2) + torch.randn(1, 6, 6) / 10, self.labels[
            index
        ]


class Average:
    def __init__(self, model):
        self.model, self.updates = model, 0
        self.weights = [parameter.detach().clone() for parameter in model.parameters()]

    def update(self):
        self.updates += 1
        for weight, parameter in zip(self.weights, self.model.parameters(), strict=True):
            weight.lerp_(parameter.detach(), 1 / self.updates)

    def state_dict(self):
        return {"updates": self.updates, "weights": self.weights}

    def load_state_dict(self, state):
        self.updates, self.weights = state["updates"], state["weights"]


def score(batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="none")


stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1))
body = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
head = nn.Linear(8, 3)
model = nn.Sequential(stem, body, head)
optimizers = [
    torch.optim.AdamW(
        [{"params": stem.parameters()}, {"params": body.parameters(), "lr": 0.003}], lr=0.01
    ),
    torch.optim.SGD(head.parameters(), lr=0.05, momentum=0.9),
]
training, validation, average = Images(76), Images(11), Average(model)

with accel.Run(
    model,
    optimizers,
    training,
    micro_batch=4,
    global_batch=16,
    epochs=3,
    seed=5,
    schedule="cosine",
    warmup=2,
    clip_norm=1,
    loader_workers=1,
    state={"average": average},
) as run:
    for step in run:
        if step.number % 5 == 1:
            step.log("validation", run.evaluate(score, validation).mean())
        for images, labels in step:
            logits = model(images)
            step.log("right", (logits.argmax(1) == labels).sum())
            step.backward(cross_entropy(logits, labels))
        interrupt_if_asked(run, step)
        step.update()
        average.update()
        step.log("head_norm", head.weight.norm())
        step.log("draw", torch.rand(()))
        if step.number == FREEZE_STEP:
            stem.eval().requires_grad_(False)
            optimizers[1].param_groups[0]["momentum"] = 0.5
    done(run, model, *average.weights, run.evaluate(score, validation, batch=3), torch.rand(()))
