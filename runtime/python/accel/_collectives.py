"""Counts the calls that a program makes through torch.distributed."""

import contextlib
from typing import Any

import torch.distributed


def collectives_so_far() -> int:
    """Each process group numbers its collective calls, so nothing has to be intercepted."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    count = 0
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    for group in list(groups):
        with contextlib.suppress(RuntimeError):  # from a backend that keeps no number
            count += group._get_sequence_number_for_group()
    return count
