"""mishaps.py SCRIPT ARGUMENTS...: runs an unchanged script, and makes things happen to it.

MISHAPS is a list such as "kill:1:3:forward pause:0:5:update": what, to which rank, in which step
and where. Each happens once in a folder. A pause lasts until the job has been asked to stop.
"""

import os
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accel._native import library
from accel._native.session import Session

OWN = [each.split(":") for each in os.environ.get("MISHAPS", "").split()]
OWN = [each for each in OWN if each[1] == os.environ.get("RANK", "0")]


def reach(place):
    session = Session.current
    if not session or not session.is_open:
        return
    # In the hooks the step counts as done.
    step = session.lib.accel_steps_done(session.handle) + (place in ("forward", "update"))
    for what, rank, when, where in OWN:
        mark = Path(f"{what}-{rank}-{when}-{where}")
        if (int(when), where) != (step, place) or mark.exists():
            continue
        mark.touch()
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        while not session.lib.accel_stop_is_pending(session.handle):
            time.sleep(0.01)


def is_within(function):
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


def before_forward(*_):
    if torch.is_grad_enabled():
        reach("forward")
    elif is_within("evaluation_loop"):
        reach("evaluation")


def save(value, path, *rest, stock=torch.save, **more):
    if str(path).endswith("optimizer.pt"):
        reach("save")
    return stock(value, path, *rest, **more)


def call(session, name, *arguments, stock=Session.call):
    if name == "broadcast_present" and is_within("gathered"):
        reach("gathering")
    return stock(session, name, *arguments)


if os.environ.get("SAVES_AS_WITH_GPUS"):
    library.SAVES_IN_FOREGROUND = 0
if OWN:
    Session.call = call
    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    torch.save = save
if any(where == "update" for *_, where in OWN):  # a sharded run would refuse this hook
    register_optimizer_step_pre_hook(lambda *_: reach("update"))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
