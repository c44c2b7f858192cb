"""Connections to the launcher's PMIx port that never finish their greeting."""

import contextlib
import re
import socket
import struct
import time

from cluster.machines import RING
from e2e.scripted import go, notes
from harness import PATIENCE_S, preloading

# The first attempt fails at the test's word, and the second is a real MPI program.
WRAPPER = f"""
if [ $TORCHELASTIC_RESTART_COUNT = 1 ]; then exec {RING} once; fi
env >draft$RANK; mv draft$RANK variables.$RANK
until [ -e go ]; do sleep 0.01; done; exit 3
"""

SLOW_TO_GREET = r"""
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int connect(int fd, const struct sockaddr *address, socklen_t size) {
    int result = syscall(SYS_connect, fd, address, size);
    if (address->sa_family == AF_INET && getenv("PMIX_RANK")) {
        close(creat("connected.0", 0666));
        while (access("go", F_OK) < 0)
            usleep(2000);
    }
    return result;
}
"""


def connect(variables, first_bytes):
    port = int(re.search(r"PMIX_SERVER_URI\d*=.*;tcp4://127.0.0.1:(\d+)", variables)[1])
    connection = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
    connection.sendall(first_bytes)
    return connection


def test_stalled_connections_do_not_hold_up_a_restart(launch):
    job = launch("-n", 2, "--mpi", "--max-restarts", 1, "sh", "-c", WRAPPER)
    variables = notes(job, "variables", 2)[0]
    header = struct.pack("iIQ", -1, 0xFFFFFFFF, 100)
    with contextlib.ExitStack() as stack:
        for first_bytes in [b"", b"GET", header, header + b"native"] * 10:
            stack.enter_context(connect(variables, first_bytes))
        began = time.monotonic()
        assert go(job).finish().out.count("of 2") == 2
        assert time.monotonic() - began < 20, "each connection was waited for in turn"


def test_a_trickle_is_cut_off_but_a_rank_that_is_slow_to_greet_is_not(launch, tmp_path):
    library = preloading(SLOW_TO_GREET, tmp_path / "slow.so")["LD_PRELOAD"]
    job = launch("--mpi", "sh", "-c", f"env >variables; LD_PRELOAD={library} exec {RING} once")
    notes(job, "connected", 1)
    with connect((tmp_path / "variables").read_text(), struct.pack("iIQ", -1, 0, 100_000)) as other:

        def is_cut_off():
            try:
                other.send(b"x")
            except OSError:
                return True
            return False

        job.until(is_cut_off, "the connection to be shut down")
    assert "rank 0 of 1" in go(job).finish().out
    assert job.err == ""
