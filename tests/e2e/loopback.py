"""Jobs of several nodes that meet on loopback."""

import contextlib
import socket

from harness import settings

TOKEN = "a-token-that-only-the-tests-know"

# For workers that train on several nodes. Open MPI leaks, from modules that it has unloaded by the
# time that LeakSanitizer could name them.
WITH_OPEN_MPI = "--set=env.LSAN_OPTIONS=detect_leaks=0"


class Meeting:
    def __init__(self, launch):
        self.launch = launch
        self.reservations = contextlib.ExitStack()
        self.port = self.reserve_port()

    def reserve_port(self):
        """Bound but not listening: the launcher may share it, and nothing else is given it."""
        reservation = self.reservations.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]

    def flags(self, nodes, port=None):
        return ["--nodes", nodes, "--rendezvous", f"127.0.0.1:{port or self.port}"]

    def node(self, nodes, *arguments, rank=None, token=TOKEN, port=None, env=None, **values):
        """The keywords that are left over are settings."""
        ranked = [] if rank is None else ["--node-rank", rank]
        flags = [*self.flags(nodes, port), *ranked, *settings(**values)]
        return self.launch(*flags, *arguments, env={"ACCEL_TOKEN": token, **(env or {})})

    def host(self, nodes, *arguments, **options):
        """Node 0, once it listens."""
        job = self.node(nodes, *arguments, rank=0, **options)
        job.until(self.listens, "node 0 to listen")
        return job

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port))

    def listens(self):
        try:
            self.connect().close()
        except ConnectionRefusedError:
            return False
        return True
