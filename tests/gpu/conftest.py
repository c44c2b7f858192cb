import pytest

from gpu.rig import LIBRARIES, Rig


@pytest.fixture
def rig(launch, tmp_path):
    return Rig(launch, tmp_path)


@pytest.fixture
def machines(meeting, rig):
    """machines(counts, *command) starts a launcher for each count of GPUs."""

    def start(counts, *command, env=None, **values):
        variables = {**LIBRARIES, "STANDIN_GPUS": "4"}
        jobs = []
        for rank, count in enumerate(counts):
            gpus = ",".join(map(str, range(count)))
            flags = ["--run-dir", rig.path, "--gpus", gpus, *command]
            options = {"rank": rank, "env": {**variables, **(env or {}).get(rank, {})}, **values}
            jobs.append(meeting.node(len(counts), *flags, **options))
        return jobs

    return start
