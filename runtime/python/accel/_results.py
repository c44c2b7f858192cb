"""Putting together what an evaluation's function has returned for each batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from accel._errors import UsageError

_MEAN, _SUM = "accel.Mean", "accel.Sum"


@dataclass(frozen=True)
class Mean:
    """A batch's mean over something other than its samples, for `Run.evaluate` to average.

    For example, `accel.Mean(loss, tokens)` gives the loss per token of the whole data set.

    Attributes:
        value: The mean over this batch.
        weight: How many things it is a mean of. With 0 the batch is left out.
    """

    value: float | torch.Tensor
    weight: float | torch.Tensor


@dataclass(frozen=True)
class Sum:
    """A batch's sum, for `Run.evaluate` to total: a count, or a whole confusion matrix.

    Attributes:
        value: A number, which gives a float. Or a tensor, of one shape in all batches.
    """

    value: float | torch.Tensor


def plain(result: Any) -> Any:
    """In the types that can be sent to another rank."""
    if isinstance(result, Mean):
        if not (_is_scalar(result.value) and _is_scalar(result.weight) and result.weight >= 0):
            raise UsageError("accel.Mean needs one number, and a weight of 0 or more")
        return {_MEAN: [float(result.value), float(result.weight)]}
    if isinstance(result, Sum):
        return {_SUM: float(result.value) if _is_scalar(result.value) else result.value}
    if isinstance(result, Mapping):
        return {key: plain(item) for key, item in result.items()}
    return tuple(map(plain, result)) if isinstance(result, tuple) else result


def _is_scalar(part: Any) -> bool:
    return isinstance(part, int | float) or getattr(part, "ndim", None) == 0


def _mean(pairs: list[Any]) -> float:
    total = sum(weight for _, weight in pairs)
    summed = sum(float(value) * weight for value, weight in pairs if weight)
    return float(summed / total) if total else float("nan")


def _total(values: list[Any], path: str) -> Any:
    if len({getattr(value, "shape", ()) for value in values}) > 1:
        raise UsageError(f"the evaluation's {path} is an accel.Sum, but its shape varies")
    return sum(values)


def _rows(parts: list[Any], counts: list[int]) -> Any:
    """One array if the samples' results have one shape, and otherwise a list of them."""
    dimensions = max(part.ndim for part in parts)
    # squeeze() takes the first dimension off a batch of one.
    parts = [
        part[None] if count == 1 and part.ndim == dimensions - 1 else part
        for part, count in zip(parts, counts, strict=True)
    ]
    if any(part.ndim != dimensions for part in parts) or sum(map(len, parts)) != sum(counts):
        return None
    if len({part.shape[1:] for part in parts}) > 1:
        return [row for part in parts for row in part]
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else numpy.concatenate(parts)


def joined(parts: list[Any], counts: list[int], path: str = "result") -> Any:
    """`parts` has one result for each batch, and `counts` that batch's samples."""

    def all_are(kind: Any) -> bool:
        return all(isinstance(part, kind) for part in parts)

    first = parts[0]
    if all(map(_is_scalar, parts)):
        if not any(torch.as_tensor(part).is_floating_point() for part in parts):
            raise UsageError(
                f"the evaluation's {path} is a whole number, but it would be averaged as the "
                "batch's mean; for a count, return accel.Sum(count)"
            )
        return _mean(list(zip(parts, counts, strict=True)))
    if all_are(dict) and all(part.keys() == first.keys() for part in parts):
        if _MEAN in first:
            return _mean([part[_MEAN] for part in parts])
        if _SUM in first:
            return _total([part[_SUM] for part in parts], path)
        return {
            key: joined([part[key] for part in parts], counts, f"{path}[{key!r}]") for key in first
        }
    if all_are(tuple) and len(set(map(len, parts))) == 1:
        columns = enumerate(zip(*parts, strict=True))
        return tuple(joined(list(column), counts, f"{path}[{i}]") for i, column in columns)
    if all_are(dict | tuple):
        raise UsageError(
            f"the evaluation's {path} must have the same keys or length in every batch"
        )
    if all_are(torch.Tensor) or all_are(numpy.ndarray | numpy.generic):
        if (rows := _rows(parts, counts)) is not None:
            return rows
    else:  # tolist() makes a bare number of a squeezed batch of one
        lists = [[part] if _is_scalar(part) else part for part in parts]
        if all(isinstance(each, list) for each in lists) and sum(map(len, lists)) == sum(counts):
            return [item for each in lists for item in each]
    raise UsageError(
        f"the evaluation's {path} needs an entry for each sample (a tensor or a list), or one "
        "float for each batch (its mean), an accel.Mean or an accel.Sum; or be a tuple or dict of "
        "those"
    )


def figures_in(result: Any, name: str) -> Iterator[tuple[str, float]]:
    """The means and sums of a joined result, under their names for the metrics."""
    if isinstance(result, float):
        yield name, result
    elif isinstance(result, dict | tuple):
        for key, item in result.items() if isinstance(result, dict) else enumerate(result):
            yield from figures_in(item, f"{name}/{key}")
