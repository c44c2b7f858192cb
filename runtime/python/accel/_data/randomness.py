"""The global generators of PyTorch, Python and NumPy, which follow the micro-batch."""

import contextlib
import random
from collections.abc import Iterator

import numpy
import torch

# Each purpose has numbers of its own. The constants are part of what a resumed run depends on.
FORWARD, LOADING, STEP, UPDATE = 0, 0x243F6A8885A308D3, 0x13198A2E03707344, 0xA4093822299F31D0
BEFORE_UPDATE, END = 0x082EFA98EC4E6C89, 0x452821E638D01377


def seed_all(seed: int, purpose: int, on_gpu: bool = False) -> None:
    seed ^= purpose
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes many times as long
    if on_gpu:
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed >> 32)


def seed_of_step(seed: int, number: int) -> int:
    return (seed * 0xD1342543DE82EF95 + number) * 0x9E3779B97F4A7C15 % 2**64


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    python, arrays = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        numpy.random.set_state(arrays)
