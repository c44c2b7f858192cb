"""For the programs that the tests write. Importing PyTorch is slow, so many make several runs."""

import contextlib
import copy
import ctypes
import hashlib
import json
import os
import random
import signal
import time
import warnings
from pathlib import Path

import numpy
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

import accel

__all__ = [
    "Awkward", "Counted", "Counter", "Noisy", "Path", "TensorDataset", "accel", "copy",
    "cross_entropy", "die_once", "digest", "done", "in_folder", "is_hurried", "metrics", "mse_loss",
    "nn", "numpy", "os", "raises", "rows", "saved_digest", "sgd", "signal", "stopping_at", "time",
    "torch", "train", "warned",
]  # fmt: skip
torch.manual_seed(0)


def rows(count, width=4):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(
        torch.randn(count, width, generator=generator), torch.randn(count, 1, generator=generator)
    )


class Noisy:
    """Augments with all three generators."""

    def __init__(self, count):
        self.rows = rows(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + torch.rand(4) + random.random() + numpy.random.rand(), y


class Awkward(nn.Module):
    """With every kind of tensor that needs care."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused, self.rare = (
            nn.Linear(4, 4) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(4)
        self.turned = nn.Parameter(torch.randn(4, 4).T)
        self.half_size = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + self.training
        x = self.norm(self.frozen(self.tied(self.first(x).tanh())) @ self.turned)
        x = self.rare(x) if self.training and random.random() < 0.05 else x
        x = nn.functional.dropout(x * self.half_size, 0.2, self.training)
        return self.scale * x.sum(1, keepdim=True) + self.calls / 100


class Counter:
    def __init__(self):
        self.state = {"steps": 0, "history": torch.zeros(0), 3: (b"x", None, numpy.float32(1))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counted(torch.optim.Optimizer):
    """A program's own, with state that is no tensor. It gives its parameters other memory."""

    treats_parameters_apart = True

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for each in (each for each in group["params"] if each.grad is not None):
                state = self.state[each]
                state["count"] = state.get("count", 0) + 1
                state["recent"] = [each.grad.clone(), *state.get("recent", [])[:1]]
                state["sum"] = state.get("sum", 0) + sum(state["recent"])
                each.data = each.data - group["lr"] * state["sum"] / state["count"]


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


def train(run, model, after=lambda step: None):
    for step in run:
        for x, y in step:
            step.backward(mse_loss(model(x), y))
        step.update()
        if after(step):
            break


def digest(model):
    values = [
        value.cpu().double().contiguous().numpy().tobytes() for value in model.state_dict().values()
    ]
    return hashlib.sha256(b"".join(values)).hexdigest()[:16]


def saved_digest(run):
    """Of every tensor and object in the newest checkpoint, whichever of its files has it."""
    files = (run.folder / "checkpoints/latest").glob("*.safetensors")
    tensors = [each for file in files for each in safetensors.torch.load_file(file).items()]
    total = hashlib.sha256()
    for name, tensor in sorted(tensors, key=lambda each: each[0]):
        total.update(name.encode() + tensor.flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:16]


def done(run, model):
    print(f"done steps={run.steps_done} digest={digest(model)}")


def die_once(run, step, number, rank=None):
    rank = int(os.environ.get("VICTIM", "-1")) if rank is None else rank
    if (
        step.number == number
        and run.rank == rank % run.workers
        and not Path(f"died-{number}").exists()
    ):
        Path(f"died-{number}").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def is_hurried():
    """Whether half of a stop's grace has passed: the third word of the launcher's board."""
    (line,) = [each for each in Path("/proc/self/maps").read_text().splitlines() if "board" in each]
    return ctypes.c_uint32.from_address(int(line.split("-")[0], 16) + 8).value


def in_folder(name):
    """For the next run of a program that has no launcher."""
    os.environ["ACCEL_LAUNCH_RUN_DIR"] = str(name)


def metrics(run, key):
    return [
        json.loads(line)[key] for line in (run.folder / "metrics.jsonl").read_text().splitlines()
    ]


@contextlib.contextmanager
def stopping_at(number):
    """Gives train() an `after` that presses Ctrl-C at that step, and expects the stop."""
    with raises(SystemExit, "130"):
        yield lambda step: step.number == number and os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def warned(*words):
    """Expects exactly one warning for each of the words."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    texts = [str(each.message) for each in caught]
    assert len(texts) == len(words) and all(map(str.__contains__, texts, words)), texts


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {words}")
