"""torchrun's and `accelerate launch`'s flags keep their meanings, or are refused by name."""

import os
import re

import pytest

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
    ],
)
def test_a_flag_reaches_the_plan(launch, spell, flags, planned):
    assert re.search(planned, launch(*spell(flags), "--dry-run", "true").finish(0).out)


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
        ("--use-deepspeed", "is not supported"),
        ("--fsdp-offload-params true", "is not supported"),
        ("--config-file a.yaml", "is not supported"),
        ("--gradient-accumulation-steps 2", "is not supported"),
        ("--tpu", "is not supported"),
        ("--run-path", "is not supported"),
        ("--rdzv-conf a=1", "is not supported"),
        ("--rdzv-backend etcd", "is not supported"),
        ("--mixed-precision fp8", "is not supported"),
        ("--nnodes 2", "needs --rendezvous"),
        ("--machine-rank 1", "the job has 1 node"),
        ("--nproc-per-node gpu", "no GPU is visible"),
        ("--nproc-per-nod 2", "did you mean --nproc-per-node?"),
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
