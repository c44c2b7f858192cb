"""torchrun's PET_ variables, by which Kubernetes operators describe a job, count as its flags."""

import re

import pytest

from e2e.loopback import TOKEN

PLACE = ["sh", "-c", "echo $RANK/$WORLD_SIZE"]


def ranks(job):
    return sorted(re.findall(r"\d+/\d+", job.finish().out))


def test_pods_that_are_given_no_flags_make_one_job(launch, meeting):
    shape = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "ACCEL_TOKEN": TOKEN}
    shape |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(meeting.port)}
    pods = [launch(*PLACE, env={**shape, "PET_NODE_RANK": rank}) for rank in "10"]
    assert [ranks(pod) for pod in pods] == [["2/4", "3/4"], ["0/4", "1/4"]]


def test_elastic_pods_meet_at_their_endpoint(launch, meeting):
    shape = {"PET_NNODES": "1:2", "PET_RDZV_BACKEND": "c10d", "ACCEL_TOKEN": TOKEN}
    shape |= {"PET_RDZV_ENDPOINT": f"127.0.0.1:{meeting.port}", "PET_MASTER_PORT": "1"}
    pods = [launch(*PLACE, env={**shape, "PET_RDZV_CONF": "timeout=900"}) for _ in range(2)]
    assert sorted(ranks(pod) for pod in pods) == [["0/2"], ["1/2"]]


@pytest.mark.parametrize("flag", ["-n", "--nproc_per_node", "--num_processes"])
def test_a_flag_overrides_its_variable(launch, flag):
    assert ranks(launch(flag, 2, *PLACE, env={"PET_NPROC_PER_NODE": "gpu"})) == ["0/2", "1/2"]


def test_a_variable_that_a_flag_replaces_is_not_looked_at(launch):
    env = {"PET_RDZV_BACKEND": "etcd", "PET_RDZV_CONF": "join_timeout=5", "PET_ROLE": "r"}
    flags = ["--dry-run", "--rdzv_backend=c10d", "--rdzv_conf=close_timeout=1"]
    plan = launch(*flags, "true", env=env).finish().out
    assert re.search(r"(?s)join_timeout += \w+ +\(default.*ROLE_NAME=r ", plan)


def test_standalone_overrides_the_other_pods_and_says_so(launch):
    job = launch("--standalone", *PLACE, env={"PET_NNODES": "2", "PET_NODE_RANK": "1"})
    assert ranks(job) == ["0/1"]
    assert "--standalone overrides PET_NNODES=2" in job.err


@pytest.mark.parametrize(("flags", "world"), [([], 8), (["--num_machines", 2], 4)])
def test_accelerates_count_is_per_pod_unless_it_knows_of_the_others(launch, flags, world):
    env = {"PET_NNODES": "2", "PET_MASTER_ADDR": "a"}
    plan = launch("--dry-run", "--num_processes", 4, *flags, "true", env=env).finish().out
    assert f" WORLD_SIZE={world} " in plan


def test_variables_that_torchrun_would_not_act_on_change_nothing(launch):
    env = {"PET_RUN_PATH": "0", "PET_MODULE": "0", "PET_NNODES": "", "PET_NAME": "Rex"}
    job = launch(*PLACE, env=env)
    assert (ranks(job), job.err) == (["0/1"], "")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("PET_NNODES", "two", "must be N or MIN:MAX"),
        ("PET_NNODES", "2", "needs --rendezvous"),
        ("PET_RDZV_BACKEND", "etcd", "is not supported"),
        ("PET_VIRTUAL_LOCAL_RANK", "1", "is not supported"),
        ("PET_STANDALONE", "yes", "must be 0 or 1"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_refused_by_name(launch, name, value, reason):
    job = launch(*PLACE, env={name: value}).finish(2)
    assert name in job.err
    assert reason in job.err
