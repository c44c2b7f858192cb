"""The launcher finds the GPUs, gives each worker its own, and watches their condition."""

import os
import re

import pytest

from e2e.scripted import go, pids, script, summary
from gpu.rig import LIBRARIES, MIRROR
from harness import LAUNCHER, json_lines

PLACE = ["sh", "-c", "echo $ACCEL_DEVICE $CUDA_VISIBLE_DEVICES"]
DRIVER = {**LIBRARIES, "STANDIN_GPUS": "4"}


@pytest.fixture
def with_driver(start):
    """With four cards, all visible. CUDA's 0 to 3 are the driver's 3 to 0."""
    unset = ["env", "-u", "CUDA_VISIBLE_DEVICES", LAUNCHER]
    return lambda *arguments, **env: start(*unset, *arguments, env={**DRIVER, **env})


def report(folder, card, **figures):
    for what, figure in figures.items():
        (folder / "draft").write_text(f"={figure}")
        (folder / "draft").rename(folder / f"gpu-{card}.{what}")


def lines(job):
    return sorted(re.sub(r"\[rank \d\] ", "", job.finish().out).splitlines())


def test_there_is_a_worker_for_each_gpu_that_may_be_used(with_driver, tmp_path):
    assert lines(with_driver(*PLACE)) == ["0", "1", "2", "3"]
    report(tmp_path, 1, status=4)
    report(tmp_path, 2, status=15)
    job = with_driver(*PLACE)
    assert lines(job) == [f"{index} GPU-31f0c5d2-77aa,GPU-01f0c5d2-77aa" for index in (0, 1)]
    assert "indices may have shifted" in with_driver("--gpus", 1, "true").finish(2).err
    assert job.err == "accel-launch: GPU 2 does not answer (GPU is lost), and is left out\n"


@pytest.mark.parametrize("ids", ["3,1", "GPU-11f0c5d2-77aa,GPU-3", "MIG-2,MIG-0"])
@pytest.mark.parametrize("driver", [DRIVER, {}], ids=["driver", "none"])
def test_a_list_gives_a_worker_each_and_stays_unchanged(launch, ids, driver):
    expected = [f"0 {ids}", f"1 {ids}"]
    assert lines(launch("--gpus", ids, *PLACE, env=driver)) == expected
    assert lines(launch(*PLACE, env={**driver, "CUDA_VISIBLE_DEVICES": ids})) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpus 0,4", 'the driver has 4 GPUs, and "4" does not name one'),
        ("--gpus GPU-9", '"GPU-9" does not name one'),
        ("--gpus GPU-", '"GPU-" does not name one'),
        ("--gpus MIG-9", '"MIG-9" does not name one'),
        ("--gpus 3,GPU-0", "GPU GPU-0 is listed twice"),
        (
            "--set env.CUDA_VISIBLE_DEVICES=7",
            'CUDA_VISIBLE_DEVICES: the driver has 4 GPUs, and "7"',
        ),
        ("-n 5", "is more than the 4 visible GPUs"),
    ],
)
def test_what_the_driver_lacks_is_refused(with_driver, flags, words):
    job = with_driver(*flags.split(), "echo", "ran").finish(2)
    assert words in job.err
    assert job.out == ""


def test_a_worker_uses_its_own_gpu_or_its_own_instance(with_driver):
    for ids, used in (("0,1", ["0", "1"]), ("MIG-1,MIG-2", ["0", "0"])):
        job = with_driver("--gpus", ids, MIRROR, "gpu=1").finish()
        assert sorted(re.findall(r"on GPU (\d)", job.out)) == used


def task(local_rank, visible):
    """One of four tasks on a node."""
    step = {"JOB_ID": 5, "STEP_ID": 0, "STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4}
    step |= {"STEP_NODELIST": "a", "LOCALID": local_rank}
    return {**{f"SLURM_{k}": str(v) for k, v in step.items()}, "CUDA_VISIBLE_DEVICES": visible}


@pytest.mark.parametrize(("visible", "device"), [("3", 0), ("0,1,2,3", 3)])
def test_local_rank_3_uses_device_0_only_if_that_is_all_it_sees(launch, visible, device):
    plan = launch("--dry-run", "true", env=task(3, visible)).finish().out
    assert re.search(f" LOCAL_RANK=3 .* ACCEL_DEVICE={device} ", plan)


def test_a_gpu_per_task_draws_a_warning_and_too_few_are_refused(launch):
    assert "NCCL may be slow" in launch("--dry-run", "true", env=task(0, "0")).finish().err
    assert "4 tasks are more than its 2" in launch("true", env=task(0, "0,1")).finish(2).err


@pytest.mark.parametrize(
    "asked",
    [
        {"SLURMD_TRES_BIND": "gpu:per_task:2"},
        {"SLURM_TRES_BIND": "gres/gpu:per_task:2"},
        {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"},
        {"SLURM_GPUS_PER_TASK": "a100:2"},
    ],
)
def test_a_task_has_a_worker_for_each_of_its_gpus(launch, asked):
    def places(visible):
        plan = launch("--dry-run", "true", env=task(3, visible) | asked).finish().out
        return re.findall(r" LOCAL_RANK=(\d) LOCAL_WORLD_SIZE=(\d) .* ACCEL_DEVICE=(\d) ", plan)

    assert places("6,7") == [("0", "2", "0"), ("1", "2", "1")]
    assert places("0,1,2,3,4,5,6,7") == [("6", "8", "6"), ("7", "8", "7")]


def test_more_workers_than_the_tasks_have_gpus_are_refused(launch):
    job = launch("-n", 12, "true", env=task(0, "0,1") | {"SLURM_GPUS_PER_TASK": "2"}).finish(2)
    assert "which gives this machine 4 tasks of up to 2 workers each" in job.err


def test_a_card_that_another_process_fills_draws_a_warning(with_driver, tmp_path):
    report(tmp_path, 3, gib=70)
    assert with_driver("--gpus", "1,2", "true").finish().err == ""
    assert "another process holds 70.0 of GPU 3's 80.0 GiB" in with_driver("true").finish().err


CARD = "the card or its driver is at fault, not the program"


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"celsius": 71, "gib": 12}, "GPU 2 (71 C, 12.0 of 80.0 GiB)"),
        ({"xid": 31}, "Xid 31: that is the program's fault, not the card's"),
        ({"xid": 79}, f"Xid 79: {CARD}"),
        ({"ecc": 7}, f"2 uncorrected ECC errors: {CARD}"),
        ({"status": 15}, f"GPU 2 has fallen off the bus: {CARD}"),
    ],
)
def test_the_summary_tells_a_bad_card_from_a_bad_program(with_driver, figures, words):
    job = with_driver(
        "-n", 2, "--run-dir", "run", *script("ready(); sys.exit(9) if RANK else idle()")
    )
    pids(job, "ready", 2)
    report(job.folder, 2, **figures)
    (line,) = re.findall("rank . used .*", summary(go(job).finish(9)))
    assert line.startswith("rank 1 ")
    assert line.endswith(words)
    (failure,) = [
        event for event in json_lines(job.folder / "run/events.jsonl") if "cause" in event
    ]
    assert failure.get("bad_gpu_of") == (1 if CARD in words else None)


