import json
import os
import textwrap

import pytest

from e2e.saved_runs import RESTARTS, digests, replaced, resumes
from harness import BUILD, LAUNCHER, ROOT, TORCH_PYTHON, settings

ENVIRONMENT = {
    "PATH": f"{TORCH_PYTHON.parent}:{BUILD}/bin:{os.environ['PATH']}",
    "PYTHONPATH": f"{ROOT}/runtime/python:{ROOT}/tests/torch/scripts",
    "PYTHONDONTWRITEBYTECODE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture
def python(start, tmp_path):
    """Runs a program's text, with all of scripts/toys.py at hand. n=0 is without the launcher."""

    def run_text(text, n=0, folder="run", env=None, flags=(), **values):
        path = tmp_path / f"program{len(list(tmp_path.glob('program*')))}.py"
        path.write_text(f"from toys import *\n{textwrap.dedent(text)}")
        if n == 0:
            return start(
                TORCH_PYTHON, path, env={**ENVIRONMENT, "OMP_NUM_THREADS": "1", **(env or {})}
            )
        flags = [*flags, "-n", n, "--run-dir", folder, *settings(**values)]
        return start(LAUNCHER, *flags, path, env={**ENVIRONMENT, **(env or {})})

    return run_text


@pytest.fixture
def keeps_the_promise(python, tmp_path):
    """Checks that a program gives one digest and one metrics.jsonl alone, and on three workers
    with kills and audits. The program has KILLS, the steps at which to die, and LOADERS. They hit
    rank 0, whose replacement has to go on from that very step. With `restarts` all resume."""

    def check(text, kills, loaders=0, restarts=False):
        text = textwrap.dedent(text)
        alone = python(f"KILLS, LOADERS = [], 0\n{text}", n=1, folder="alone")
        how = RESTARTS if restarts else {"env": {"VICTIM": "0"}}
        how = {**how, "training__audit_every": 3}
        job = python(f"KILLS, LOADERS = {kills}, {loaders}\n{text}", n=3, **how)
        assert len(digests(alone)) == 1
        assert digests(job) == digests(alone)
        assert len(resumes(job) if restarts else replaced(job)) == len(kills), job.err
        lines = [(tmp_path / f"{name}/metrics.jsonl").read_text() for name in ("run", "alone")]
        assert lines[0] == lines[1]
        return job

    return check


@pytest.fixture
def activated():
    return ENVIRONMENT


@pytest.fixture
def tensorboard(start):
    """tensorboard() gives tag -> [[step, value], ...] of the folder "run"."""
    reader = ROOT / "tests/torch/scripts/read_tensorboard.py"
    return lambda: json.loads(start(TORCH_PYTHON, reader).finish().out)
