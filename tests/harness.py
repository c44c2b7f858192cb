"""Running the real programs from tests: start, watch, signal, and always clean up."""

import contextlib
import glob
import io
import json
import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("BUILD", "build")
LAUNCHER = BUILD / "bin/accel-launch"
CONFIG = BUILD / "bin/accel-config"
CTL = BUILD / "bin/accel-ctl"
TRAIN = BUILD / "examples/train.bin"
LM = BUILD / "examples/lm.bin"
TORCH_PYTHON = ROOT / os.environ.get("TORCH_ENV", "build/torch-env") / "bin/python"

# Only a backstop, for a test that has already failed.
PATIENCE_S = 180

# A failure's report shows this much of the start of a long output, and of its end.
HEAD_BYTES, TAIL_BYTES = 2000, 4000

# The one reason for which a test may be skipped in CI.
NEEDS_GPU = "needs a real GPU: make test-gpu"

# With this, `make test-verify` adds the verifications that do not fit into CI.
VERIFIES_IN_FULL = bool(os.environ.get("VERIFIES_IN_FULL"))

ALARM = re.compile(
    rb'(" differs (from that of|between (its owners|ranks))|replicas (that )?differ|audit of step'
    rb"|differs from the first time|data set differs|data set's fingerprint was).*"
)


def worker(name):
    """The program built from tests/workers/NAME.c."""
    return BUILD / "tests" / name


def preloading(source, library):
    """Compiles C source to `library`, and gives the environment that puts it in front of libc."""
    command = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    # ASan otherwise insists on being the first library.
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}


def settings(**values):
    """Flags from keywords: training__seed=3 gives --set training.seed=3."""
    return [
        word
        for key, value in values.items()
        for word in ("--set", f"{key.replace('__', '.')}={value}")
    ]


def wait_until(condition, what="a condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)
    return value


def found(folder, pattern):
    """Like Path.glob, which however raises if a running job removes a folder while it looks."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder, include_hidden=True)]


def json_lines(path):
    """The whole lines so far; none if the file does not exist yet."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def process_state(pid):
    """The letter from /proc, or X if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except OSError:
        return "X"


def is_alive(pid):
    return process_state(pid) not in "ZX"


def children_of(pid):
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return []


def variables_of(pid):
    """Its environment, or None if it is gone. An exec hides that for a moment, and cuts a reading
    short that takes several calls."""
    with contextlib.suppress(OSError):
        while is_alive(pid):
            with Path(f"/proc/{pid}/environ").open("rb", 0) as file:
                if variables := file.read(1 << 22):
                    return variables
    return None


def workers_of(launcher):
    """Rank -> pid of the workers that the launcher of this pid runs now."""
    pids = {}
    for keeper in children_of(launcher):
        for pid in children_of(keeper):
            # Orphans that the keeper has adopted come after the workers.
            if found := re.search(rb"(?:^|\0)RANK=(\d+)", variables_of(pid) or b""):
                pids.setdefault(int(found[1]), pid)
    return pids


def clean_environment(folder):
    """The caller's, without anything that would steer the launcher."""
    steering = (
        "ACCEL",
        "SLURM_",
        "OMPI_",
        "PMIX_",
        "MASTER_",
        "PET_",
        "TORCHELASTIC_",
        "OMP_NUM",
        "CUDA_VISIBLE",
    )
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(steering)
    }
    # Accelerate's default file lies in HF_HOME, beside the models that are worth keeping.
    hub = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")) / "hub"
    return {
        "HF_HUB_CACHE": str(hub),
        **environment,
        "HF_HOME": str(folder / "huggingface"),
        "XDG_CONFIG_HOME": str(folder / "xdg"),
        "CUDA_VISIBLE_DEVICES": "",
    }


def excerpt(file):
    """The text of a binary file, without its middle if it is long. Some hold gigabytes."""
    left_out = file.seek(0, os.SEEK_END) - HEAD_BYTES - TAIL_BYTES
    file.seek(0)
    text = file.read(HEAD_BYTES)
    if left_out > 0:
        file.seek(left_out, os.SEEK_CUR)
        text += f"\n[{left_out} bytes left out]\n".encode()
    return (text + file.read(TAIL_BYTES)).decode(errors="replace").removesuffix("\n")


class Job:
    """A command that runs in `folder`, in a session of its own, with its output in files."""

    def __init__(self, command, folder, capture, env=None, **popen):
        self.folder = folder
        self._out, self._err = capture.with_suffix(".out"), capture.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": folder}
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env={**clean_environment(folder), **(env or {})},
                **{"start_new_session": True, **defaults, **popen},
            )
        self.pid = self.process.pid

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def digest(self):
        """From the trainer's `done` line."""
        found = re.search(r"done steps=.*digest=(\w+)", self.out)
        assert found, f"no done line:\n{self.out}\n{self.err}"
        return found[1]

    def alarm(self):
        """The first line in which one of the checks of the promise has found something."""
        with self._err.open("rb") as err:
            found = ALARM.search(err.read(1 << 20))
        return found and found[0].decode(errors="replace")

    def describe(self):
        """Its command, status and output so far, for the report of a test that has failed."""
        command = io.BytesIO(os.fsencode(shlex.join(self.process.args)))
        status = "still running" if self.running() else self.process.returncode
        with self._out.open("rb") as out, self._err.open("rb") as err:
            return (
                f"command: {excerpt(command)}\nstatus: {status}\n"
                f"stdout:\n{excerpt(out)}\nstderr:\n{excerpt(err)}"
            )

    def running(self):
        return self.process.poll() is None

    def until(self, condition, what="a condition"):
        """Waits for the condition, and fails at once if the job ends without it."""

        def look():
            ended = not self.running()  # first, so that its last words are still seen
            value = condition()
            assert value or not ended, f"the job ended before {what}:\n{self.out}\n{self.err}"
            return value

        return wait_until(look, what)

    def says(self, pattern):
        """Waits for a regular expression on stdout or stderr, and returns the match."""
        return self.until(lambda: re.search(pattern, self.out + self.err), repr(pattern))

    def workers(self):
        return workers_of(self.pid)

    def send(self, number):
        self.process.send_signal(number)

    def finish(self, status=0):
        """Waits for the end, and checks the status unless that is None."""
        self.status = self.process.wait(PATIENCE_S)
        assert status in (None, self.status), (
            f"status {self.status}, not {status}:\n{self.out}\n{self.err}"
        )
        return self

    def kill(self):
        self.send(signal.SIGKILL)
        self.process.wait()
