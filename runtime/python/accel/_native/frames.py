"""Lets `accel-ctl stacks` see this process's Python frames.

launcher/commands/stack/python.c reads them.
"""

import ctypes
import faulthandler
import functools
import os
import signal

_SIGNAL = signal.SIGRTMIN + 11
_CLOSE_ON_EXEC = 1


@functools.cache
def offer_frames() -> None:
    """faulthandler needs no interpreter lock, so it also answers from inside a native call."""
    if os.environ.get("ACCEL_LINK") and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
        # Through libc, since conda-forge's Python has no os.memfd_create.
        file = ctypes.CDLL(None).memfd_create(b"accel-python-frames-%d" % _SIGNAL, _CLOSE_ON_EXEC)
        faulthandler.register(_SIGNAL, file, all_threads=False)
