"""TORCHELASTIC_ERROR_FILE. These workers write what PyTorch's @record does, without PyTorch."""

import json

import pytest

from e2e.scripted import pids, script, summary
from harness import wait_until

RECORD = """
    import json
    def record(text, status):
        more = {"py_callstack": f"Traceback:\\n{text}\\n"}
        with open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:
            json.dump({"message": {"message": text, "extraInfo": more}}, file)
        sys.exit(status)
"""
RANK_1_FAILS = RECORD + "    record(f'ValueError: {ATTEMPT}', 7) if RANK == 1 else idle()"


def test_the_root_causes_error_reaches_the_summary_the_logs_and_the_launchers_file(
    launch, tmp_path
):
    flags = ["-n", 3, "--log-dir", "logs", "--max-restarts", 1]
    job = launch(*flags, *script(RANK_1_FAILS), env={"TORCHELASTIC_ERROR_FILE": "e.json"}).finish(7)
    assert "in its TORCHELASTIC_ERROR_FILE:\n    Traceback:\n    ValueError: 1\n" in job.err
    for name, attempt in (("e.json", 1), ("logs/attempt-0/rank-1.error.json", 0)):
        message = json.loads((tmp_path / name).read_text())["message"]
        assert (message["message"], message["errorCode"]) == (f"ValueError: {attempt}", 7)


def test_a_worker_that_only_lost_its_peer_is_not_what_the_launcher_records(launch, tmp_path):
    body = """
    if RANK == 0:
        print("Connection closed by peer", file=sys.stderr)
        record("lost", 1)
    wait_for("logs/attempt-0/rank-0.error.json")
    record("the cause", 3)
    """
    env = {"TORCHELASTIC_ERROR_FILE": "e.json"}
    launch("-n", 2, "--log-dir", "logs", *script(RECORD + body), env=env).finish(3)
    assert json.loads((tmp_path / "e.json").read_text())["message"]["message"] == "the cause"


def test_another_machines_error_is_in_the_summary(meeting):
    jobs = [meeting.node(2, *script(RANK_1_FAILS), rank=rank) for rank in (0, 1)]
    assert "ValueError: 0" in summary(jobs[0].finish(7))


def test_a_job_that_recovers_leaves_no_error(launch, tmp_path):
    body = RECORD + "    ATTEMPT or record('once', 1)"
    launch("--max-restarts", 1, *script(body), env={"TORCHELASTIC_ERROR_FILE": "e.json"}).finish()
    assert not (tmp_path / "e.json").exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"message": 1}', '{"message": {'])
def test_a_file_of_another_form_does_no_harm(launch, text):
    job = launch("sh", "-c", 'printf %s "$0" >"$TORCHELASTIC_ERROR_FILE"; exit 5', text).finish(5)
    assert summary(job) == "root cause: rank 0 exited with status 5"


def test_the_folder_is_removed_even_if_the_launcher_is_killed(launch, tmp_path):
    (tmp_path / "tmp").mkdir()
    job = launch(*script("ready()"), env={"TMPDIR": str(tmp_path / "tmp")})
    pids(job, "ready", 1)
    (folder,) = (tmp_path / "tmp").iterdir()
    job.kill()
    wait_until(lambda: not folder.exists(), "the folder to go")


def test_without_a_temporary_folder_the_job_runs_and_nothing_is_recorded(launch):
    env = {"TMPDIR": "/nowhere", "TORCHELASTIC_ERROR_FILE": "e.json"}
    assert launch("printenv", "TORCHELASTIC_ERROR_FILE", env=env).finish().out == "\n"
