"""A checksum of what a map-style data set holds, which tells whether two ranks have the same data.

No sample is fetched, since the program's __getitem__ may augment at random, advance a generator
or open a handle before the loaders fork. Where in doubt a value is left out: a difference that is
missed does less harm than a false alarm.
"""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from accel._data.fingerprint import fingerprint

_ROWS = 64  # of a column
_VALUES = 64  # of a row
_PARTS = 256  # columns and containers in all, which also bounds a data set that refers to itself
_DEPTH = 8
_LONG = 4096  # No path has more characters, and no record more fields.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint_of_data(dataset: Any) -> int | None:
    """The same in any process. None for a stream, or if the data set holds nothing to look at."""
    columns = [each for each in itertools.islice(_columns(dataset, 0, _DEPTH), _PARTS) if each]
    return fingerprint(columns) if columns else None


def _columns(value: Any, least: int, depth: int) -> Iterator[list[Any]]:
    """Yields a sample of each column of `least` rows or more, and [] for each container."""
    with contextlib.suppress(Exception):  # An odd attribute must not hide the others.
        if depth == 0 or callable(value) or isinstance(value, IterableDataset):
            return
        parts: list[Any] = []
        if isinstance(value, Subset):
            parts, least = [value.indices, value.dataset], 0
        elif isinstance(value, ConcatDataset):
            parts, least = _items(value.datasets, _ROWS), 0
        elif isinstance(value, dict | UserDict):
            parts = _fields(value, _ROWS) if len(value) <= _ROWS else []
        elif isinstance(value, list | tuple) and len(value) < least:
            parts = _items(value, _ROWS) if len(value) <= _ROWS else []
        elif _is(value, "datasets", "Dataset"):
            yield _sample_of_rows(_arrow_rows(value))
        elif isinstance(value, torch.Tensor | numpy.ndarray):
            if value.shape[0] >= least:
                yield _elements(value, _ROWS, _VALUES)
        elif _is(value, "pandas", "DataFrame", "Series", "Index"):
            if len(value) >= least:
                yield _sample_of_rows(_pandas_rows(value))
        elif isinstance(value, list | tuple | range):
            if len(value) >= least:
                yield _sample_of_rows(_items(value, _ROWS))
        elif hasattr(type(value), "__getitem__"):
            parts, least = _fields(vars(value), _PARTS), len(value)
        if parts:
            yield []
        for part in parts:
            yield from _columns(part, least, depth - 1)


def _sample_of_rows(rows: list[Any]) -> list[Any]:
    # A column with gaps is taken for a cache, which one rank may have begun to fill.
    samples = [] if any(row is None for row in rows) else [_values(row, _VALUES) for row in rows]
    return samples if any(samples) else []


