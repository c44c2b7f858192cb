"""Python runs this as it starts, since `accel-launch --managed` puts its folder in PYTHONPATH."""

import importlib
import importlib.util
import os
import sys
import time


def _manage() -> None:
    # A script's own folder is not on the path yet, so this finds an installed package or none.
    manage = importlib.util.find_spec("accel") and getattr(
        importlib.import_module("accel"), "manage", None
    )
    if manage:
        manage()
        return
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(
            f"accel-launch: --managed needs accel's Python package, which {sys.executable} lacks; "
            f"install accel's wheel there, or in accel's sources run: {sys.executable} -m pip "
            "install ./runtime/python",
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)
    # The first rank's exit ends the job, and this one must not end it before that line is out.
    time.sleep(10)
    os._exit(2)


def _run_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own, which this one stands in front of."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if each != here]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


try:
    _run_the_hidden_one()
finally:
    try:
        if os.environ.get("ACCEL_PYTHON_HOOK"):
            _manage()
    except Exception:  # Python would mention it, and run the script unmanaged
        sys.excepthook(*sys.exc_info())
        os._exit(2)
