"""Seeded layouts for tests/workers/exchange.c, which checks each mean against the oracle itself."""

import random
import re
from dataclasses import dataclass

from harness import worker

EXCHANGE = worker("exchange")
# Many more buckets than the ring has slots.
IN_ROUNDS = {"training__dealing": "rounds", "training__bucket_kib": 4}


@dataclass
class Layout:
    counts: list  # of each machine's workers
    arguments: list
    settings: dict
    steps: int

    def is_checked_by(self, jobs):
        found = [n for job in jobs for n in re.findall(r"checked=(\d+)", job.finish().out)]
        assert found == [str(self.steps)] * sum(self.counts)
        in_rounds = self.settings["training__dealing"] == "rounds"
        assert ("go in rounds" in "".join(job.err for job in jobs)) == in_rounds


def draw_layout(seed, machines, most_workers, most_micro_batches=40):
    """An epoch has two whole steps and a short one, which may leave whole machines idle."""
    draw = random.Random(seed)
    counts = [draw.randint(1, most_workers) for _ in range(machines)]
    window = draw.randint(2, most_micro_batches)
    arguments = {
        "seed": seed,
        "samples": 2 * window + draw.choice([1, draw.randint(1, window - 1)]),
        "tensors": draw.randint(1, 8),
        "size": draw.choice([17, 1024, 1025, *(draw.randint(2000, 9000) for _ in range(5))]),
        "ready": draw.randint(0, 1),
    }
    settings = {
        "training__global_batch": window,
        "training__dealing": "ranges" if seed % 3 == 0 else "rounds",
        "training__bucket_kib": draw.choice([4, 8, 12, 28, 64, "auto"]),
    }
    return Layout(counts, [f"{key}={value}" for key, value in arguments.items()], settings, 3)
