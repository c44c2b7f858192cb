"""Puts a folder of files in place so that a failure at any moment leaves the old ones or the new.

A new folder is renamed into place. One that exists may hold the script's other files, so the new
ones are first completed inside it, and whoever comes next finishes moving them up.
"""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

from accel._errors import Error

RECORD = "accel.json"
_PARTIAL, _READY = ".accel-partial", ".accel-ready"
_FORMAT = 1


def _checksum(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return [path.stat().st_size, crc]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def finish_moving(folder: Path) -> None:
    ready = folder / _READY
    if not ready.is_dir():
        return
    for path in sorted(ready.rglob("*")):
        target = folder / path.relative_to(ready)
        if path.is_dir():
            target.mkdir(exist_ok=True)
        else:
            path.replace(target)
    _sync(folder)
    shutil.rmtree(ready)


def begin(folder: Path, writer: int) -> Path:
    """Returns an empty folder to write to."""
    finish_moving(folder)
    name = f"{_PARTIAL}-{writer}"
    staging = folder / name if folder.is_dir() else folder.parent / name
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def commit(staging: Path, folder: Path, facts: dict[str, Any]) -> None:
    files = {
        str(path.relative_to(staging)): _checksum(path)
        for path in sorted(staging.rglob("*"))
        if path.is_file()
    }
    (staging / RECORD).write_text(
        json.dumps({"format": _FORMAT, **facts, "files": files}, indent=1)
    )
    for path in (*staging.rglob("*"), staging):
        _sync(path)
    target = folder / _READY if folder.is_dir() else folder
    staging.rename(target)
    _sync(target.parent)
    finish_moving(folder)


def read(folder: Path, verifies: bool) -> dict[str, Any] | None:
    """The facts, or None for a folder that stock Accelerate wrote."""
    if folder.name.startswith(_PARTIAL):
        raise Error(f"{folder} is a save that was cut short; remove it, and load another")
    if not (folder / RECORD).exists():
        return None
    try:
        facts: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
        if facts["format"] > _FORMAT:
            raise Error(f"{folder} has format {facts['format']}; install a newer accel")
        for name, expected in facts["files"].items() if verifies else ():
            if _checksum(folder / name) != expected:
                raise ValueError(f"{name} is not what was written")
    except (OSError, ValueError, KeyError) as error:
        raise Error(f"the saved state in {folder} is damaged: {error}; load another") from None
    return facts
