"""However the machines are brought together, train.bin ends with the one-machine weights."""

import os
import re
import signal
import subprocess

import pytest

from cluster.machines import CLUSTER, PLACE, finish_all, places
from e2e.saved_runs import ENDLESS, MISHAP
from harness import CONFIG, LAUNCHER, TRAIN, clean_environment, settings, wait_until

SMALL = [TRAIN, "--samples", 2000, "--hidden", 32]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    command = [str(word) for word in (LAUNCHER, *SMALL)]
    output = subprocess.check_output(command, cwd=folder, env=clean_environment(folder), text=True)
    return re.search(r"digest=(\w+)", output)[1]


def test_rendezvous_in_any_order_with_unequal_workers(cluster, digest):
    early = [cluster.node("n3", 3, "-n", 2, *SMALL), cluster.node("n2", 3, *SMALL)]
    early[0].says(r"waiting for node 0 at n1:\d+: nothing listens there yet")
    first = finish_all([cluster.node("n1", 3, "-n", 2, *SMALL), *early])
    assert "starting 5 workers on 3 machines" in first.err
    assert first.digest == digest


@pytest.mark.parametrize("host", ["10.77.0.1", "[fd77::1]"])
def test_nodes_whose_names_do_not_resolve_join_by_address(cluster, digest, host):
    def nameless(node):
        rename = ["unshare", "--uts", "sh", "-c", f'hostname unknown-{node}; exec "$@"', "-"]
        meeting = ["--nodes", 2, "--rendezvous", f"{host}:{cluster.port}"]
        return cluster.on(node, *rename, LAUNCHER, *meeting, *SMALL)

    assert finish_all([nameless("n1"), nameless("n2")]).digest == digest


def test_two_machines_that_claim_node_0_fail_at_once_naming_both(cluster):
    jobs = [cluster.node(node, 2, "--node-rank", 0, "true") for node in ("n2", "n1")]
    for job in jobs:
        assert "n1 and n2 (10.77.0.2) are both node 0" in job.finish(2).err


@pytest.mark.parametrize("hosts", ["n[1-2]", "./hosts"])
def test_hosts_are_started_through_mpirun(cluster, digest, hosts):
    (cluster.folder / "hosts").write_text("# ours\nn1 slots=4\n\nn2\n")
    job = cluster.head(LAUNCHER, "--hosts", hosts, "-n", 2, *SMALL).finish()
    assert job.err.count("starting 4 workers on 2 machines") == 1
    assert job.digest == digest


def test_hosts_get_the_variables_that_steer_the_job(cluster):
    env = {"PET_NOTE": "a b", "HF_HOME": "/models"}
    # As ssh does, this starts each host's daemon without the caller's variables.
    env["OMPI_MCA_plm_rsh_agent"] = f"env -u PET_NOTE -u HF_HOME {CLUSTER} ssh"
    job = cluster.head(LAUNCHER, "--hosts", "n1,n2", "sh", "-c", "echo $PET_NOTE $HF_HOME", env=env)
    assert places(job) == ["a b /models"] * 2


def test_ctrl_c_reaches_hosts_as_a_stop_that_saves(cluster):
    run = cluster.run
    flags = ["--hosts", "n1,n2", "--run-dir", run.path, *settings(training__steps=ENDLESS)]
    job = cluster.head(LAUNCHER, *flags, MISHAP, "log=1", "trace=1")
    run.await_progress(job, 6)
    job.send(signal.SIGINT)
    assert job.finish(130).err.count("to resume, run") == 1
    run.is_saved_at(run.latest())


def test_a_failure_on_hosts_gives_its_status_and_one_summary(cluster):
    script = "[ $RANK = 1 ] || exec sleep 1000; echo broken >&2; exit 7"
    job = cluster.head(LAUNCHER, "--hosts", "n1,n2", "sh", "-c", script).finish(7)
    assert job.err.count("root cause: rank 1 (n2, ") == 1


@pytest.mark.parametrize(
    ("hosts", "flags"), [("n1,n2", ["-n", 2]), ("n1:2,n2:2", []), ("n2:4", [])]
)
def test_under_mpirun(cluster, digest, hosts, flags):
    job = cluster.head(*MPIRUN, "--host", hosts, LAUNCHER, *flags, *SMALL).finish()
    assert "starting 4 workers" in job.err
    assert job.digest == digest


SHAPES = [
    "-N2 --ntasks-per-node=1 --gres=gpu:2",
    "-N2 --ntasks-per-node=2 --gres=gpu:2",
    "-N2 --ntasks-per-node=2 --gres=gpu:2 --distribution=cyclic",
]


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_srun_needs_no_flags(cluster, digest, shape):
    job = cluster.head("srun", *shape.split(), LAUNCHER, *SMALL).finish()
    assert "starting 4 workers on 2 machines" in job.err
    assert re.search(r"run folder accel-runs/slurm-\d+-\w{16}\n", job.err)
    assert job.digest == digest