def test_another_machines_bad_card_is_in_the_summary(launch, meeting):
    program = script("ready(); idle() if RANK else sys.exit(9)")
    env = {**DRIVER, "ACCEL_TOKEN": "x" * 16}
    flags = [*meeting.flags(2), "--gpus"]
    jobs = [launch(*flags, rank, "--node-rank", rank, *program, env=env) for rank in (0, 1)]
    pids(jobs[0], "ready", 2)
    report(jobs[0].folder, 2, xid=48)
    assert re.search(f"rank 1 used .*GPU 2 .*Xid 48: {CARD}", summary(go(jobs[0]).finish(9)))


def test_heat_is_told_once_and_a_driver_that_is_stuck_holds_nothing_up(with_driver):
    job = with_driver("-n", 1, *script("ready()"))
    pids(job, "ready", 1)
    report(job.folder, 3, celsius=92, throttled=0x40)
    job.says(r"rank 0's GPU 3 \(92 C, .*slowed down by heat")
    report(job.folder, 3, stuck=1)
    assert len(go(job).finish().err.splitlines()) == 1


def package(number, cpu):
    """In hwloc's XML, with the card on bus number + 1."""
    mask = f"{1 << cpu % 32:#x}" + ",0x0" * (cpu // 32)
    sets = f'cpuset="{mask}" complete_cpuset="{mask}" nodeset="0x1" complete_nodeset="0x1"'
    card = f'pci_busid="0000:0{number + 1}:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"'
    return f"""<object type="Package" os_index="{number}" {sets}>
        <object type="PU" os_index="{cpu}" {sets}/><object type="PCIDev" {card}/></object>"""


def test_workers_are_bound_near_their_gpus_within_the_allowed_cpus(start, tmp_path):
    low, high = sorted(os.sched_getaffinity(0))[:2]
    sets = 'cpuset="0xf...f" complete_cpuset="0xf...f" nodeset="0x1" complete_nodeset="0x1"'
    sets = sets.replace("0xf...f", hex(1 << low | 1 << high))
    (tmp_path / "machine.xml").write_text(f"""<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0"><object type="Machine" os_index="0" {sets}>
        <object type="NUMANode" os_index="0" {sets}/>{package(1, low)}{package(0, high)}
        </object></topology>""")

    def bound(allowed, *flags):
        show = ["sh", "-c", "echo $RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)"]
        command = ["taskset", "-c", allowed, LAUNCHER, "--set", "launch.bind=on", *flags, *show]
        return start(*command, env={**DRIVER, "HWLOC_XMLFILE": "machine.xml"})

    assert lines(bound(f"{low},{high}", "--gpus", "0,1")) == [f"0 {high}", f"1 {low}"]
    assert lines(bound(f"{low},{high}", "-n", 2)) == [f"0 {low}", f"1 {high}"]
    confined = bound(low, "--gpus", "0,1")
    assert lines(confined) == [f"0 {low}", f"1 {low}"]
    assert "local rank 0 is not bound" in confined.err


def test_the_self_test_uses_the_gpus_and_the_status_shows_them(config, with_driver, ctl):
    job = config("test", "--gpus", "0,1,2", env={**DRIVER, "STANDIN_TIMED": "1"}).finish()
    assert sorted(re.findall(r"sound, on .*GPU (\d)", job.out)) == ["0", "1", "2"]
    job = with_driver("--run-dir", "run", "-n", 1, *script("ready()"))
    pids(job, "ready", 1)
    job.until(lambda: "GPU 3 (40 C, 0.0 of 80.0 GiB)" in ctl("status", "run").finish().out)
