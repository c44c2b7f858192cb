"""accel-ctl status --prometheus, and what status says of machines."""

import fcntl
import json
import re

import pytest

from harness import found

SAMPLE = r'(\w+)\{run="((?:[^"\\]|\\[\\"n])*)"((?:,\w+="(?:[^"\\]|\\[\\"n])*")*)\} (\S+)'


def samples(job, run):
    """Name and further labels -> value, after a check of the format."""
    values, described = {}, []
    for line in job.finish().out.splitlines():
        if header := re.fullmatch(r"# TYPE (\w+) (gauge|counter)", line):
            assert header[1] not in described
            described.append(header[1])
        elif not line.startswith("# HELP "):
            name, label, others, value = re.fullmatch(SAMPLE, line).groups()
            assert (name, label) == (described[-1], str(run))
            assert name + others not in values
            values[name + others] = float(value)
    return values


def nonzero(values):
    return {name: value for name, value in values.items() if value}


@pytest.fixture
def answered(ctl, tmp_path):
    """Runs `status` on a folder in which the test plays the launcher."""
    control = tmp_path / "run/control"
    control.mkdir(parents=True)

    def ask(status, *flags):
        job = ctl("status", "run", *flags)
        (request,) = job.until(lambda: found(control, "*.ask"))
        request.with_suffix(".answer").write_text(json.dumps(status))
        return job.finish()

    with (tmp_path / "run/accel.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield ask


def test_a_job_before_during_and_after_its_run(run, ctl):
    def read():
        return samples(ctl("status", "./run/", "--prometheus"), run.path)

    assert nonzero(read()) == {'accel_state,state="not running"': 1}
    job = run.start("at=compute:1:5:hold", training__steps=8)
    run.await_hold(job, 5, 1)
    values = job.until(lambda: (now := read()).get("accel_step") == 4 and now)
    assert values["accel_up"] == values['accel_state,state="running"'] == 1
    assert (values["accel_workers"], values["accel_planned_steps"]) == (2, 8)
    assert sum(name.startswith("accel_rank_phase_seconds_total") for name in values) == 2 * 7
    assert not {"accel_exit_status", "accel_saved_step", "accel_machines"} & values.keys()
    run.release(5)
    job.finish()
    values = read()
    assert nonzero(values) == {'accel_state,state="not running"': 1, "accel_saved_step": 8}
    assert values["accel_exit_status"] == values["accel_up"] == 0


def test_any_folder_s_name_makes_a_valid_label(ctl, tmp_path):
    job = ctl("status", 'a"b\\c\nd\udcff', "--prometheus")
    assert samples(job, f'{tmp_path}/a\\"b\\\\c\\nd\ufffd')["accel_up"] == 0


def test_machines_spares_and_cards_are_shown(answered, tmp_path):
    card = {"index": 3, "used_mib": 80000, "throttled": True}
    rank = {"rank": 0, "host": "a", "phase": "data", "gpu": card}
    status = {"state": "running", "machines": 2, "term": 3, "spares": ["c", "d", "c"]}
    values = samples(answered({**status, "ranks": [rank]}, "--prometheus"), tmp_path / "run")
    assert nonzero(values) == {
        "accel_up": 1,
        'accel_state,state="running"': 1,
        "accel_machines": 2,
        "accel_term": 3,
        "accel_spares": 3,
        'accel_host_spares,host="c"': 2,
        'accel_host_spares,host="d"': 1,
        'accel_rank_up,rank="0",host="a"': 1,
        'accel_gpu_memory_used_bytes,rank="0",host="a",gpu="3"': 80000 << 20,
        'accel_gpu_throttled,rank="0",host="a",gpu="3"': 1,
    }
    assert answered(status).out == "run: running; machines: 2; term: 3; spares: c, d, c\n"
    assert answered({**status, "machines": 1, "spares": []}).out == "run: running\n"


def test_a_launcher_that_gives_no_status_is_unreachable(answered, tmp_path):
    values = samples(answered({"error": "no"}, "--prometheus"), tmp_path / "run")
    assert nonzero(values) == {'accel_state,state="unreachable"': 1}


def test_metrics_that_are_not_written_whole_are_a_failure(ctl):
    with open("/dev/full", "w") as full:
        assert "No space left" in ctl("status", "run", "--prometheus", stdout=full).finish(1).err
    assert "cannot be combined" in ctl("status", "run", "--prometheus", "--watch").finish(2).err
