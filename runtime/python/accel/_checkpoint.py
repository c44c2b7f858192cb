"""Using a run's weights outside it."""

import os
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch

from accel._errors import Error
from accel._native import library as raw
from accel._state.codec import decode
from accel._state.names import Models, PlainlyNamed, as_one, plain_name, plainly


def _verify(folder: Path) -> None:
    try:
        lib = raw.library()
    except Error:
        warnings.warn(f"without accel's runtime, {folder} is not checked for damage", stacklevel=3)
        return
    raw.check(lib.accel_verify(os.fsencode(folder)))


def read_object(checkpoint: Path, name: str) -> Any:
    with safetensors.safe_open(checkpoint / "state.safetensors", "pt") as state:
        saved = {plain_name(key): key for key in state.keys()}  # noqa: SIM118
        return decode(state.get_tensor(saved[name]).numpy().tobytes())


def load(model: Models, path: str | os.PathLike[str]) -> None:
    """Loads a checkpoint's parameters and buffers, after checking every byte. Needs no launcher.

    Args:
        model: What the run was given, or one built alike. It may be compiled or not.
        path: A checkpoint, such as `RUN/checkpoints/best`, or a run folder for its newest.

    Raises:
        Error: If there is no checkpoint, or it is damaged.
    """
    folder, module = Path(path), as_one(model)
    folder = (
        folder / "checkpoints/latest" if (folder / "checkpoints").exists() else folder
    ).resolve()
    if not (folder / "manifest.json").exists():
        raise Error(f"{path} holds no checkpoint")
    _verify(folder)
    wanted = dict(plainly(module.state_dict(keep_vars=True).items()))
    tensors = dict(plainly(safetensors.torch.load_file(folder / "model.safetensors").items()))
    # Tied tensors are saved once, under their first name.
    found = {id(wanted[name]): tensor for name, tensor in tensors.items() if name in wanted}
    for name, value in wanted.items():
        if id(value) in found:
            tensors.setdefault(name, found[id(value)])
        elif name.endswith("_extra_state"):
            owner = name.removesuffix("_extra_state").removesuffix(".")
            tensors[name] = read_object(folder, f"extra_state.{owner}")
    PlainlyNamed(module).load_state_dict(tensors)
