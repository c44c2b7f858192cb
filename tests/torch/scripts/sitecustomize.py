"""The tests start hundreds of Pythons, and collecting garbage is a third of importing and exiting."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
