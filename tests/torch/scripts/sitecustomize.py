"""The tests start hundreds of Pythons, and a third of importing and exiting goes on garbage."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
