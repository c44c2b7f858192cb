"""Workers get what the real torchrun and `accelerate launch` give them, with few exceptions."""

import json
import re
import socket
import textwrap

import pytest

from e2e.loopback import TOKEN
from e2e.scripted import summary
from harness import BUILD, CONFIG, LAUNCHER, TORCH_PYTHON

ENVIRONMENTS = TORCH_PYTHON.parent.parent
DUMP = ["--no_python", "sh", "-c", 'env -0 >"$0.${RANK:-alone}"']

# Ours alone, and what accel-torchrun(7) lists as different.
OURS = {"ACCEL_LINK", "ACCEL_OUTPUT", "ACCEL_NETWORK", "LD_PRELOAD", "ASAN_OPTIONS"}
OURS |= {"PYTHONUNBUFFERED", "PYTHONFAULTHANDLER", "ACCELERATE_USE_CPU", "ACCELERATE_TORCH_DEVICE"}
# Both set these, each to a value of its own.
CHOSEN = {"MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}
# torchrun's note to itself, and a default that PyTorch notes in whichever process imports Dynamo.
THEIRS = {"TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHINDUCTOR_CACHE_DIR"}

DDP = """
    compute_environment: LOCAL_MACHINE
    distributed_type: MULTI_GPU
    num_processes: 3
    mixed_precision: fp16
    debug: true
    dynamo_config: {dynamo_backend: INDUCTOR, dynamo_use_fullgraph: true}
"""
FSDP = """
    distributed_type: FSDP
    num_processes: 8
    mixed_precision: bf16
    fsdp_config:
      fsdp_version: 2
      fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
      fsdp_transformer_layer_cls_to_wrap: GPT2Block
      fsdp_offload_params: false
      fsdp_state_dict_type: SHARDED_STATE_DICT
    parallelism_config: {parallelism_config_dp_shard_size: 2}
"""
DEEPSPEED = """
    distributed_type: DEEPSPEED
    num_processes: 2
    mixed_precision: bf16
    deepspeed_config:
      zero_stage: 3
      offload_optimizer_device: cpu
      gradient_accumulation_steps: 4
      zero3_init_flag: true
"""


def environments(folder, name):
    return {
        path.suffix[1:]: dict(pair.split("=", 1) for pair in path.read_text().split("\0")[:-1])
        for path in folder.glob(f"{name}.*")
    }


def compare(folder, also_ours=frozenset()):
    """Returns our workers' environments, by rank."""
    ours, theirs = environments(folder, "ours"), environments(folder, "theirs")
    assert ours.keys() == theirs.keys()
    for rank, our in ours.items():
        their = theirs[rank]
        chosen = CHOSEN - also_ours
        assert chosen & our.keys() == chosen & their.keys()
        # Accelerate repeats each name in capitals.
        repeated = {name.upper() for name in their if name != name.upper()} - our.keys()
        names = (our.keys() | their.keys()) - OURS - CHOSEN - THEIRS - also_ours - repeated
        assert {name: our.get(name) for name in names} == {name: their.get(name) for name in names}
    return ours


@pytest.fixture
def both(start, activated, tmp_path):
    """Runs one command line under the two launchers, with one end of Accelerate's versions."""

    def run(text, *flags, end="newest", more_path=""):
        (tmp_path / "job.yaml").write_text(textwrap.dedent(text))
        folder = ENVIRONMENTS / end / "bin"
        env = {**activated, "PATH": f"{folder}:{activated['PATH']}"}
        env["PYTHONPATH"] += more_path
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        line = [*["--config_file", "job.yaml"] * bool(text), *flags]
        theirs = [folder / "accelerate", "launch", "--main_process_port", port]
        jobs = [start(*theirs, *line, *DUMP, "theirs", env=env)]
        jobs += [start(LAUNCHER, *line, *DUMP, "ours", env=env)]
        return [job.finish() for job in jobs][1]

    return run


def test_a_ddp_file(both, tmp_path):
    job = both(DDP, end="oldest")
    ours = compare(tmp_path)
    assert sorted(ours) == ["0", "1", "2"]
    assert ours["2"]["ACCELERATE_DYNAMO_BACKEND"] == "INDUCTOR"
    assert "job.yaml asks for GPUs, but none is visible" in job.err


@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_an_fsdp_file_with_flags_that_override_it(both, tmp_path, end):
    flags = ["--num_processes", 2, "--fsdp-offload-params", "true", "--mixed_precision=no"]
    both(FSDP, *flags, "--dynamo_use_dynamic", end=end)
    ours = compare(tmp_path)
    assert sorted(ours) == ["0", "1"]
    assert ours["1"]["FSDP_TRANSFORMER_CLS_TO_WRAP"] == "GPT2Block"
    assert (ours["1"]["FSDP_OFFLOAD_PARAMS"], ours["1"]["FSDP_VERSION"]) == ("true", "2")


def test_a_deepspeed_file_with_a_flag_that_overrides_it(both, tmp_path):
    both(DEEPSPEED, "--gradient_accumulation_steps", 8, more_path=f":{ENVIRONMENTS}/deepspeed")
    ours = compare(tmp_path)
    assert sorted(ours) == ["0", "1"]
    assert ours["0"]["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
    assert ours["0"]["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] == "8"


def test_a_file_for_one_process(both, tmp_path):
    job = both("distributed_type: 'NO'\nmixed_precision: bf16", "--num_processes", 4)
    harmless = {"TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"}
    harmless |= {"TORCHELASTIC_USE_AGENT_STORE", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
    # Accelerate names a master for the four processes that it then does not start.
    assert list(compare(tmp_path, harmless | {"MASTER_ADDR", "MASTER_PORT"})) == ["alone"]
    assert "starting 1 process, not 4" in job.err


def test_pet_variables(start, activated, meeting, tmp_path):
    shape = {"NNODES": 2, "NPROC_PER_NODE": 2, "MASTER_ADDR": "127.0.0.1", "NO_PYTHON": 1}
    shape |= {"MASTER_PORT": meeting.port, "MAX_RESTARTS": 3, "RDZV_ID": "job7", "ROLE": "trainer"}
    env = {**activated, **{f"PET_{name}": str(value) for name, value in shape.items()}}
    env["ACCEL_TOKEN"] = TOKEN
    for name, launcher in (("theirs", ENVIRONMENTS / "bin/torchrun"), ("ours", LAUNCHER)):
        pods = [start(launcher, *DUMP[1:], name, env={**env, "PET_NODE_RANK": r}) for r in "01"]
        for pod in pods:
            pod.finish()
    # A job on several machines may need MPI and has a term. Its workers are never told the token.
    seen = environments(tmp_path, "ours")["0"]
    for_mpi = {name for name in seen if name.startswith(("PMIX_", "OMPI_"))}
    ours = compare(tmp_path, for_mpi | {"ACCEL_TERM", "ACCEL_TOKEN"})
    assert [ours[rank]["GROUP_RANK"] for rank in "0123"] == ["0", "0", "1", "1"]


def test_the_ini_file_may_name_the_file_and_our_own_settings_come_first(
    launch, activated, tmp_path
):
    (tmp_path / "job.yaml").write_text(textwrap.dedent(DDP) + "num_machines: 3\nmain_process_ip: a")
    (tmp_path / "accel.ini").write_text(
        "[launch]\naccelerate_config = job.yaml\n[cluster]\nnodes = 1\n"
        "[env]\nOMP_NUM_THREADS = 5\nACCELERATE_MIXED_PRECISION = bf16\n"
    )
    flags = ["--dry-run", "--set", "env.ACCELERATE_DYNAMO_MODE=max-autotune"]
    plan = launch(*flags, "true", env=activated).finish().out
    assert plan.startswith("3 workers")
    expected = {"OMP_NUM_THREADS=5", "ACCELERATE_DYNAMO_MODE=max-autotune"}
    assert expected | {"ACCELERATE_MIXED_PRECISION=fp16"} <= set(plan.split())


def test_a_file_for_one_machine_counts_for_each_of_kubeflows_pods(launch, activated, tmp_path):
    (tmp_path / "job.yaml").write_text(textwrap.dedent(DDP))
    env = {**activated, "PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "a"}
    flags = ["--dry-run", "--config_file", "job.yaml", "true"]
    plan = launch(*flags, env={**env, "PET_NPROC_PER_NODE": "auto"}).finish().out
    assert re.findall(r" RANK=(\d) WORLD_SIZE=6 ", plan) == ["3", "4", "5"]


def test_a_file_for_one_machine_draws_a_warning_in_a_larger_slurm_job(launch, activated, tmp_path):
    (tmp_path / "job.yaml").write_text(FILES["cpus"])
    env = {**activated, "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3"}
    job = launch("--dry-run", "--config_file=job.yaml", "--num_processes=4", "true", env=env)
    assert "job.yaml is for one machine, so this job's other 2 stay idle" in job.finish().err
    assert re.search(r"launch.workers += 4 +\(--num_processes\)", job.out)


def test_a_files_master_and_a_typed_rank_hold_in_a_slurm_job(launch, activated, tmp_path):
    (tmp_path / "job.yaml").write_text(FILES["first"])
    (tmp_path / "accel.ini").write_text("[cluster]\nrendezvous = stale:1")
    env = {**activated, "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    flags = ["--dry-run", "--config_file", "job.yaml", "--machine_rank", 0, "true"]
    assert "meets the others at a:29500" in launch(*flags, env=env).finish().out


ASK_ALL = """
    import json, runpy, sys
    asker = runpy.run_path(sys.argv[1])
    def answer(line):
        try:
            return {name: str(value) for name, value in asker["ask"](line.split())}
        except Exception as error:
            return {"error": str(error)}
    json.dump({line: answer(line) for line in sys.argv[2:]}, open("answers.json", "w"))
"""
MACHINES = "num_processes: 8\nnum_machines: 2\nmain_process_ip: a\n"
FILES = {
    "bare": "distributed_type: NO\nnum_processes: 4\nuse_cpu: on\nfp16: yes",
    "one": "distributed_type: 'NO'\nuse_cpu: off\ngpu_ids: '3'\ndynamo_backend: inductor",
    "cpus": "distributed_type: MULTI_CPU\nnum_processes: 2\ndebug: true",
    "gpus": "distributed_type: MULTI_GPU\nnum_processes: 2\nuse_cpu: true\ngpu_ids: 1,2",
    "uncounted": "distributed_type: MULTI_GPU\nmixed_precision: BF16",
    "first": f"distributed_type: MULTI_GPU\n{MACHINES}machine_rank: 0",
    "second": f"distributed_type: MULTI_GPU\n{MACHINES}machine_rank: 1\nmain_process_port: 1234",
}
OTHER_FILES = {
    "pdsh": f"distributed_type: DEEPSPEED\n{MACHINES}deepspeed_config: {{deepspeed_hostfile: h}}",
    "tpu": "distributed_type: XLA\nnum_processes: 8",
    "typo": "distributed_type: FSDP\nnum_procesess: 2",
}
LINES = {
    "--config_file=pdsh": {"cluster.hosts": "./h", "cluster.nodes": "2", "launch.workers": "8"},
    "--config_file=pdsh --deepspeed_multinode_launcher=standard": {"launch.master_addr": "a"},
    "--config_file=pdsh --deepspeed_exclusion_filter=b": {"error": "is not supported"},
    "--config_file=first --rdzv_backend=c10d": {"cluster.node_rank": "auto"},
    "--config_file=gpus --cpu": {"launch.workers": "1", "warning": "not 2"},
    "--config_file=tpu": {"error": "does not start TPU"},
    "--config_file=typo": {"error": "num_procesess"},
    "--use_fsdp --num_processes=1": {"launch.rank_variables": "always", "env.FSDP_VERSION": "1"},
    "--fsdp_nonsense=1": {"error": "--fsdp_nonsense"},
    "--gradient_clipping=1": {"warning": "does nothing without DeepSpeed"},
}


def meaning(values):
    """What two sets of settings must agree on, if they are to start the same job."""
    nodes = int(values.get("cluster.nodes", 1))
    usual = {"launch.gpus": "all", "env.ACCELERATE_MIXED_PRECISION": "no"}
    usual |= {"env.ACCELERATE_DYNAMO_BACKEND": "NO", "env.ACCELERATE_DEBUG_MODE": "false"}
    usual |= {"launch.workers": "auto", "cluster.node_rank": "auto", "cluster.rendezvous": None}
    return {"nodes": nodes} | {name: values.get(name, value) for name, value in usual.items()}


def test_what_accelerate_makes_of_other_files_and_that_import_agrees(start, activated, tmp_path):
    """One Python answers all, since each start costs seconds."""
    for name, text in (FILES | OTHER_FILES).items():
        (tmp_path / name).write_text(text)
    lines = [*LINES, *(f"--config_file={name}" for name in FILES)]
    asker = BUILD / "libexec/accel/python/ask_accelerate.py"
    env = {**activated, "PYTHONPATH": f"{activated['PYTHONPATH']}:{ENVIRONMENTS}/deepspeed"}
    start(TORCH_PYTHON, "-c", textwrap.dedent(ASK_ALL), asker, *lines, env=env).finish()
    answers = json.loads((tmp_path / "answers.json").read_text())
    for line, expected in LINES.items():
        assert all(text in answers[line].get(name, "") for name, text in expected.items()), line
    assert not (tmp_path / ".deepspeed_env").exists()

    for name in FILES:
        asked = answers[f"--config_file={name}"]
        if "launch.master_addr" in asked:
            port = asked.get("launch.master_port", 29500)
            asked["cluster.rendezvous"] = f"{asked['launch.master_addr']}:{port}"
            asked["launch.workers"] = str(int(asked["launch.workers"]) // 2)
        wrote = start(CONFIG, "-c", f"{name}.ini", "import", name).finish().out
        assert meaning(dict(re.findall(r"(?m)^  (\S+) = (.*)", wrote))) == meaning(asked), name


def test_a_recorded_exception_reaches_the_launchers_error_file(launch, activated, tmp_path):
    (tmp_path / "fail.py").write_text(
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "record(lambda: 1 / 0)()"
    )
    job = launch("fail.py", env={**activated, "TORCHELASTIC_ERROR_FILE": "error.json"}).finish(1)
    message = json.loads((tmp_path / "error.json").read_text())["message"]
    assert (message["message"], message["errorCode"]) == ("ZeroDivisionError: division by zero", 1)
    assert summary(job).count("ZeroDivisionError") == 1


def test_the_summary_says_that_the_store_left_with_rank_0(launch, activated, tmp_path):
    body = """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        first = [os.getpid()]
        dist.broadcast_object_list(first)
        dist.barrier()
        while dist.get_rank() and os.path.exists(f"/proc/{first[0]}"):
            time.sleep(0.01)
        dist.new_group([1])
        os._exit(0)
    """
    (tmp_path / "late.py").write_text(textwrap.dedent(body))
    said = summary(launch("-n", 2, "late.py", env=activated).finish(1))
    assert said.startswith(
        "root cause: rank 1 exited with status 1, because PyTorch's store had left"
    )
    assert "torch.distributed.barrier()" in said
