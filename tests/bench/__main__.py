"""python -m bench [ROW...]: medians, with the least and the most in brackets."""

import sys

from bench.gradients import memory, overlap, tensors, traffic
from bench.growth import growth
from bench.managed import managed
from bench.recovery import goodput, replace
from bench.sharding import kills, shard, writers
from bench.supervising import idle, launch, recover
from bench.training import checkpoint, checks, exact, exchange, step, torch, train

ROWS = {
    row.__name__: row
    for row in (
        managed,
        replace,
        goodput,
        launch,
        idle,
        exchange,
        memory,
        shard,
        kills,
        writers,
        traffic,
        overlap,
        tensors,
        train,
        exact,
        torch,
        checkpoint,
        checks,
        recover,
        step,
        growth,
    )
}

if sys.argv[1:2] == ["--inside"]:
    sys.exit(not ROWS[sys.argv[2]]())
if unknown := set(sys.argv[1:]) - set(ROWS):
    sys.exit(f"there is no row {', '.join(unknown)}; there are {', '.join(ROWS)}")
sys.stdout.reconfigure(line_buffering=True)
missed = []
for name in sys.argv[1:] or ROWS:
    print(name)
    if not ROWS[name]():
        missed.append(name)
sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
