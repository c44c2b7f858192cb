"""accel-config without questions."""

import json
import re
import shlex

import pytest

from harness import LAUNCHER

YAML = """compute_environment: LOCAL_MACHINE
debug: false
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
  fsdp_version: 2
gpu_ids: 0,1,2,3
machine_rank: 1
main_process_ip: 10.0.0.1
main_process_port: 29600
main_training_function: main
mixed_precision: bf16
num_machines: 2
num_processes: 8
rdzv_backend: static
same_network: true
tpu_env: []
use_cpu: false
"""


def values(config, *flags):
    shown = config(*flags, "show").finish().out
    return dict(re.findall(r"(?m)^  (\S+) += (.*?) +\([^()]*:\d+\)$", shown))


def test_the_default_file_changes_nothing_and_is_never_overwritten(config, launch, tmp_path):
    config("default").finish()
    assert ";micro_batch =" in (tmp_path / "xdg/accel/config.ini").read_text()
    assert values(config) == {"launch.workers": "auto"}
    launch("true").finish()
    assert "stays as it is" in config("default").finish(2).err


@pytest.mark.parametrize(
    "value", ["a # b", " x ", 'say "hi"', "it's; so", "", "-c", "\u201cq\u201d"]
)
def test_any_value_that_is_set_reaches_the_workers(config, launch, value):
    config("set", "env.NOTE", "old").finish()
    config("set", "env.NOTE", value).finish()
    assert launch("printenv", "NOTE").finish().out == f"{value}\n"


def test_set_replaces_a_rival_and_keeps_a_links_target_and_mode(config, tmp_path):
    real = tmp_path / "real.ini"
    real.write_bytes("[training]\r\nepochs = 3\r\nseed = 1 ; lucky".encode("utf-16"))
    real.chmod(0o640)
    (tmp_path / "accel.ini").symlink_to(real)
    config("set", "Training.Steps", "1e3").finish()
    config("set", "training.seed", 2, "-c", "accel.ini").finish()
    assert values(config) == {"training.steps": "1000", "training.seed": "2"}
    assert "seed = 2 ; lucky\n" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640
    config("unset", "training.seed").finish()
    assert values(config) == {"training.steps": "1000"}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["set", "launch.wrokers", "2"], 'did you mean "workers"'),
        (["set", "launch.workers", "0"], "from 1 to 1024"),
        (["set", "training.micro_batch", "9"], "is more than"),
        (["set", "env.A", "x\n[launch]"], "one line"),
        (["set", "cluster.nodes", "3:2"], "MIN:MAX"),
        (["set", "launch.workers"], "usage: "),
        (["check", "missing.ini"], "there is no file"),
        (["shwo"], 'did you mean "show"'),
        (["sbatch", "--time", "1", "x"], "--time=VALUE"),
        (["sbatch", "--comment=a\nrm x", "x"], "cannot hold the option --comment"),
    ],
)
def test_a_wrong_command_says_why_and_changes_nothing(config, tmp_path, words, reason):
    (tmp_path / "accel.ini").write_text("[training]\nglobal_batch = 8\n")
    assert reason in config(*words).finish(2).err
    assert (tmp_path / "accel.ini").read_text() == "[training]\nglobal_batch = 8\n"


def test_check_names_the_line(config, tmp_path):
    (tmp_path / "a.ini").write_text("[launch]\nworkers = 2\n")
    assert config("check", "a.ini").finish().out == "a.ini is sound\n"
    (tmp_path / "a.ini").write_text("[launch]\nworkers = many\n")
    assert "a.ini:2: " in config("check", "a.ini").finish(2).err