@pytest.mark.parametrize("shape", SHAPES)
def test_a_task_per_node_and_a_task_per_gpu_give_the_same_job(cluster, shape):
    job = cluster.head("srun", "-w", "n1,n2", *shape.split(), LAUNCHER, *PLACE)
    assert places(job) == ["n1 0 4 0 2 0", "n1 1 4 1 2 0", "n2 2 4 0 2 1", "n2 3 4 1 2 1"]


def test_srun_with_uneven_tasks_and_its_own_pmix(cluster, digest):
    job = cluster.head("srun", "-N2", "-n3", "--mpi=pmix", LAUNCHER, *SMALL).finish()
    assert "starting 3 workers on 2 machines" in job.err
    assert job.digest == digest


def test_a_bare_batch_script_calls_srun_itself(cluster, digest):
    output = cluster.batch_output(cluster.sbatch("-N2 --gres=gpu:2", LAUNCHER, *SMALL))
    assert "starting 4 workers on 2 machines" in output
    assert f"digest={digest}" in output


def test_salloc_calls_srun_itself(cluster):
    job = cluster.head("salloc", "-w", "n2,n3", LAUNCHER, *PLACE)
    assert places(job) == ["n2 0 2 0 1 0", "n3 1 2 0 1 1"]


def test_a_batch_script_on_one_node_needs_no_step(cluster):
    output = cluster.batch_output(cluster.sbatch("-w n3 --gres=gpu:2", LAUNCHER, *PLACE))
    assert sorted(output.splitlines()) == ["[rank 0] n3 0 2 0 2 0", "[rank 1] n3 1 2 1 2 0"]


def test_two_jobs_on_the_same_nodes_do_not_collide(cluster):
    trainer = [MISHAP, "log=1", "at=boundary:*:3:hold"]
    jobs = [cluster.head("srun", "-w", "n1,n2", LAUNCHER, *trainer) for _ in range(2)]
    folders = {job.says(r"run folder (\S+)")[1] for job in jobs}
    cluster.run.release(3)
    assert len(folders) == 2
    assert {job.finish().digest for job in jobs} == {cluster.run.unbroken().digest}


def test_contradictory_counts_name_the_variables(cluster):
    job = cluster.head("srun", "-N1", "-n2", LAUNCHER, "-n", 3, "true").finish(2)
    assert "launch.workers = 3 (-n) contradicts SLURM_STEP_TASKS_PER_NODE" in job.err
    job = cluster.head("srun", "-N2", LAUNCHER, "--nodes", 3, "true").finish(2)
    assert "cluster.nodes = 3 (--nodes) contradicts SLURM_STEP_NODELIST, which gives 2" in job.err


@pytest.mark.parametrize(
    "text", ["a,b[008-010,12],r[0-1]n[1-2]", "x[9-11]", "x[09-11],y", "gpu-[1,3,5-6].lan[1-2]"]
)
def test_host_lists_expand_as_slurm_does(cluster, text):
    plan = cluster.head(LAUNCHER, "--dry-run", "--hosts", text, "true").finish().out
    theirs = cluster.slurm("scontrol", "show", "hostnames", text).split()
    assert re.search(r"--host (\S+)", plan)[1].split(",") == theirs


def warn_and_await_requeue(cluster, job, name):
    wait_until(lambda: cluster.run.trace_size() > 10, "progress")
    cluster.slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: "Restarts=1" in cluster.slurm("scontrol", "show", "job", job), "a requeue")
    words = r"(?s)step (\d+) is saved.*requeueing Slurm job"
    return int(wait_until(lambda: re.search(words, cluster.text(f"out-{name}")), "its words")[1])


def test_the_warning_signal_saves_and_requeues_and_the_next_start_resumes(cluster):
    trainer = [MISHAP, "log=1", "trace=1", "at=compute:0:1:crawl"]
    job = cluster.sbatch("-N2 --requeue", LAUNCHER, *settings(training__steps=400), *trainer)
    step = warn_and_await_requeue(cluster, job, job)
    wait_until(lambda: cluster.slurm("squeue", "-hj", job, "-o%t") == "PD", "the queue")
    (cluster.folder / f"status-{job}").unlink(missing_ok=True)
    # Not 120 s, and not at once either: credentials from the second of the requeue are revoked.
    cluster.slurm("scontrol", "update", f"job={job}", "StartTime=now+2")
    output = cluster.batch_output(job)
    assert 0 < step < 400
    assert f"resuming from step {step}\n" in output
    assert f"digest={cluster.run.unbroken(training__steps=400).digest}" in output


