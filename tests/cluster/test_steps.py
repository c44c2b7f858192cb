"""Slurm steps whose tasks are not one launcher for each machine or GPU."""

import re
import shlex

import pytest

from cluster.machines import PLACE, places
from e2e.saved_runs import MISHAP
from e2e.terminal import Terminal
from harness import LAUNCHER

DEVICES = [
    "sh",
    "-c",
    "echo $RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE device $ACCEL_DEVICE of $CUDA_VISIBLE_DEVICES",
]
ALONE = "with --standalone, each task that starts a launcher has a job of its own"


def test_several_gpus_per_task_are_all_used(cluster):
    job = cluster.head("srun", "-N1", "-n2", "--gpus-per-task=2", LAUNCHER, *DEVICES)
    assert places(job) == [
        "0 0/2 device 0 of 0,1",
        "1 1/2 device 1 of 0,1",
        "2 0/2 device 0 of 2,3",
        "3 1/2 device 1 of 2,3",
    ]
    assert job.err.count("each task sees only its own 2 GPUs") == 1


def test_a_task_that_is_alone_on_its_machine_uses_its_gpus_too(cluster):
    job = cluster.head("srun", "-N2", "-n3", "--gpus-per-task=2", LAUNCHER, *DEVICES)
    assert [line.split()[0] for line in places(job)] == list("012345")


def test_with_one_gpu_per_task_the_warning_says_what_a_script_should_do(cluster):
    job = cluster.head("srun", "-N1", "-n2", "--gpus-per-task=1", LAUNCHER, *DEVICES)
    assert places(job) == ["0 0/2 device 0 of 0", "1 1/2 device 0 of 1"]
    assert re.search(r"set_device\(LOCAL_RANK\) fails .* --gpus-per-node.* ACCEL_DEVICE", job.err)


def test_tasks_that_share_more_gpus_are_told_how_to_use_them(cluster):
    srun = ["srun", "-N1", "-n2", "--gres=gpu:4", LAUNCHER]
    assert "leaves GPUs idle; -n 4 would use them" in cluster.head(*srun, "true").finish().err
    job = cluster.head(*srun, "-n", 4, *DEVICES)
    assert places(job) == [f"{rank} {rank}/4 device {rank} of 0,1,2,3" for rank in range(4)]
    assert "idle" not in job.err


def test_standalone_makes_each_machine_a_job(cluster):
    job = cluster.head("srun", "-w", "n1,n2", LAUNCHER, "--standalone", "-n", 2, *PLACE)
    assert places(job) == [f"{node} {rank} 2 {rank} 2 0" for node in ("n1", "n2") for rank in "01"]
    assert job.err.count(ALONE) == 1


def test_the_standalone_jobs_of_one_step_have_a_run_folder_each(cluster):
    job = cluster.head("srun", "-w", "n1,n2", LAUNCHER, "--standalone", "--cpu", MISHAP).finish()
    assert len(set(re.findall(r"run folder (\S+)", job.err))) == 2


def test_a_step_that_is_started_from_the_shell_of_srun_pty_is_one_job(cluster):
    """`timeout` makes a process group, as that shell does."""
    script = ["sh", "-c", 'timeout 1000 "$@"; exit', "-", LAUNCHER, *PLACE]
    job = cluster.head("srun", "-wn1", "-n2", *script, env={"SLURM_PTY_PORT": "1234"})
    assert places(job) == ["n1 0 2 0 2 0", "n1 1 2 1 2 0"]


def test_standalone_does_not_wait_for_tasks_that_start_no_launcher(cluster):
    script = ["sh", "-c", '[ $SLURM_PROCID = 1 ] || "$@"; exit', "-"]
    job = cluster.head("srun", "-wn1", "-n2", *script, LAUNCHER, "--standalone", "-n", 3, *PLACE)
    assert places(job) == [f"n1 {rank} 3 {rank} 3 0" for rank in "012"]


def test_launchers_that_srun_starts_on_one_machine_stay_one_job_with_standalone(cluster):
    job = cluster.head("srun", "-wn1", "-n2", LAUNCHER, "--standalone", *PLACE)
    assert places(job) == ["n1 0 2 0 2 0", "n1 1 2 1 2 0"]
    assert ALONE not in job.err


@pytest.fixture
def shell(cluster):
    terminal = Terminal(cluster.head)
    yield terminal
    terminal.close()
    cluster.slurm("scancel", "--quiet", "--name=pty")


def line(*words):
    return shlex.join(str(word) for word in words) + "\n"


@pytest.mark.parametrize(
    ("step", "flags", "expected"),
    [
        ("-wn1 -n2", ["-n", 3], [f"n1 {rank} 3 {rank} 3 0" for rank in "012"]),
        ("-wn1,n2 -n2", [], ["n1 0 2 0 1 0", "n2 1 2 0 1 1"]),
    ],
    ids=["one machine", "two machines"],
)
def test_in_the_shell_of_srun_pty_no_launcher_waits_for_other_tasks(shell, step, flags, expected):
    shell.type(f"PS1='task> ' srun -Jpty {step} --pty bash --norc --noediting\n")
    shell.expect(r"task> (?!')")
    shell.type(line(LAUNCHER, *flags, *PLACE))
    assert sorted(re.findall(r"\] (n\d[ \d]*)", shell.expect("(?s)(.*)task> ")[1])) == expected


def test_the_tasks_of_srun_pty_that_run_a_script_are_one_job(shell):
    script = ["sh", "-c", '"$@"; exit', "-", LAUNCHER, *PLACE]
    shell.type(line("srun", "-Jpty", "-wn1", "-n2", "--pty", *script))
    assert shell.expect(r"n1 0 (\d) 0")[1] == "2"
