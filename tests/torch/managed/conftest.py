import json
import os
import textwrap

import pytest

from harness import LAUNCHER, ROOT, TORCH_PYTHON, settings

SCRIPTS = ROOT / "tests/torch/managed/scripts"
TIMES = ("runtime", "_per_second", "preparation_time")


class Managed:
    """Starts scripts with the Hugging Face libraries at one end of the supported versions."""

    def __init__(self, start, activated, folder, end):
        self._start, self.folder, self.end = start, folder, end
        self.python = TORCH_PYTHON.parent.parent / end / "bin/python"
        self.env = {
            **activated,
            "PATH": f"{self.python.parent}:{activated['PATH']}",
            "PYTHONPATH": f"{activated['PYTHONPATH']}:{SCRIPTS}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
            # So that mishaps meet saves in the background too, which on the CPU they never would.
            "SAVES_AS_WITH_GPUS": "1" * (end == "oldest"),
        }

    def script(self, source):
        """One of scripts/, by its name, or a program's text."""
        if source.endswith(".py"):
            return SCRIPTS / source
        path = self.folder / f"program{len(list(self.folder.glob('program*')))}.py"
        path.write_text(textwrap.dedent(source))
        return path

    def __call__(
        self, source, *arguments, n=2, name="run", mishaps="", env=None, flags=(), **values
    ):
        """The job works in the folder `name`. The keywords that are left over are settings."""
        (self.folder / name).mkdir(exist_ok=True)
        flags = [
            *flags,
            "-n",
            n,
            "--run-dir",
            "run",
            *settings(**{"launch__managed": "on", **values}),
        ]
        program = [*[SCRIPTS / "mishaps.py"] * bool(mishaps), self.script(source), *arguments]
        env = {**self.env, "MISHAPS": mishaps, **(env or {})}
        return self._start(LAUNCHER, *flags, *program, env=env, cwd=self.folder / name)

    def stock(self, source, *arguments, name="stock"):
        """One process, without accel."""
        (self.folder / name).mkdir(exist_ok=True)
        env = {**self.env, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.fspath(SCRIPTS)}
        return self._start(
            self.python, self.script(source), *arguments, env=env, cwd=self.folder / name
        )

    def history(self, name, file="out/history.json"):
        """Trainer's logs, without the figures that are times."""
        logs = json.loads((self.folder / name / file).read_text())
        return [
            {key: value for key, value in entry.items() if not key.endswith(TIMES)}
            for entry in (logs["log_history"] if isinstance(logs, dict) else logs)
        ]


@pytest.fixture
def managed(start, activated, tmp_path):
    return Managed(start, activated, tmp_path, "newest")


@pytest.fixture(params=["oldest", "newest"])
def either(request, start, activated, tmp_path):
    """Like `managed`, at each end in turn."""
    return Managed(start, activated, tmp_path, request.param)
