"""Launchers that meet by hand, and what each makes of its place."""

import os
import re
import signal

import pytest

from e2e.loopback import TOKEN
from e2e.scripted import go, pids, script
from harness import LAUNCHER, worker

PLACE = ["sh", "-c", "echo $RANK $WORLD_SIZE $LOCAL_RANK $GROUP_RANK $MASTER_ADDR:$MASTER_PORT"]


def places(job):
    return sorted(re.findall(r"\] (.*)", job.finish().out))


def test_two_nodes_of_four_workers_are_eight_ranks(meeting):
    second, first = (meeting.node(2, "-n", 4, *PLACE, rank=rank) for rank in (1, 0))
    master = places(first)[0].split()[-1]
    assert places(first) + places(second) == [
        f"{rank} 8 {rank % 4} {rank // 4} {master}" for rank in range(8)
    ]


def test_accelerates_total_is_shared_among_the_machines_or_refused(meeting):
    jobs = [meeting.node(2, "--num_processes", 6, *PLACE) for _ in range(2)]
    assert [len(places(job)) for job in jobs] == [3, 3]
    job = meeting.node(2, "--num_processes", 5, *PLACE).finish(2)
    assert "5 (--num_processes) cannot be shared evenly among 2 machines" in job.err


def test_the_missing_are_named_until_the_wait_is_given_up(meeting):
    first = meeting.host(4, "true", cluster__join_timeout=5)
    third = meeting.node(4, "true", rank=2)
    for job in (first, third):
        assert "giving up on node ranks 1,3 (2 of 4 are here)" in job.finish(1).err
    assert "waiting for node rank" in first.err


def test_nodes_that_disagree_on_a_setting_all_fail_naming_both(meeting):
    jobs = [meeting.host(2, "true", training__seed=1), meeting.node(2, "true", training__seed=2)]
    for job in jobs:
        assert re.search(r"has training.seed = 1, but .* has training.seed = 2", job.finish(2).err)


def test_two_nodes_that_claim_one_rank_all_fail(meeting):
    jobs = [meeting.host(3, "true"), *(meeting.node(3, "true", rank=1) for _ in range(2))]
    for job in jobs:
        assert "are both node 1" in job.finish(2).err


def test_one_budget_attempt_number_and_status_hold_for_all_nodes(meeting):
    body = """
        note(f"port.{ATTEMPT}.{RANK}", os.environ["MASTER_PORT"] + os.environ["ACCEL_LINK"])
        wait_for(f"port.{ATTEMPT}.{1 - RANK}")
        sys.exit(7 + ATTEMPT) if RANK == ATTEMPT % 2 else idle()
    """
    jobs = [meeting.node(2, "--max-restarts", 2, *script(body), rank=rank) for rank in (0, 1)]
    for job in jobs:
        assert re.findall(r"root cause: rank (\d)", job.finish(9).err) == ["0", "1", "0"]
    assert len({path.read_text() for path in jobs[0].folder.glob("port.*")}) == 6


def test_a_stop_on_any_node_stops_the_job(meeting):
    jobs = [meeting.node(2, *script("ready()"), rank=rank) for rank in (0, 1)]
    pids(jobs[0], "ready", 2)
    jobs[1].send(signal.SIGINT)
    for job in jobs:
        job.finish(130)


def test_one_machine_opens_no_port(launch):
    job = launch("-n", 2, *script("ready()"))
    pids(job, "ready", 2)
    held = {os.readlink(entry.path) for entry in os.scandir(f"/proc/{job.pid}/fd")}
    with open("/proc/net/tcp") as table:
        listening = {f"socket:[{row[9]}]" for row in map(str.split, table) if row[3] == "0A"}
    assert not held & listening
    go(job).finish()


def test_four_workers_confined_to_one_cpu_draw_a_warning(start):
    job = start("taskset", "-c", min(os.sched_getaffinity(0)), LAUNCHER, "-n", 4, "true").finish()
    assert "4 workers are confined to 1 CPU" in job.err


