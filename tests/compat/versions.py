"""Starting a program under a release or under today's code, and proving which of them ran it."""

import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, ROOT, TORCH_PYTHON, settings

RELEASES = (Path(__file__).parent / "releases.txt").read_text().split()


@dataclass(frozen=True)
class Version:
    """`build` holds the launcher and the library, and `package` is the folder for PYTHONPATH."""

    build: Path
    package: Path

    @staticmethod
    def released(commit):
        sources = ROOT / "build/releases" / commit
        return Version(sources / "build", sources / "runtime/python")

    def environment(self):
        return {
            "PATH": f"{TORCH_PYTHON.parent}:{self.build}/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(self.package),
            "PYTHONDONTWRITEBYTECODE": "1",
        }


TODAY = Version(BUILD, ROOT / "runtime/python")


class Training:
    """One start of a launcher on the run folder `name`. Other keywords are settings."""

    def __init__(self, start, folder, version, name, workers, *command, **values):
        self.version, self.run = version, folder / name
        self._loader_logs = Path(tempfile.mkdtemp(prefix="loader-", dir=folder))
        self._is_python = str(command[0]).endswith(".py")
        # A restart would hide a crash, and would carry on from a rescue that a test wants to keep.
        flags = ["-n", workers, "--run-dir", name, "--max-restarts", 0, *settings(**values)]
        tracing = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(self._loader_logs / "log")}
        self.job = start(
            version.build / "bin/accel-launch",
            *flags,
            *command,
            env={**version.environment(), **tracing},
        )

    def libraries(self):
        """Every libaccel that the dynamic loader has started in any of the job's processes."""
        logs = "".join(path.read_text(errors="replace") for path in self._loader_logs.iterdir())
        return {Path(path).resolve() for path in re.findall(r"calling init: (.*/libaccel.*)", logs)}

    def finish(self, status=0):
        """A release's programs have an rpath to its library. If that won over the launcher's, the
        tests would compare the release with itself."""
        self.job.finish(status)
        assert self.libraries() == {(self.version.build / "lib/libaccel.so.0").resolve()}
        if self._is_python:
            packages = set(re.findall(r"package=(.*)", self.job.out))
            assert packages == {str(self.version.package / "accel")}
        return self

    def saved(self):
        """The newest checkpoint's kind and step."""
        manifest = json.loads((self.run / "checkpoints/latest/manifest.json").read_text())
        return manifest["kind"], manifest["cursor"]["step"]

    def metrics(self):
        return (self.run / "metrics.jsonl").read_bytes()

    def done_lines(self):
        """What the program says of its result: the digest, and for some an evaluation."""
        return set(re.findall(r"done steps=.*", self.job.out))

    def matches(self, reference):
        """Both have finished. The messages and state.safetensors are free to differ."""
        assert reference.saved()[0] == "final" and reference.metrics()
        assert self.saved() == reference.saved()
        assert self.done_lines() == reference.done_lines()
        assert self.metrics().splitlines(True) == reference.metrics().splitlines(True)

    def resumed_from(self):
        """A run that started afresh would reach the right result too."""
        return [int(step) for step in re.findall(r"resuming from step (\d+)", self.job.err)]
