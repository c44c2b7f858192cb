"""Using a run's weights outside it."""

import contextlib
import fnmatch
import json
import os
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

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


def _steps(checkpoints: Path) -> dict[Path, int]:
    numbers = {each: each.name.removeprefix("step-") for each in checkpoints.glob("step-*")}
    return {folder: int(number) for folder, number in numbers.items() if number.isdecimal()}


def manifests(checkpoints: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The steps' folders whose manifests can be read, with the newest last. The link `latest` is
    not used, since a file system may have no links, and it may be stale or dangling."""
    found = {}
    for folder, step in _steps(checkpoints).items():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads((folder / "manifest.json").read_bytes())
            # As in the runtime, a copy under another step's name comes before its original.
            order = int(manifest["commit"]), manifest["cursor"]["step"] == step, step
            found[order] = folder, manifest
    return [found[order] for order in sorted(found)]


def _newest(checkpoints: Path) -> Path | None:
    steps, readable = _steps(checkpoints), [folder for folder, _ in manifests(checkpoints)]
    newest = readable[-1] if readable else None
    for folder, step in steps.items():
        if folder in readable or (newest and steps.get(newest, step) >= step):
            continue
        if (folder / "manifest.json").exists() or any(folder.glob("state*.safetensors")):
            raise Error(
                f"{folder} is damaged: its manifest.json cannot be read; to load an earlier "
                "checkpoint, name its folder"
            )
        warnings.warn(f"{folder} is no checkpoint, and is passed over", stacklevel=4)
    return newest


def _find(path: Path) -> Path:
    folder: Path | None = path
    if (path / "checkpoints").exists():
        folder = _newest(path / "checkpoints")
    elif path.name == "latest" and _steps(path.parent):
        folder = _newest(path.parent)
    if not folder or not (folder / "manifest.json").exists():
        raise Error(f"{path} holds no checkpoint")
    return folder.resolve()


def _read_model(folder: Path) -> dict[str, torch.Tensor]:
    """The tensors are mapped from their files, so they take no memory of their own."""
    files = json.loads((folder / "manifest.json").read_bytes())["files"]
    return {
        name: tensor
        for file in files
        if fnmatch.fnmatch(file, "model*.safetensors")
        for name, tensor in plainly(safetensors.torch.load_file(folder / file).items())
    }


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
    module, folder = as_one(model), _find(Path(path))
    _verify(folder)
    wanted = dict(plainly(module.state_dict(keep_vars=True).items()))
    tensors = _read_model(folder)
    # Tied tensors are saved once, under their first name.
    found = {id(wanted[name]): tensor for name, tensor in tensors.items() if name in wanted}
    for name, value in wanted.items():
        if id(value) in found:
            tensors.setdefault(name, found[id(value)])
        elif name.endswith("_extra_state"):
            owner = name.removesuffix("_extra_state").removesuffix(".")
            tensors[name] = read_object(folder, f"extra_state.{owner}")
    PlainlyNamed(module).load_state_dict(tensors)