def test_import_takes_what_it_can_and_lists_the_rest(config, tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(YAML)
    job = config("import", env={"HF_HOME": str(tmp_path)}).finish()
    assert job.out.partition("needs them:\n")[2].split("\n") == [
        "  distributed_type: FSDP",
        "  fsdp_config.fsdp_version: 2",
        "",
    ]
    assert values(config) == {
        "launch.workers": "4",
        "launch.gpus": "0,1,2,3",
        "cluster.nodes": "2",
        "cluster.node_rank": "1",
        "cluster.rendezvous": "10.0.0.1:29600",
        "env.ACCELERATE_MIXED_PRECISION": "bf16",
    }


ALONE = {"launch.workers": "1", "launch.rank_variables": "several"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("use_cpu: off\ndebug: 0\nenable_cpu_affinity: No\nmixed_precision: off", {}),
        ("use_cpu: On\ndebug: yes", {"launch.gpus": "none", "env.ACCELERATE_DEBUG_MODE": "true"}),
        ("use_cpu: true\nuse_cpu: false\nnum_processes: 2\nnum_processes: ~", {}),
        ("distributed_type: 'NO'", ALONE),
        ("distributed_type: NO\nnum_processes: 4\ngpu_ids: 0", {**ALONE, "launch.gpus": "0"}),
        ("distributed_type: MULTI_GPU\nnum_processes: -1\nuse_cpu: true", {}),
        (
            "fp16: true\ndynamo_backend: inductor\ndynamo_config: {dynamo_use_dynamic: false}",
            {
                "env.ACCELERATE_MIXED_PRECISION": "fp16",
                "env.ACCELERATE_DYNAMO_BACKEND": "INDUCTOR",
                "env.ACCELERATE_DYNAMO_USE_DYNAMIC": "false",
            },
        ),
        (
            "num_machines: 2\nmain_process_ip: a",
            {"cluster.nodes": "2", "cluster.rendezvous": "a:29500"},
        ),
        ('&a {"": *a, debug: no}', {}),
    ],
)
def test_an_imported_file_means_what_it_does_to_accelerate(config, tmp_path, text, expected):
    (tmp_path / "a.yaml").write_text(text)
    config("import", "a.yaml").finish()
    assert values(config) == expected


@pytest.mark.parametrize(("kind", "warns"), [("MULTI_GPU", False), ("FSDP", True)])
def test_a_default_file_is_mentioned_until_all_of_it_is_imported(
    config, launch, tmp_path, kind, warns
):
    (tmp_path / "huggingface/accelerate").mkdir(parents=True)
    (tmp_path / "huggingface/accelerate/default_config.yaml").write_text(
        f"distributed_type: {kind}"
    )
    config("import").finish()
    assert ("is not used" in launch("--debug", "true").finish().err) == warns


def test_import_reads_json_too(config, tmp_path):
    (tmp_path / "a.yaml").write_text(json.dumps({"num_processes": 3, "use_cpu": True}))
    config("import", "a.yaml").finish()
    assert values(config) == {"launch.workers": "3", "launch.gpus": "none"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a: [", "line 2"),
        ("", "no keys"),
        ("num_processes: 3\nnum_machines: 2", "cannot be shared evenly"),
        ("#" * 70000, "over 64 KiB"),
        ("learning_rate: 0.1", "none of the keys"),
        ("[" * 65000, "nested over 16 deep"),
        ("a: 1\n---\nb: 2", "line 2: a second document"),
        ("<<: {num_processes: 2}", "a merge (<<) is not supported"),
        ("a: &a {" + "b: 1, " * 5000 + "}\n" + "c: *a\n" * 5000, "over 1024 keys"),
    ],
    ids=["syntax", "empty", "uneven", "large", "foreign", "deep", "documents", "merge", "aliases"],
)
def test_a_bad_import_writes_nothing(config, tmp_path, text, reason):
    (tmp_path / "a.yaml").write_text(text)
    assert reason in config("import", "a.yaml").finish(2).err
    assert not (tmp_path / "xdg").exists()


def test_the_batch_script_passes_every_word_as_it_is(config, start, tmp_path):
    words = ["printf", "%s|", "a b", "$(touch x)", "it's", "-c", "\n#SBATCH --hold"]
    script = config("sbatch", "--time=5", "--", "--cpu", *words).finish().out
    flags = ["--cpu", "--run-dir", "$run_dir"]
    assert shlex.split(script.partition("\nexec ")[2]) == [str(LAUNCHER), *flags, *words]
    (tmp_path / "job.sh").write_text(script)
    assert start("sh", "job.sh").finish().out == "".join(f"{word}|" for word in words[2:])


