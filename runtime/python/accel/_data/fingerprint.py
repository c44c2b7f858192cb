"""A checksum of a stream's items, which tells whether two readers see the same data."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from accel._state.codec import bytes_of

_PLAIN = {bool, int, float, str, bytes, type(None)}


def fingerprint(value: Any, so_far: int = 0) -> int:
    """The same in any process. Objects of other kinds than these count by their type alone."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel() > 0:
        return zlib.crc32(bytes_of(value.detach()), so_far)
    if isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.hasobject:
            return fingerprint(value.tolist(), so_far)
        return zlib.crc32(value.tobytes(), so_far)
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):  # the order of its keys may come from a set
        value = [value[key] for key in sorted(value, key=repr)]
    elif hasattr(value, "getbands"):  # an image of Pillow's
        return zlib.crc32(value.tobytes(), so_far)
    is_sequence = isinstance(value, list | tuple)
    if type(value) in _PLAIN or (is_sequence and _PLAIN.issuperset(map(type, value))):
        return zlib.crc32(ascii(value).encode(), so_far)
    if not is_sequence:
        return zlib.crc32(type(value).__name__.encode(), so_far)
    for item in value:
        so_far = fingerprint(item, so_far)
    return so_far
