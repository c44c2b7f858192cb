"""What the scripts share. They stand for users' programs, so they may use only the public API of
the oldest release, and must not be adapted to a later package."""

import argparse
import hashlib
import os
import signal
import sys
from pathlib import Path

import torch

import accel

FREEZE_STEP = 4

parser = argparse.ArgumentParser()
parser.add_argument("--stop-after", type=int, help="the job gets TERM in this step")
parser.add_argument("--die-in", type=int, help="the last rank is killed before this step's update")
parser.add_argument("--load", help="only load this run's weights, and print their digest")
arguments = parser.parse_args()

print(f"package={Path(accel.__file__).parent}")
torch.manual_seed(0)


def digest(tensors):
    """Of the values alone, since a later package may give them other names."""
    values = [tensor.detach().double().contiguous().numpy().tobytes() for tensor in tensors]
    return hashlib.sha256(b"".join(values)).hexdigest()[:16]


def digest_of(model):
    return digest(value for value in model.state_dict().values() if torch.is_tensor(value))


def load_if_asked(model):
    if arguments.load:
        accel.load(model, arguments.load)
        print(f"loaded digest={digest_of(model)}")
        sys.exit()


def interrupt_if_asked(run, step):
    """Call it between a step's micro-batches and its update."""
    if step.number == arguments.stop_after:
        os.kill(os.getpid(), signal.SIGTERM)
    if step.number == arguments.die_in and run.rank == run.workers - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def done(run, model, *others):
    print(f"done steps={run.steps_done} digest={digest_of(model)} others={digest(others)}")


def rows(count, width):
    inputs = torch.randn(count, width)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
