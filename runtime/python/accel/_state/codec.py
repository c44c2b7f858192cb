"""Plain values and tensors as bytes: safetensors, with the structure in JSON. Never a pickle."""

import json
from collections.abc import Mapping
from typing import Any

import numpy
import safetensors.torch
import torch

from accel._errors import UsageError

_LARGEST_COPIED = 1 << 16


def _flatten(value: object, tensors: dict[str, torch.Tensor], path: str) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        own = isinstance(value, torch.Tensor)
        tensor = (
            value.detach() if isinstance(value, torch.Tensor) else torch.tensor(numpy.array(value))
        )
        tensors[str(len(tensors))] = tensor.clone() if tensor.nbytes <= _LARGEST_COPIED else tensor
        return {"tensor" if own else "array": [str(len(tensors) - 1), tensor.is_cuda]}
    if isinstance(value, Mapping):
        return {
            "dict": [
                _flatten([key, item], tensors, f"{path}[{key!r}]") for key, item in value.items()
            ]
        }
    if isinstance(value, list | tuple):
        items = [_flatten(item, tensors, path) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    raise UsageError(
        f"{path} holds a {type(value).__name__}; only tensors, numbers, text, lists and dicts "
        "can be kept"
    )


def _rebuild(value: Any, tensors: dict[str, torch.Tensor], gpu: torch.device | None) -> Any:
    if isinstance(value, list):
        return [_rebuild(item, tensors, gpu) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content[0]].cuda(gpu) if content[1] else tensors[content[0]]
    if kind == "array":
        return tensors[content[0]].numpy()[()]
    if kind == "bytes":
        return bytes.fromhex(content)
    return (dict if kind == "dict" else tuple)(_rebuild(content, tensors, gpu))


def version_of(tensor: torch.Tensor) -> int:
    """PyTorch's count of the changes in place."""
    return 0 if tensor.is_inference() else tensor._version


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().clone(memory_format=torch.contiguous_format)


def bytes_of(tensor: torch.Tensor) -> bytes:
    return _dense_copy(tensor).flatten().view(torch.uint8).numpy().tobytes()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """It stays on the tensor's device, so that taking it does not wait for a GPU."""
    return tensor.take(torch.arange(0, tensor.numel(), tensor.numel() // 61, device=tensor.device))


def _comparable(marks: list[tuple[int, torch.Tensor]]) -> list[tuple[int, bytes]]:
    return [(version, bytes_of(sample)) for version, sample in marks]


class Snapshot:
    """A value as it is now. Large tensors are only watched, so that it is cheap to take."""

    def __init__(self, value: object, name: str) -> None:
        self._name = name
        self._tensors: dict[str, torch.Tensor] = {}
        self._structure = _flatten(value, self._tensors, name)
        self._marks = self._marks_now()

    def _marks_now(self) -> list[tuple[int, torch.Tensor]]:
        """A write through `.data` leaves the version, so a few elements are looked at too."""
        return [
            (version_of(each), _sample(each))
            for each in self._tensors.values()
            if each.nbytes > _LARGEST_COPIED
        ]

    def fingerprint(self) -> object:
        small = [
            bytes_of(each) for each in self._tensors.values() if 0 < each.nbytes <= _LARGEST_COPIED
        ]
        return json.dumps(self._structure), small, _comparable(self._marks)

    def encode(self) -> bytes:
        if _comparable(self._marks) != _comparable(self._marks_now()):
            raise UsageError(f"{self._name} has changed since the step's end; do that after update")
        tensors = {key: _dense_copy(tensor) for key, tensor in self._tensors.items()}
        structure = bytearray(json.dumps(self._structure).encode())
        tensors["structure"] = torch.frombuffer(structure, dtype=torch.uint8)
        return safetensors.torch.save(tensors)


def encode(value: object, name: str) -> bytes:
    return Snapshot(value, name).encode()


def decode(data: bytes, device: torch.device | None = None) -> Any:
    """Tensors that were on a GPU go to `device` if that is one, or else to the current GPU."""
    gpu = device if device and device.type == "cuda" else None
    tensors = safetensors.torch.load(data)
    return _rebuild(json.loads(tensors["structure"].numpy().tobytes()), tensors, gpu)
