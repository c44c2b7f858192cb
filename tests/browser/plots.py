"""Reading a rendered plot as a person does: by the labels on its axes."""

import math
from decimal import Decimal
from itertools import pairwise

import pytest

SUFFIXES = {"k": "e3", "M": "e6", "G": "e9"}


def number(label):
    return Decimal(label.text[:-1] + SUFFIXES.get(label.text[-1], label.text[-1]))


def is_round(value):
    return value.normalize().as_tuple().digits in [(1,), (2,), (5,)]


def is_logarithmic(plot):
    return plot.remark == "logarithmic scale"


def near(pixel):
    return pytest.approx(pixel, abs=1.5)


def x_of(plot, step):
    first, last = plot.x_labels[0], plot.x_labels[-1]
    share = (step - number(first)) / (number(last) - number(first))
    return near(first.x + float(share) * (last.x - first.x))


def y_of(plot, value):
    first, last = plot.y_labels[0], plot.y_labels[-1]
    scale = Decimal.ln if is_logarithmic(plot) else Decimal
    low, high = scale(number(first)), scale(number(last))
    return near(first.y + float((scale(Decimal(value)) - low) / (high - low)) * (last.y - first.y))


def check_evenly_round(labels):
    (interval,) = {number(b) - number(a) for a, b in pairwise(labels)}
    assert interval > 0 and is_round(interval) and number(labels[0]) % interval == 0


def check_plot(plot):
    """Its labels are round, apart and whole, and nothing that it draws lies outside its axes."""
    check_evenly_round(plot.x_labels)
    if is_logarithmic(plot):
        assert all(is_round(number(label)) for label in plot.y_labels)
    elif plot.remark != "no value is finite":
        check_evenly_round(plot.y_labels)
    assert all(a.right + 4 < b.left for a, b in pairwise(plot.x_labels)), plot.title
    assert all(a.top > b.bottom for a, b in pairwise(plot.y_labels)), plot.title
    assert all(y.bottom < x.top + 1 for y in plot.y_labels for x in plot.x_labels), plot.title
    assert all(label.y == y_of(plot, number(label)) for label in plot.y_labels), plot.title
    for part in [*plot.x_labels, *plot.y_labels, *(m for run in plot.runs for m in run.marks)]:
        assert plot.left <= part.left and part.right <= plot.right, (plot.title, part)
        assert plot.top <= part.top and part.bottom <= plot.bottom, (plot.title, part)
    for shape in (shape for run in plot.runs for shape in (run.curve, run.band) if shape):
        assert math.isfinite(shape.y) and plot.left < shape.left and shape.right < plot.right
        assert plot.y_labels[-1].y - 2 < shape.top and shape.bottom < plot.y_labels[0].y + 2
