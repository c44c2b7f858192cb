"""NCCL's library is found where the dynamic linker does not look."""

import shutil

import pytest

from gpu.rig import MIRROR, STANDINS
from harness import BUILD

# The linker's cache may know the real NCCL.
WITHOUT_CACHE = ["ld.so", "--inhibit-cache"]


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("NCCL_HOME", "module/lib"),
        ("NCCL_ROOT", "module/lib64"),
        ("EBROOTNCCL", "module/lib"),
        ("UNUSED", "venv/lib/python3.12/site-packages/nvidia/nccl/lib"),
    ],
)
def test_in_a_module_or_a_wheel(start, rig, tmp_path, variable, folder):
    for part in ("bin", "lib", "libexec"):
        shutil.copytree(BUILD / part, tmp_path / "venv" / part)
    shutil.copytree(STANDINS, tmp_path / "driver")
    (tmp_path / folder).mkdir(parents=True)
    shutil.move(tmp_path / "driver/libnccl.so.2", tmp_path / folder)
    env = {
        "LD_LIBRARY_PATH": f"{tmp_path}/driver",
        "STANDIN_GPUS": "2",
        variable: f"{tmp_path}/module",
    }
    launcher = [tmp_path / "venv/bin/accel-launch", "-n", 2, "--gpus", "0,1"]
    job = start(*launcher, *WITHOUT_CACHE, MIRROR, "gpu=1", env=env).finish()
    assert job.digest == rig.unbroken().digest
