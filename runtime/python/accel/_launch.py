"""Launching a function, as from a notebook. Each worker is a new process that runs this file."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

import cloudpickle

from accel._errors import Error
from accel._native.library import launcher

Result = TypeVar("Result")

_WORKER = "import sys; from accel._launch import _work; _work(sys.argv[1])"


def _work(folder: str) -> None:
    result = cloudpickle.loads(Path(folder, "call").read_bytes())()
    if os.environ.get("RANK", "0") == "0":
        Path(folder, "result").write_bytes(cloudpickle.dumps(result))


def _relay(job: "subprocess.Popen[str]") -> None:
    """A notebook shows only what Python prints. Its interrupt asks the job to save and stop."""
    interrupted = False
    while job.returncode is None:
        try:
            for line in job.stdout or ():
                print(line, end="", flush=True)
            job.wait()
        except KeyboardInterrupt:
            interrupted = True
            job.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt


def launch(
    function: Callable[..., Result],
    args: Sequence[object] = (),
    *,
    workers: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
) -> Result:
    """Runs a function under accel-launch, on each worker of this machine, as from a notebook.

    Args:
        function: What each worker calls. It is sent with cloudpickle, and so is its result.
        args: Its arguments.
        workers: How many workers; by default one for each GPU.
        run_dir: The run folder. Naming the same one again resumes.
        settings: Any other settings, such as `{"training.epochs": 5}`. They count as flags.

    Returns:
        Rank 0's result.

    Raises:
        Error: If the job fails. Its output and summary have been printed.
    """
    program = launcher()
    if not program:
        raise Error("accel-launch is not in PATH; `make install` in accel's sources installs it")
    chosen = {"launch.workers": workers, "launch.run_dir": run_dir, **(settings or {})}
    flags = [f"--set={name}={value}" for name, value in chosen.items() if value is not None]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(cloudpickle.dumps(lambda: function(*args)))
        with subprocess.Popen(
            [program, *flags, sys.executable, "-c", _WORKER, folder],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as job:
            _relay(job)
        if job.returncode != 0:
            raise Error(f"the job ended with status {job.returncode}; its summary is above")
        return cast(Result, cloudpickle.loads(Path(folder, "result").read_bytes()))
