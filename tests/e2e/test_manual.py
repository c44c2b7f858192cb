"""The manual says what the product does."""

import os
import re
import subprocess

import pytest

from e2e.manual import examples, page
from harness import BUILD, ROOT, worker


def test_the_settings_reference_is_the_tables(launch):
    assert launch("--help-settings").finish().out in page("accel.ini.5")


def test_the_table_of_large_jobs_is_what_the_runtime_plans(start):
    table = start(worker("sizes")).finish().out
    assert table.count("| 7B |") == 5
    assert table in page("accel-gpu.7")


def test_7b_with_adamw_is_planned_under_64_gb_on_8_gpus_as_the_table_says(start):
    table = start(worker("sizes"), "sharded").finish().out
    assert float(re.search(r"(?m)^\| 8 \| 64 \| 2 \| 28.0 GB .* ([\d.]+) GB \|$", table)[1]) < 64
    assert table in page("accel-sharding.7")


def test_every_flag_is_in_the_manual(launch):
    flags = re.findall(r"(?m)^  (?:-\w,|   ) (--[\w-]+)", launch("--help").finish().out)
    documented = re.findall(r"`(--[\w-]+)", page("accel-launch.1") + page("accel-torchrun.7"))
    assert len(flags) > 30
    assert set(flags) - set(documented) == set()


def test_the_example_file_is_accepted(launch, tmp_path):
    (tmp_path / "accel.ini").write_text(examples("accel.ini.5", "ini")[0])
    plan = launch("--dry-run", "true").finish().out
    assert re.search(r"training.global_batch += 512 +\(accel.ini:7\)", plan)


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_the_example_program_finds_the_mean(launch, tmp_path, compiler):
    (tmp_path / "fit.c").write_text(examples("accel.3", "c")[0])
    paths = [f"-I{ROOT}/runtime/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib"]
    subprocess.run([compiler, "fit.c", "-o", "fit", *paths, "-laccel"], cwd=tmp_path, check=True)
    assert launch("-n", 3, "./fit").finish().out == "[rank 0] 49.50\n"


@pytest.mark.parametrize("command", ["config", "ctl"])
def test_every_command_is_in_its_page(start, command):
    listed = re.findall(
        r"(?m)^  ([a-z]+) ", start(BUILD / f"bin/accel-{command}", "-h").finish().out
    )
    assert len(listed) > 6
    assert set(listed) <= set(re.findall(r"\| `(\w+)", page(f"accel-{command}.1")))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["accel-config.1", "accel-ctl.1"])
def test_the_shell_examples_run(start, name):
    path = f"{BUILD}/bin:{BUILD}/examples:{os.environ['PATH']}"
    (example,) = examples(name, "sh")
    assert start("sh", "-ec", example, env={"PATH": path}).finish().out


def test_the_ported_trainer_finds_what_the_original_did(launch, start, tmp_path):
    paths = [f"-I{ROOT}/runtime/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib"]
    for name, source in zip(("before", "after"), examples("accel-porting.7", "c"), strict=True):
        command = ["cc", "-xc", "-", "-o", name, *paths, "-laccel"]
        subprocess.run(command, cwd=tmp_path, input=source, text=True, check=True)
    original = start("./before").finish().out
    assert launch("-n", 3, "./after").finish().out == f"[rank 0] {original}"
