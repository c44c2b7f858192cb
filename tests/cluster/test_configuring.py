"""accel-config's test and batch script, and a requeued job's folder, under real Slurm."""

import re

import pytest

from e2e.saved_runs import ENDLESS, MISHAP
from gpu.rig import LIBRARIES, MIRROR
from harness import CONFIG, LAUNCHER, wait_until

PASSED = "their sums are right"
DRIVER = {**LIBRARIES, "STANDIN_GPUS": "4", "STANDIN_TIMED": "1"}


def verdicts(job):
    return re.findall(r"(?m)^(\w+), on (\w+)'s (CPU|GPU \d)", job.out)


def test_a_file_for_64_nodes_is_not_called_sound(cluster):
    (cluster.folder / "accel.ini").write_text("[slurm]\nnodes = 64\ngpus_per_node = 8\n")
    outside = cluster.head(CONFIG, "test").finish()
    assert "NOT CHECKED: the 64 nodes of 8 GPUs" in outside.out
    inside = cluster.head("salloc", "-w", "n2", CONFIG, "test").finish()
    assert verdicts(inside) == [("ran", "n2", "CPU")]
    assert "NOT CHECKED: 63 of the 64 nodes" in inside.out
    assert "NOT CHECKED: 8 of the 8 GPUs that n2 should have" in inside.out
    assert not re.search(f"sound|{PASSED}", outside.out + inside.out)


def test_it_covers_an_allocations_spares_and_a_list_of_hosts(cluster):
    (cluster.folder / "accel.ini").write_text("[slurm]\nspares = 1\n[cluster]\nnodes = 2\n")
    (cluster.folder / "hosts.ini").write_text("[cluster]\nhosts = n[1-3]\n")
    commands = (["salloc", "-N3", CONFIG], [CONFIG, "-c", "hosts.ini"])
    for job in [cluster.head(*command, "test") for command in commands]:
        assert verdicts(job.finish()) == [("sound", node, "CPU") for node in ("n1", "n2", "n3")]
        assert PASSED in job.out


@pytest.mark.skipif(not MIRROR.exists(), reason="needs the CUDA toolkit")
def test_it_names_the_node_and_the_card_that_is_wrong_or_slow(cluster):
    command = ["salloc", "-w", "n1,n2", "--gres=gpu:2", CONFIG, "test"]
    job = cluster.head(*command, env={**DRIVER, "STANDIN_WRONG": " 2 "}).finish(1)
    assert verdicts(job) == [("wrong", "n2", "GPU 0")]
    job = cluster.head(*command, env={**DRIVER, "STANDIN_SLOW": " 3 "}).finish(1)
    assert [verdict for verdict, *_ in verdicts(job)] == ["sound"] * 3 + ["slow"]
    assert verdicts(job)[3] == ("slow", "n2", "GPU 1")


def test_editing_the_file_while_a_requeued_job_waits_resumes(cluster):
    file = cluster.folder / "accel.ini"
    file.write_text(f"[checkpoint]\nkeep = 2\n[training]\nsteps = {ENDLESS}\n")
    job = cluster.sbatch("-N2 --requeue", LAUNCHER, MISHAP, "trace=1")
    wait_until(lambda: cluster.run.trace_size() > 10, "progress")
    cluster.slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: cluster.slurm("squeue", "-hj", job, "-o%t") == "PD", "the queue")
    step = int(re.search(r"step (\d+) is saved", cluster.text(f"out-{job}"))[1])
    file.write_text(f"[checkpoint]\nkeep = 5\n[training]\nsteps = {step + 5}\n")
    (cluster.folder / f"status-{job}").unlink(missing_ok=True)
    # Credentials from the second of the requeue are revoked, so it cannot start at once.
    cluster.slurm("scontrol", "update", f"job={job}", "StartTime=now+2")
    assert f"resuming from step {step}\n" in cluster.batch_output(job)


def test_submitting_a_script_again_resumes_each_task_of_its_array(cluster):
    file = cluster.folder / "accel.ini"
    file.write_text("[slurm]\npartition = all\ntime = 1-0:30\n")
    options = ["--array=1-2", "--output=out-%a"]
    script = cluster.head(CONFIG, "sbatch", *options, MISHAP).finish().out
    (cluster.folder / "again.sh").write_text(script)
    for steps, words in [(3, "done steps=3 "), (6, "resuming from step 3\n")]:
        file.write_text(f"[training]\nsteps = {steps}\n")
        cluster.submitted.append(cluster.slurm("sbatch", "--parsable", "again.sh"))
        wait_until(lambda: not cluster.slurm("squeue", "-hj", cluster.submitted[-1]), "its end")
        assert all(cluster.text(f"out-{task}").count(words) == 1 for task in (1, 2))


def test_a_time_limit_is_accepted_where_sbatch_accepts_it(cluster):
    sound = "5 1:2 1:2:3 1- 1-2 1-2:3 1-2:3:4 99:99:99 unlimited INFINITE -1"
    for text in f"{sound} 4h 1.5 1: :1 1::2 1:2:3:4 1-2-3 1:2-3 1-:2 +5 inf".split():
        theirs = cluster.head("sbatch", "--test-only", f"--time={text}", "--wrap=true")
        ours = cluster.head(CONFIG, "set", "slurm.time", text)
        assert (ours.finish(None).status == 0) == (theirs.finish(None).status == 0), text