def test_a_list_with_ranges_is_nine_hosts(launch):
    plan = launch("--dry-run", "--hosts", "a,b[008-010,12],r[0-1]n[1-2]", "true").finish().out
    assert "--host a,b008,b009,b010,b12,r0n1,r0n2,r1n1,r1n2 -n 9" in plan


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_host_file_is_read_as_editors_save_it(launch, tmp_path, encoding, end):
    (tmp_path / "hosts").write_bytes(end.join(["a slots=2", "# d", "", " b", "c"]).encode(encoding))
    assert "--host a,b,c -n 3" in launch("--dry-run", "--hosts=./hosts", "true").finish().out


def test_a_damaged_host_file_is_refused(launch, tmp_path):
    (tmp_path / "hosts").write_bytes("a\nb\n".encode("utf-16-le"))
    job = launch("--dry-run", "--hosts=./hosts", "true").finish(2)
    assert "./hosts (--hosts): the file holds NUL bytes" in job.err


def test_the_last_call_for_more_nodes_has_a_timeout_of_its_own(meeting):
    flags = ["--rdzv-conf", "last_call_timeout=0,heartbeat_timeout=3600"]
    assert "starting 1 worker" in meeting.node("1:2", *flags, "true").finish().err


@pytest.mark.parametrize("hosts", ["a[", "a[2-1]", "a[1,]", "a]", "-oProxy", "a[0-999999999]"])
def test_a_malformed_or_huge_range_is_an_error(launch, hosts):
    assert f'"{hosts}"' in launch("--dry-run", f"--hosts={hosts}", "true").finish(2).err


def test_slurms_counts_that_contradict_each_other_are_named(launch):
    step = {"JOB_ID": 5, "STEP_ID": 0, "STEP_NUM_TASKS": 3, "STEP_TASKS_PER_NODE": "2(x2)"}
    env = {f"SLURM_{name}": str(value) for name, value in step.items()}
    job = launch("true", env=env).finish(2)
    assert "SLURM_STEP_TASKS_PER_NODE=2(x2) contradicts SLURM_STEP_NUM_TASKS=3" in job.err


@pytest.mark.heavy
def test_4096_nodes_come_up_and_survive_a_failure_at_a_constant_cost_each(start, meeting):
    """tests/workers/crowd.c plays every node but the coordinator, and counts what each receives."""
    program = ["sh", "-c", "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 1000"]
    costs = []
    for nodes in (256, 1024, 4096):
        arguments = ["--max-restarts", 1, "--set", "cluster.peer_timeout=1h", *program]
        first = meeting.host(nodes, *arguments)
        crowd = start(
            worker("crowd"), *meeting.flags(nodes), *arguments, env={"ACCEL_TOKEN": TOKEN}
        )
        report = crowd.finish().out
        usage = os.wait4(first.pid, 0)[2]
        first.process.returncode = 0
        assert f"root cause: rank {nodes // 2} " in first.err
        assert f"verdicts={nodes - 1} status=0" in report
        costs.append([int(count) for count in re.findall(r"_each=(\d+)", report)])
        print(f"{nodes} nodes: {usage.ru_utime + usage.ru_stime:.2f} s of CPU, {report}")
    (messages, size), _, (most_messages, most_size) = costs
    assert most_messages <= messages + 2
    assert most_size < 1.25 * size


def test_another_script_is_another_job_and_other_arguments_draw_a_warning(meeting, tmp_path):
    for name in ("a.sh", "b.sh"):
        (tmp_path / name).touch()
    first = meeting.host(2, "sh", "a.sh", "--data", "here")
    assert 'it runs "a.sh", and this is "b.sh"' in meeting.node(2, "sh", "b.sh").finish(2).err
    meeting.node(2, "sh", "a.sh", "--data", "there").finish()
    assert "gives the program other arguments" in first.finish().err
