"""Which worker gets which batch of a window. All pure.

On the reference number of workers the batches go round in turn, as Accelerate deals them. The sum
then runs over the first worker's batches, the second's, and so on. That order is kept on any number
of workers, each of which takes a contiguous part of it, as the runtime requires.
"""


def deal(size: int, reference: int, workers: int) -> list[list[int]]:
    """Each worker's batches, as offsets in a window of `size`. Lower ranks get the longer parts."""
    order = sorted(range(size), key=lambda offset: (offset % reference, offset))
    each, extra = divmod(size, workers)
    bounds = [rank * each + min(rank, extra) for rank in range(workers + 1)]
    return [order[bounds[rank] : bounds[rank + 1]] for rank in range(workers)]
