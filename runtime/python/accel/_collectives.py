"""Finds the calls that a program makes to its peers without the runtime."""

import contextlib
import sys
from typing import Any

import torch.distributed

SUPPLIED_BACKEND = "accel"  # of the group that a managed script is given
HAS_OWN_GROUP = b"the program has a process group of its own"


def may_wait_elsewhere() -> bool:
    """Whether the program could wait for a peer without the runtime's knowing."""
    groups: Any = (
        torch.distributed.distributed_c10d._world.pg_map if torch.distributed.is_available() else {}
    )
    has_own_group = any(backend != SUPPLIED_BACKEND for backend, _ in groups.values())
    return has_own_group or "mpi4py.MPI" in sys.modules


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