def test_requeueing_an_array_task_touches_only_that_task(cluster):
    """The last task has the id of the whole array."""
    flags = settings(training__steps=ENDLESS)
    script = f'[ $SLURM_ARRAY_TASK_ID = 3 ] || exec sleep 1000; exec "$@" {MISHAP} trace=1'
    job = cluster.sbatch("--array=2-3 --requeue", "srun", "sh", "-c", script, "-", LAUNCHER, *flags)
    step = warn_and_await_requeue(cluster, f"{job}_3", 3)
    assert list(cluster.folder.glob(f"accel-runs/slurm-{job}_3-*/checkpoints/step-{step}"))
    assert "Restarts=0" in cluster.slurm("scontrol", "show", "job", f"{job}_2")


def test_without_requeueing_the_warning_ends_with_75(cluster):
    run = cluster.run
    flags = settings(slurm__requeue="off", slurm__warning_signal="USR2", training__steps=ENDLESS)
    job = cluster.head(
        "srun", "-N2", LAUNCHER, "--run-dir", run.path, *flags, MISHAP, "log=1", "trace=1"
    )
    run.await_progress(job, 6)
    cluster.slurm("scancel", "--signal=USR2", cluster.slurm("squeue", "-htR", "-o%i"))
    assert "requeueing Slurm job" not in job.finish(75).err
    run.is_saved_at(run.latest())


def test_ctrl_c_reaches_a_job_that_called_srun_itself(cluster):
    run = cluster.run
    flags = ["--run-dir", run.path, *settings(training__steps=ENDLESS)]
    wrapper = ["sh", "-c", 'echo $$ >launcher; exec "$@"', "-"]
    job = cluster.head("salloc", "-N2", *wrapper, LAUNCHER, *flags, MISHAP, "log=1", "trace=1")
    run.await_progress(job, 6)
    os.kill(int(cluster.text("launcher")), signal.SIGINT)
    job.finish(130)
    run.is_saved_at(run.latest())


def test_when_node_0_cannot_start_the_other_tasks_do_not_wait_for_it(cluster):
    holder = cluster.run.start("at=compute:0:1:hold")
    cluster.run.await_hold(holder, 1, 0)
    job = cluster.head("srun", "-N3", LAUNCHER, "--run-dir", cluster.run.path, MISHAP).finish(2)
    assert "is in use by" in job.err


def test_under_srun_a_token_that_is_not_shared_is_named(cluster):
    flags = settings(cluster__token_file=f"/run/node/token-{cluster.port}")
    said = cluster.head("srun", "-N2", LAUNCHER, *flags, "true").finish(2).err
    assert "giving up, since the machines share no token; set ACCEL_TOKEN" in said
    assert "the launcher there has another token" in said


def test_nodes_counts_machines_whatever_the_tasks(cluster):
    job = cluster.head("srun", *SHAPES[1].split(), LAUNCHER, "--nodes", "1:2", *PLACE)
    assert len(places(job)) == 4
    assert len(places(cluster.head("salloc", "-N3", LAUNCHER, "--nodes", 2, *PLACE))) == 2


def test_tasks_that_mpirun_deals_in_turn_know_their_machine(cluster):
    job = cluster.head(*MPIRUN, "--map-by", "node", "--host", "n1:2,n2:2", LAUNCHER, *PLACE)
    assert places(job) == ["n1 0 4 0 2 0", "n1 2 4 1 2 0", "n2 1 4 0 2 1", "n2 3 4 1 2 1"]


def test_what_mpirun_cannot_do_is_said(cluster):
    hosts = [LAUNCHER, "--hosts", "n1,n2"]
    assert "mpirun ends a job" in cluster.head(*hosts, "--nodes", "1:2", "true").finish(2).err
    assert "a second program" in cluster.head(*hosts, "echo", ":", "x").finish(2).err
    no_ssh = {"OMPI_MCA_plm_rsh_agent": "/bin/false"}
    assert "check that ssh reaches" in cluster.head(*hosts, "true", env=no_ssh).finish(1).err
    plan = cluster.head(*hosts, "--dry-run", "true", env={"OMP_NUM_THREADS": "4"}).finish()
    assert "-x OMP_NUM_THREADS" in plan.out


def test_the_wizards_batch_script_trains_and_its_self_test_passes(cluster, digest, tmp_path):
    (tmp_path / "answers").write_text("\n2\n2\n\n\n\n\n\n")
    wizard = cluster.head("sh", "-c", '"$0" -c "my file.ini" <answers', CONFIG).finish()
    assert "2 nodes x 2 GPUs = 4 workers" in wizard.out
    options = ["--output=my output", "--job-name=it's #1"]
    script = cluster.head(CONFIG, "-c", "my file.ini", "sbatch", *options, *SMALL).finish().out
    (tmp_path / "job.sh").write_text(script)
    cluster.slurm("sbatch", "--wait", "job.sh")
    assert "starting 4 workers on 2 machines" in cluster.text("my output")
    assert f"digest={digest}" in cluster.text("my output")
    job = cluster.head("salloc", "-w", "n1,n2", CONFIG, "test").finish()
    assert sorted(re.findall(r"sound, on (\w+)", job.out)) == ["n1", "n2"]
