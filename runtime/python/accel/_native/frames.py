"""Lets `accel-ctl stacks` see this process's Python frames. launcher/stack/python.c reads them."""

import faulthandler
import functools
import os
import signal

_SIGNAL = signal.SIGRTMIN + 11


@functools.cache
def offer_frames() -> None:
    """faulthandler needs no interpreter lock, so it also answers from inside a native call."""
    if os.environ.get("ACCEL_LINK") and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
        file = os.memfd_create(f"accel-python-frames-{_SIGNAL:d}")
        faulthandler.register(_SIGNAL, file, all_threads=False)