def test_env_leaves_secrets_out(config, tmp_path):
    (tmp_path / "accel.ini").write_text("[env]\nWANDB = hunter2\nNCCL_DEBUG = INFO\n")
    env = dict.fromkeys(["ACCEL_TOKEN", "HF_TOKEN", "ACCEL_ENV_X", "NCCL_KEY"], "hunter2")
    job = config("env", env={**env, "TORCH_URL": "http://me:hunter2@host"}).finish()
    assert "hunter2" not in job.out + job.err
    assert "env.NCCL_DEBUG = INFO" in job.out


def test_the_self_test_checks_every_worker_and_leaves_nothing(config, tmp_path):
    (tmp_path / "accel.ini").write_text("[launch]\nworkers=3\n[training]\nepochs=9\nclip_norm=1\n")
    assert config("test").finish().out.count("sound, on") == 3
    assert "GPU" in config("test", "-n", 1, "--gpus", "127").finish(None).err
    assert len(list(tmp_path.glob("accel-test-*"))) <= 1


def test_a_second_import_leaves_nothing_of_the_first(config, tmp_path):
    for text in (YAML, "num_processes: 1\nmixed_precision: 'no'"):
        (tmp_path / "a.yaml").write_text(text)
        job = config("import", "a.yaml").finish()
    assert "cluster.rendezvous is removed" in job.out
    assert values(config) == {"launch.workers": "1"}


def test_the_batch_script_reserves_what_the_file_and_the_flags_ask_for(config, tmp_path):
    (tmp_path / "accel.ini").write_text("[cluster]\nnodes = 2:4\n")
    script = config("sbatch", "--", "-n", 8, "--grace", "300s", "true").finish().out
    for option in ("nodes=4", "cpus-per-task=8", "signal=B:USR1@395"):
        assert f"#SBATCH --{option}\n" in script


@pytest.mark.parametrize(
    ("text", "words", "options"),
    [
        ("[slurm]\nnodes = 1", "-- --nodes 4", ["nodes=4"]),
        ("", "-- -c big.ini", ["nodes=4", "gres=gpu:8", "cpus-per-task=8"]),
        ("", "--gpus-per-node=a100:8", ["cpus-per-task=8"]),
        ("", "-- --num_machines 2 --num_processes 6", ["nodes=2", "cpus-per-task=3"]),
        ("", "-- --multi_gpu --num_processes 4", ["gres=gpu:4"]),
        ("", "--gres=gpu:2", ["cpus-per-task=2"]),
        ("[cluster]\nnodes = auto", "", ["nodes=1"]),
    ],
)
def test_it_does_so_wherever_the_numbers_come_from(config, tmp_path, text, words, options):
    (tmp_path / "accel.ini").write_text(text)
    (tmp_path / "big.ini").write_text("[slurm]\nnodes = 4\ngpus_per_node = 8\n")
    script = config("sbatch", *words.split(), "true").finish().out
    assert all(f"#SBATCH --{option}\n" in script for option in options), script
    assert script.count(" -c ") == 1


@pytest.mark.parametrize("flag", ["--managed", "--config_file=a.yaml"])
def test_a_launchers_flag_does_not_become_an_option_for_slurm(config, flag):
    assert "put -- before it" in config("sbatch", flag, "true").finish(2).err


def test_all_that_would_choose_machines_for_slurm_is_named_at_once(config, tmp_path):
    (tmp_path / "accel.ini").write_text("[cluster]\nnodes = 2\nrendezvous = a:1\nnode_rank = 0")
    said = config("sbatch", "true").finish(2).err
    assert re.search("remove cluster.rendezvous .* and cluster.node_rank", said)


def test_a_self_test_that_ran_nothing_is_no_pass(config):
    assert "sums are right" not in config("test", "--dry-run").finish().out


def test_set_loses_nothing_in_silence(config, tmp_path):
    (tmp_path / "accel.ini").write_text("[training]\nepochs = 3\n")
    assert "removed training.epochs = 3" in config("set", "training.steps", 5).finish().out
    assert "both kinds" in config("set", "env.X", "a\"b' #c").finish(2).err
    (tmp_path / "link.ini").symlink_to("nothing.ini")
    assert "link to nothing" in config("-c", "link.ini", "set", "env.X", 1).finish(2).err
