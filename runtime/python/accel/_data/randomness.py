"""The global generators of PyTorch, Python and NumPy, which follow the micro-batch."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

# Each purpose has numbers of its own. The constants are part of what a resumed run depends on.
FORWARD, LOADING, STEP, UPDATE = 0, 0x243F6A8885A308D3, 0x13198A2E03707344, 0xA4093822299F31D0
BEFORE_UPDATE, END = 0x082EFA98EC4E6C89, 0x452821E638D01377
HOOKS, SAMPLING, STREAMING = 0xBE5466CF34E90C6C, 0xC0AC29B7C97C50DD, 0x3F84D5B5B5470917


def _gpus_in_use(device: torch.device | None) -> set[int]:
    """The model's, and the current one, which `model.to(...)` does not change."""
    if not device or device.type != "cuda":
        return set()
    return {torch.cuda.current_device(), device.index} - {None}  # plain "cuda" has no index


def seed_all(seed: int, purpose: int, device: torch.device | None = None) -> None:
    seed ^= purpose
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes many times as long
    for index in _gpus_in_use(device):
        torch.cuda.default_generators[index].manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed >> 32)


def seed_of_step(seed: int, number: int) -> int:
    return (seed * 0xD1342543DE82EF95 + number) * 0x9E3779B97F4A7C15 % 2**64


def seed_of_epoch(seed: int, epoch: int, position: int = 0) -> int:
    """The folds keep the high bits in play, since PyTorch's CPU generator takes only the low 32."""
    for number in (epoch, position):
        seed = seed_of_step(seed, number)
        seed ^= seed >> 32
    return seed


def reseed(source: Any, epoch: int, seed: int) -> None:
    """Readies a sampler or a stream for an epoch, in the ways that PyTorch's own expect."""
    inner = [source.sampler] if hasattr(source, "sampler") else []  # as a BatchSampler has
    for each in (source, *inner):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
        if isinstance(generator := getattr(each, "generator", None), torch.Generator):
            generator.manual_seed(seed)


def generator_states(source: Any) -> object:
    """Of all the generators that are seeded for a stream, to tell whether it has drawn from any."""
    own = getattr(source, "generator", None)
    torchs = [each for each in (torch.default_generator, own) if isinstance(each, torch.Generator)]
    arrays: Any = numpy.random.get_state()
    states = [each.get_state().numpy().tobytes() for each in torchs]
    return states, random.getstate(), arrays[1].tobytes(), arrays[2:]


def set_aside(device: torch.device | None = None) -> Callable[[], None]:
    """Returns a function that puts the generators back as they are now."""
    python, arrays = random.getstate(), numpy.random.get_state()
    gpus = [torch.cuda.default_generators[index] for index in _gpus_in_use(device)]
    torchs = [(each, each.get_state()) for each in (torch.default_generator, *gpus)]

    def put_back() -> None:
        random.setstate(python)
        numpy.random.set_state(arrays)
        for generator, state in torchs:
            generator.set_state(state)

    return put_back


@contextlib.contextmanager
def undisturbed(device: torch.device | None = None) -> Iterator[None]:
    put_back = set_aside(device)
    try:
        yield
    finally:
        put_back()
