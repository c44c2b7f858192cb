"""Trainer's own `checkpoint-N` folders, with one more file that makes a resume from them exact.

Trainer writes its state file last, so a folder is whole once that parses.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from accel._errors import Error, SettingsError
from accel._managed.job import job
from accel._native.session import Session
from accel._state.codec import bytes_of, decode, encode
from accel._state.names import plainly

# Not *.safetensors, which programs that serve a model take for weights.
_OURS, _TRAINERS = "accel.state", "trainer_state.json"
_FORMAT = 1
_SAMPLED_ELEMENTS = 256


def read_history(folder: Path | str) -> list[dict[str, Any]] | None:
    """What Trainer had logged when it wrote the folder, or None if that is not whole."""
    try:
        return list(json.loads(Path(folder, _TRAINERS).read_bytes()).get("log_history", []))
    except (OSError, ValueError):
        return None


def _is_whole(folder: Path) -> bool:
    return read_history(folder) is not None


def _newest_whole(output: Path) -> str | None:
    steps = {each: each.name.removeprefix("checkpoint-") for each in output.glob("checkpoint-*")}
    numbered = {int(step): folder for folder, step in steps.items() if step.isdecimal()}
    for _, folder in sorted(numbered.items(), reverse=True):
        if _is_whole(folder):
            return str(folder)
        job.say(f"{folder} was not written to its end, and is passed over")
    return None


def choose(session: Session, asked: Any, output: str) -> str:
    """The folder that `resume_from_checkpoint` means. Collective."""
    if asked is True:
        if folder := session.gather_objects(_newest_whole(Path(output)))[0]:
            return str(folder)
        raise SettingsError(f"resume_from_checkpoint is True, but {output} has no checkpoint")
    if _is_whole(Path(asked)):
        return str(asked)
    # Scripts find the newest folder by its name, which a failure in mid-save has made already.
    if Path(asked).is_dir() and (earlier := _newest_whole(Path(asked).parent)):
        return earlier
    raise SettingsError(f"cannot resume from {asked}: it has no whole {_TRAINERS}")


def begin_writing(folder: Path) -> None:
    """A step's folder is written again when its hooks are, and is not whole meanwhile."""
    for name in (_TRAINERS, _OURS):
        (folder / name).unlink(missing_ok=True)


def sample_tensors(model: nn.Module) -> dict[str, int]:
    """Trainer leaves out an adapter's base model, and this is enough to tell if that is another."""
    return {
        name: zlib.crc32(bytes_of(each.flatten()[:: max(each.numel() // _SAMPLED_ELEMENTS, 1)]))
        for name, each in plainly(model.state_dict().items())
        if isinstance(each, torch.Tensor) and each.numel() > 0
    }


def write(folder: Path, content: dict[str, Any]) -> None:
    data = encode({"format": _FORMAT, **content}, "Trainer's state")
    (folder / _OURS).write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))


def read(folder: Path) -> dict[str, Any] | None:
    """None for a folder of stock Trainer's."""
    if not (path := folder / _OURS).exists():
        return None
    data = path.read_bytes()
    try:
        if zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            raise ValueError("its checksum is wrong")
        content: dict[str, Any] = decode(data[:-4])
    except (ValueError, SafetensorError) as error:
        raise Error(f"{path} is damaged: {error}; resume from another folder") from None
    if content["format"] > _FORMAT:
        raise Error(f"{path} has format {content['format']}; install a newer accel")
    return content
