"""torchrun's and `accelerate launch`'s flags keep their meanings, or are refused by name."""

import os
import re
import sys

import pytest

from e2e.saved_runs import MISHAP

BOTH_STREAMS = ("sh", "-c", "echo out; echo err >&2")


@pytest.fixture(params=["-", "_"], ids=["dashes", "underscores"])
def spell(request):
    """Splits a command line, and spells its long flags one way or the other."""

    def respell(flag):
        return "--" + flag[1].replace("-", request.param)

    return lambda line: re.sub(r"--([\w-]+)", respell, line).split()


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--nproc-per-node 3", "WORLD_SIZE=3"),
        ("--nproc-per-node=cpu", f"WORLD_SIZE={len(os.sched_getaffinity(0))}"),
        ("--num-processes=2 --num-machines 1 --machine-rank 0 --same-network", "WORLD_SIZE=2"),
        ("--standalone --nnodes 1:1 --node-rank 0 --rdzv-backend c10d", "WORLD_SIZE=1"),
        ("--monitor-interval 5 --start-method spawn --quiet", "WORLD_SIZE=1"),
        ("--multi-gpu --gpu-ids 2,5", "WORLD_SIZE=2 CUDA_VISIBLE_DEVICES=2,5"),
        ("--cpu", "CUDA_VISIBLE_DEVICES= ACCELERATE_USE_CPU=true"),
        ("--master-addr localhost", "MASTER_ADDR=localhost"),
        ("--main-process-ip 127.0.0.2 --main-process-port 0", "MASTER_ADDR=127.0.0.2"),
        ("--local-addr 127.0.0.1", "MASTER_ADDR=127.0.0.1"),
        ("--rdzv-endpoint [::1]:0", "WORLD_SIZE=1"),
        ("--rdzv-id job7 --role trainer", "TORCHELASTIC_RUN_ID=job7 ROLE_NAME=trainer"),
        ("--max-restarts 4", "TORCHELASTIC_MAX_RESTARTS=4"),
        ("--mixed-precision BF16", "ACCELERATE_MIXED_PRECISION=bf16"),
        ("--num-cpu-threads-per-process 3", "OMP_NUM_THREADS=3"),
        ("--debug", "ACCELERATE_DEBUG_MODE=true"),
        ("--dynamo-backend inductor", "ACCELERATE_DYNAMO_BACKEND=INDUCTOR"),
        ("--dynamo-use-fullgraph", "ACCELERATE_DYNAMO_USE_FULLGRAPH=true"),
    ],
)
def test_a_flag_reaches_the_workers(launch, spell, flags, variables):
    job = launch(*spell(flags), "sh", "-c", '[ "$RANK" != 0 ] || env').finish(0)
    assert set(variables.split()) <= set(job.out.replace("[rank 0] ", "").splitlines())
    assert job.err == ""


@pytest.mark.parametrize(
    ("flags", "planned"),
    [
        ("--master-port 29411", "MASTER_PORT=29411"),
        ("--master-port 0", r"master_port += auto +\(--master.port"),
        ("--main-process-port 29411", "MASTER_PORT=29411"),
        ("--rdzv-endpoint localhost:29411", "MASTER_PORT=29411 .*MASTER_ADDR=localhost"),
        ("--shutdown-timeout 7", r"supervisor.grace += 7"),
        ("--nproc 3", r"launch.workers += 3 "),
        ("--max-r=5 --stand", r"max_restarts += 5 "),
        ("--rdzv-conf timeout=90", r"join_timeout += 90s"),
        ("--rdzv-conf join_timeout=1800,read_timeout=120,close_timeout=5", r"join_timeout += 30m"),
        ("--rdzv-conf read_timeout=120", r"join_timeout += \w+ +\(default"),
        ("--rdzv-conf read_timeout=900", r"join_timeout += 15m"),
        ("--rdzv-conf last_call_timeout=0", r"last_call += 0"),
        ("--rdzv-conf keep_alive_interval=20", r"peer_timeout += 1m"),
        ("--rdzv-conf keep_alive_max_attempt=2,heartbeat_timeout=45", r"peer_timeout += 45s"),
        ("--rdzv-conf is_host=True", r"node_rank += 0"),
    ],
)
def test_a_flag_reaches_the_plan(launch, spell, flags, planned):
    assert re.search(planned, launch(*spell(flags), "--dry-run", "true").finish(0).out)


def test_a_key_that_torchrun_would_ignore_draws_a_warning(launch):
    job = launch("--rdzv_conf", "rdzv_backend=c10d, timeout = 5", "echo", "ran").finish()
    assert job.err == "accel-launch: --rdzv_conf: ignoring rdzv_backend, as torchrun does\n"
    assert job.out == "ran\n"


@pytest.mark.parametrize(
    ("flags", "rank"),
    [
        ("--num-processes 1", ""),
        ("--num-processes 1 --set launch.rank_variables=always", "0"),
        ("--multi-gpu --num-processes 1", "0"),
        ("--set launch.rank_variables=several --nproc-per-node 1", "0"),
        ("-n 1", "0"),
    ],
)
def test_accelerates_single_process_is_no_rank(launch, flags, rank):
    seen = launch(*flags.split(), "env").finish().out
    names = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}
    assert names & set(re.findall(r"(?m)^(\w+)=", seen)) == (names if rank else set())


