"""The manual says what the product does."""

import os
import re
import subprocess

import pytest

from e2e.manual import examples, page
from harness import BUILD, ROOT, json_lines, worker

LIBACCEL = [f"-I{ROOT}/runtime/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-laccel"]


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
    command = [compiler, "-Wall", "-Wextra", "-Werror", "fit.c", "-o", "fit", *LIBACCEL]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert launch("-n", 3, "./fit").finish().out == "[rank 0] 49.50\n"


def test_the_example_evaluation_prints_what_is_shown(launch, tmp_path):
    program, evaluation = examples("accel.3", "c")[:2]
    after_loop = "    if (accel_status(run)"
    source = "#include <math.h>\n" + program.replace(after_loop, evaluation + after_loop)
    (tmp_path / "fit.c").write_text(source)
    subprocess.run(["cc", "fit.c", "-o", "fit", *LIBACCEL, "-lm"], cwd=tmp_path, check=True)
    shown = "accel-launch: after step 50: distance = 25\n"
    assert shown in launch("-n", 3, "./fit").finish().err
    assert shown in page("accel.3")


@pytest.mark.parametrize("command", ["config", "ctl"])
def test_every_command_is_in_its_page(start, command):
    listed = re.findall(
        r"(?m)^  ([a-z]+) ", start(BUILD / f"bin/accel-{command}", "-h").finish().out
    )
    assert len(listed) > 6
    assert set(listed) <= set(re.findall(r"\| `(\w+)", page(f"accel-{command}.1")))


def output_of_script(start, script):
    path = f"{BUILD}/bin:{BUILD}/examples:{os.environ['PATH']}"
    return start("sh", "-ec", script, env={"PATH": path}).finish().out


@pytest.mark.heavy
def test_the_shell_example_of_accel_ctl_runs(start):
    (example,) = examples("accel-ctl.1", "sh")
    assert output_of_script(start, example)


@pytest.mark.heavy
def test_the_examples_of_accel_config_that_need_no_input_run(start):
    pattern = r"(?m)^\$ (accel-config -c my.ini (?:set|show|test|sbatch)\b.*)"
    commands = re.findall(pattern, page("accel-config.1"))
    assert len(commands) >= 4
    assert "#SBATCH --time=4:00:00" in output_of_script(start, "\n".join(commands))


def build(folder, name, source):
    """Compiles a program of the porting guide beside the guide's model."""
    (folder / "line.h").write_text(examples("accel-porting.7", "c")[0])
    (folder / f"{name}.c").write_text(source)
    subprocess.run(["cc", f"{name}.c", "-o", name, *LIBACCEL], cwd=folder, check=True)
    return f"./{name}"


def ported(heading=None):
    """The guide's ported trainer, with the change that is shown under `heading`."""
    source = examples("accel-porting.7", "c")[2]
    if heading is None:
        return source
    diff = re.search(rf"(?s)\n# {heading}\n.*?```diff\n(.*?)```", page("accel-porting.7"))[1]
    for hunk in diff.split("@@\n"):
        old, new = ("".join(re.findall(rf"(?m)^[{sign}](.*\n)", hunk)) for sign in "-+")
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def weights_from(launch, program, workers):
    folder = f"{program}-on-{workers}"
    job = launch("-n", workers, "--run-dir", folder, program).finish()
    return (job.folder / folder / "checkpoints/latest/model.safetensors").read_bytes()


@pytest.mark.parametrize("heading", [None, "SHORT LAST MICRO-BATCHES", "YOUR OWN GRADIENT BUFFERS"])
def test_the_ported_trainer_finds_what_the_original_did(launch, start, tmp_path, heading):
    original = start(build(tmp_path, "before", examples("accel-porting.7", "c")[1])).finish().out
    assert f"./before\n{original}" in page("accel-porting.7")
    program = build(tmp_path, "changed", ported(heading))
    unshuffled = launch("-n", 3, "--set", "training.shuffle=off", program).finish().out
    assert float(unshuffled.removeprefix("[rank 0] ")) == pytest.approx(float(original), abs=2e-5)

    expected = weights_from(launch, build(tmp_path, "plain", ported()), 1)
    assert weights_from(launch, program, 1) == expected
    assert weights_from(launch, program, 3) == expected


def test_the_ported_trainer_is_verified(launch, tmp_path):
    job = launch("-n", 2, "--verify", build(tmp_path, "after", ported())).finish()
    verdict = "verified: the same bits up to step 8\n"
    assert verdict in job.out + job.err
    assert verdict in page("accel-porting.7")


@pytest.mark.parametrize(("last", "samples"), [("keep", [40, 40, 13]), ("drop", [40, 40])])
def test_the_ported_trainers_epoch_ends_with_a_short_step(launch, tmp_path, last, samples):
    program = build(tmp_path, "after", ported())
    launch("-n", 3, "--run-dir", "run", "--set", f"training.last_window={last}", program).finish()
    assert [line["samples"] for line in json_lines(tmp_path / "run/metrics.jsonl")] == samples * 5


def test_stale_spare_rows_make_the_result_depend_on_the_workers(launch, tmp_path):
    program = build(tmp_path, "stale", ported().replace("backward(rows,", "backward(ROWS,"))
    assert weights_from(launch, program, 1) != weights_from(launch, program, 3)


def test_a_pinned_setting_may_be_repeated_but_not_changed(launch, tmp_path):
    program = build(tmp_path, "after", ported())
    launch("--set", "training.micro_batch=10", program).finish()
    refusal = launch("--set", "training.micro_batch=20", program).finish(2).err.splitlines()[-1]
    assert "because its buffers have 10 rows" in refusal
    assert f"\n{refusal}\n" in page("accel-porting.7")


def test_a_pinned_global_batch_refuses_accumulation_steps(launch, tmp_path):
    pin = 'accel_pin(run, "training.global_batch", "40", NULL)'
    source = ported().replace('accel_default(run, "training.global_batch", "40")', pin)
    job = launch("--set", "training.accumulation_steps=4", build(tmp_path, "after", source))
    assert "but the program needs training.global_batch = 40; remove" in job.finish(2).err


def test_neither_example_trains_wrongly_under_a_loss_scale(launch, tmp_path):
    scaled = "--set", "training.loss_scale=1024"
    fit = build(tmp_path, "fit", examples("accel.3", "c")[0])
    assert launch("-n", 2, *scaled, fit).finish().out == "[rank 0] 49.50\n"
    refusal = launch(*scaled, build(tmp_path, "after", ported())).finish(2).err
    assert "because it does not scale its gradient" in refusal
