"""The preloaded runtime, in programs that never call it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, ROOT, settings, worker


def test_injection_line_buffers_and_starts_no_thread_and_opens_nothing(launch):
    job = launch(worker("bystander"), "hang")
    job.says("hello\n")
    process = Path(f"/proc/{job.workers()[0]}")
    assert "libaccel.so" in (process / "maps").read_text()
    assert len(os.listdir(process / "task")) == 1
    assert sorted(os.listdir(process / "fd")) == ["0", "1", "2"]


def test_a_stdout_that_the_program_redirects_keeps_its_buffering(launch):
    job = launch("sh", "-c", '"$0" crash | cat', worker("bystander")).finish(0)
    assert job.out == ""


def test_injection_can_be_turned_off(launch):
    job = launch(*settings(launch__inject="off"), "cat", "/proc/self/maps").finish(0)
    assert "libaccel.so" not in job.out


def test_the_user_s_own_preload_stays_first(launch):
    job = launch(*settings(env__LD_PRELOAD="libm.so.6"), "printenv", "LD_PRELOAD").finish(0)
    assert job.out.startswith("libm.so.6:")


@pytest.mark.parametrize("name", ["my tools", "a:b"])
def test_injection_works_from_a_folder_that_ld_preload_cannot_name(start, tmp_path, name):
    for part in ("bin", "lib", "libexec"):
        shutil.copytree(BUILD / part, tmp_path / name / part)
    job = start(tmp_path / name / "bin/accel-launch", worker("bystander"), "crash").finish(139)
    assert job.out == "hello\n"
    assert "touch_forbidden_page at" in job.err


def test_managed_is_refused_where_pythons_hook_is_not_installed(start, tmp_path):
    for part in ("bin", "lib"):
        shutil.copytree(BUILD / part, tmp_path / part)
    job = start(tmp_path / "bin/accel-launch", "--managed", "touch", "ran").finish(2)
    assert "libexec/accel/python/sitecustomize.py: No such file or directory; install" in job.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("flag", ["-static", "-fsanitize=address"])
def test_static_and_sanitized_programs_run(launch, tmp_path, flag):
    source = ROOT / "tests/workers/bystander.c"
    subprocess.run(["cc", flag, source, "-o", tmp_path / "program"], check=True)
    job = launch("-n", 2, "./program").finish(0)
    assert sorted(job.out.splitlines()) == ["[rank 0] hello", "[rank 1] hello"]
    assert job.err == ""