def _values(value: Any, most: int, depth: int = _DEPTH) -> list[Any]:
    """About `most` plain values of a row. Other objects are left alone: an image may be lazy."""
    if depth == 0:
        return []
    if isinstance(value, numpy.generic):
        value = value.item()
    elif _is(value, "pyarrow", "Scalar"):
        value = _from_arrow(value, most)
    if isinstance(value, os.PathLike):
        value = os.path.basename(value)
    if isinstance(value, str | bytes | memoryview):
        return _text(value)
    if isinstance(value, int | float):
        return [value if type(value) is int else float(value)]
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return _elements(value[None], 1, most, depth)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict | UserDict):
        value = _fields(value, most)
    items = _items(value, most) if isinstance(value, list | tuple | range) else []
    return [each for item in items for each in _values(item, most // len(items), depth - 1)]


def _text(text: str | bytes | memoryview) -> list[Any]:
    if len(text) <= _LONG:
        text = text if isinstance(text, str) else bytes(text).decode("latin-1")
        if text.startswith("/"):
            text = os.path.basename(text.rstrip("/"))
    ends = (text[:256], text[-256:])
    return [len(text), *(end if isinstance(end, str) else bytes(end) for end in ends)]


def _elements(array: Any, rows: int, most: int, depth: int = _DEPTH) -> list[Any]:
    """Takes four runs of each row, which touch few pages of a memmap, and copies nothing else."""
    shape = tuple(array.shape)
    width = int(numpy.prod(shape[1:]))
    run = min(width, most)
    starts = _spaced(width - run + 1, 4)
    within = numpy.unique(numpy.add.outer(starts, numpy.arange(run)))
    flat = numpy.add.outer(numpy.array(_spaced(shape[0], rows)) * width, within).ravel()
    if flat.size == 0:
        return []
    where = numpy.unravel_index(flat, shape)
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_quantized or array.is_meta:
            return []
        # Not every type can be indexed on every device, but the signed integers can.
        array = array.detach().view(_INTEGERS.get(array.element_size(), array.dtype))
        return [torch.Tensor.__getitem__(array, tuple(map(torch.from_numpy, where)))]
    found = numpy.asarray(array)[where]
    if found.dtype.kind in "biufcmM":
        return [found]
    # These may be paths, and the width of an array of strings depends on their folder too.
    items = _items(found.tolist(), rows * min(most, 4))
    return [each for item in items for each in _values(item, max(most // 4, 1), depth - 1)]


def _arrow_rows(dataset: Any) -> list[Any]:
    rows = _spaced(dataset.num_rows, _ROWS)
    if dataset._indices is not None:
        rows = [dataset._indices.fast_slice(row, 1)[0][0].as_py() for row in rows]
    names = _items(sorted(dataset.column_names), _VALUES)
    tables = [dataset.data.fast_slice(row, 1) for row in rows]
    return [[table[name][0] for name in names] for table in tables]


def _from_arrow(cell: Any, most: int) -> Any:
    """Avoids as_py() for a cell that may be large, as it would convert the whole of it."""
    if _is(cell, "pyarrow", "ExtensionScalar"):
        cell = cell.value
    if cell is None or not cell.is_valid:
        return None
    if _is(cell, "pyarrow", "ListScalar"):
        items = cell.values
        return [items[index] for index in _spaced(len(items), most)]
    if _is(cell, "pyarrow", "StructScalar"):
        return {name: cell[name] for name in cell}
    return memoryview(cell.as_buffer()) if _is(cell, "pyarrow", "BinaryScalar") else cell.as_py()


def _pandas_rows(frame: Any) -> list[Any]:
    columns = [frame]
    if frame.ndim == 2:
        chosen = _spaced(frame.shape[1], _LONG)
        chosen.sort(key=lambda index: str(frame.columns[index]))
        columns = [frame.iloc[:, index] for index in _items(chosen, _VALUES)]
    arrays = [column.array for column in columns]
    return [[array[row] for array in arrays] for row in _spaced(len(frame), _ROWS)]


def _fields(mapping: Any, most: int) -> list[Any]:
    """In the order of their names, since the mapping's own order may come from a set."""
    mapping = mapping.data if isinstance(mapping, UserDict) else mapping
    names = [key for key in mapping if isinstance(key, str)] if len(mapping) <= _LONG else []
    names = sorted(name for name in names if "cache" not in name.lower())
    return [dict.__getitem__(mapping, name) for name in _items(names, most)]


def _items(sequence: Any, most: int) -> list[Any]:
    """Reads through the built-in type, since a subclass may have its own __getitem__."""
    kind: Any = next(kind for kind in (list, tuple, range) if isinstance(sequence, kind))
    return [kind.__getitem__(sequence, index) for index in _spaced(kind.__len__(sequence), most)]


def _spaced(length: int, most: int) -> list[int]:
    count = min(length, most)
    return [index * (length - 1) // max(count - 1, 1) for index in range(count)]


def _is(value: Any, module: str, *names: str) -> bool:
    """If the program has not imported the module, it has no object of these classes either."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)