def test_a_single_process_that_is_no_rank_still_has_the_runtime(launch):
    digests = {launch(flag, 1, MISHAP).finish().digest for flag in ("--num_processes", "-n")}
    assert len(digests) == 1


@pytest.mark.parametrize("flag", ["--use_fsdp", "--config_file=a.yaml", "--mixed_precision=fp8"])
def test_what_only_accelerate_understands_is_refused_without_it(launch, tmp_path, flag):
    (tmp_path / "a.yaml").write_text("distributed_type: FSDP")
    job = launch(flag, "echo", "ran", env={"PYTHON_EXEC": sys.executable}).finish(2)
    assert job.err.endswith(f": it needs Accelerate, which {sys.executable} lacks\n")
    assert flag.partition("=")[0] in job.err
    job = launch(flag, "echo", "ran", env={"PYTHON_EXEC": "true"}).finish(2)
    assert "ended without Accelerate's answer" in job.err
    assert job.out == ""


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("train.py", True),
        ("--num_processes 2 true", True),
        ("true", False),
        ("--cpu train.py", False),
        ("--nproc_per_node 2 train.py", False),
        ("--set launch.accelerate_config=none train.py", False),
    ],
)
def test_a_default_file_that_accelerate_would_read_draws_a_warning(launch, tmp_path, line, warns):
    (tmp_path / "train.py").touch()
    default = tmp_path / "huggingface/accelerate/default_config.yaml"
    default.parent.mkdir(parents=True)
    default.write_text("distributed_type: FSDP")
    said = launch("--dry-run", *line.split()).finish().err
    assert said.startswith(f"accel-launch: {default} is not used") if warns else said == ""


@pytest.mark.parametrize("word", ["gpu", "auto"])
def test_a_worker_per_gpu_can_be_asked_for_by_word(launch, word):
    job = launch(
        "--nproc-per-node", word, "--dry-run", "true", env={"CUDA_VISIBLE_DEVICES": "0,1,2"}
    )
    assert job.finish(0).out.startswith("3 workers")


def test_no_python_runs_a_py_file_directly(launch, spell, tmp_path):
    (tmp_path / "run.py").write_text("#!/bin/sh\necho shell\n")
    (tmp_path / "run.py").chmod(0o755)
    assert launch(*spell("--no-python ./run.py")).finish(0).out == "shell\n"


@pytest.mark.parametrize(
    ("flags", "out_ranks", "err_ranks"),
    [
        ("--redirects 3", "", ""),
        ("-r 0:1,1:2", "1", "0"),
        ("--redirects 3 --tee 2", "", "01"),
        ("-t 3 --local-ranks-filter 1", "1", "1"),
    ],
)
def test_redirects_choose_what_is_shown_and_the_logs_get_everything(
    launch, spell, flags, out_ranks, err_ranks
):
    job = launch("-n", 2, *spell(f"--log-dir logs {flags}"), *BOTH_STREAMS).finish(0)
    for name, text, ranks in (("out", job.out, out_ranks), ("err", job.err, err_ranks)):
        assert sorted(text.splitlines()) == [f"[rank {rank}] {name}" for rank in ranks]
        logs = job.folder.glob(f"logs/attempt-0/rank-*.{name}")
        assert [log.read_text() for log in logs] == [f"{name}\n"] * 2


def test_redirects_without_a_folder_say_where_the_logs_are(launch, tmp_path):
    job = launch("-r", 3, *BOTH_STREAMS, env={"TMPDIR": str(tmp_path)}).finish(0)
    (folder,) = tmp_path.iterdir()
    assert job.err == f"accel-launch: logs are in {folder}\n"
    assert (folder / "attempt-0/rank-0.out").read_text() == "out\n"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--config-file a.yaml", "No such file"),
        ("--tpu", "is not supported"),
        ("--run-path", "is not supported"),
        ("--rdzv-conf timeout", "needs KEY=VALUE"),
        ("--rdzv-conf join_timeout=1m", "needs a whole number"),
        ("--rdzv-conf store_type=file", "is not supported"),
        ("--master 1", "could be --master-addr or --master-port"),
        ("--rdzv-backend etcd", "is not supported"),
        ("--mixed-precision int4", "is not supported"),
        ("--nnodes 2", "needs --rendezvous"),
        ("--machine-rank 1", "the job has 1 node"),
        ("--nproc-per-node gpu", "no GPU is visible"),
        ("--nproc-per-nde 2", "did you mean --nproc-per-node?"),
        ("--num-cpu-threads-per-process 0", "from 1 up"),
        ("--monitor-interval --standalone", "needs a value"),
        ("--standalone=yes", "takes no value"),
        ("--tee 4", "needs 0 to 3"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(launch, spell, flags, reason):
    words = spell(flags)
    job = launch(*words, "echo", "ran").finish(2)
    (line,) = job.err.splitlines()
    assert words[0].partition("=")[0] in line
    assert reason in line
    assert job.out == ""
