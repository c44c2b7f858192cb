"""An interactive shell on a real pseudo-terminal."""

import contextlib
import fcntl
import os
import re
import shlex
import signal
import termios

from harness import LAUNCHER, children_of, wait_until

CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal:
    def __init__(self, start):
        self.fd, device = os.openpty()
        os.set_blocking(self.fd, False)
        self.unread = ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
        environment = {"PS1": "shell> ", "TERM": "dumb", "HISTFILE": ""}
        command = ("bash", "--norc", "--noediting", "-i")
        self.shell = start(*command, env=environment, preexec_fn=self.take_over, **streams)
        os.close(device)
        self.expect("shell> ")

    @staticmethod
    def take_over():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, pattern):
        def search():
            with contextlib.suppress(BlockingIOError):
                self.unread += os.read(self.fd, 1 << 16).decode()
            return re.search(pattern, self.unread)

        found = wait_until(search, repr(pattern))
        self.unread = self.unread[found.end() :]
        return found

    def launch(self, *arguments):
        self.run(LAUNCHER, *arguments)

    def run(self, *words):
        command = shlex.join(str(word) for word in words)
        (self.shell.folder / "job.sh").write_text(f"exec {command}")
        self.type("sh job.sh\n")

    def status(self):
        self.expect("shell> ")
        self.type("echo status=$?\n")
        return int(self.expect(r"status=(\d+)\s")[1])

    def close(self):
        for pid in children_of(self.shell.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os.close(self.fd)
