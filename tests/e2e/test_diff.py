"""accel-ctl diff on pairs of real runs."""

import json
import shutil
import struct

import pytest

from e2e.saved_runs import SHARDED, Run
from harness import ROOT, json_lines, worker

EVERY_OTHER = {"checkpoint__every_steps": 2, "checkpoint__keep": "all"}
SAME_RECIPE = [
    "No difference in the settings at step 6.",
    "No difference in the environment at step 6.",
]
EQUAL = "The tensors are equal at step {}, the newest that could be compared."
NO_TENSORS = "Tensors are not compared: the runs have no usable checkpoints of the same step."


@pytest.fixture
def train(launch, tmp_path):
    def finished(name, *script, n=1, **values):
        run = Run(launch, tmp_path, name)
        run.start(*script, n=n, **{"training__steps": 6, **values}).finish()
        return run

    return finished


@pytest.fixture
def said(ctl):
    return lambda status: ctl("diff", "a", "b").finish(status).out.splitlines()


@pytest.fixture
def findings(ctl):
    return lambda status: json.loads(ctl("diff", "a", "b", "--json").finish(status).out)


def copy_of(run):
    other = Run(run.launch, run.folder, "b")
    shutil.copytree(run.path, other.path, symlinks=True)
    return other


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def distances(a, b, step, name):
    """Between the floats that differ."""
    one, other = (struct.iter_unpack("<f", run.values(step)[name]) for run in (a, b))
    return [abs(x - y) for (x,), (y,) in zip(one, other, strict=True) if x != y]


def test_other_workers_and_shards_are_no_difference(train, said):
    train("a", "pieces=3", training__reference_workers=1)
    train("b", "pieces=3", n=3, training__reference_workers=1, **SHARDED)
    assert said(0) == [
        "The steps agree up to step 6.",
        *SAME_RECIPE,
        "Workers: 1 in a, 3 in b, which counts as no difference.",
        EQUAL.format(6),
    ]


def test_it_names_the_first_step_and_the_first_checkpoint_that_differ(train, said, findings):
    # The tensors are longer than one chunk of the comparison.
    a = train("a", "size=70000", **EVERY_OTHER)
    b = train("b", "size=70000", training__skip_steps=3, **EVERY_OTHER)
    one, other = (json_lines(run.path / "metrics.jsonl")[2] for run in (a, b))
    weights, momentum = (distances(a, b, 4, name) for name in ("weights", "momentum"))
    assert said(1) == [
        "The steps agree up to step 2.",
        "The runs part at step 3:",
        f"  loss: {one['loss']} in a, null in b",
        f"  grad_norm: {one['grad_norm']} in a, 0 in b",
        "  skipped: false in a, true in b",
        "Differences in the settings at step 4:",
        "  training.skip_steps: off in a, 3 in b",
        "No difference in the environment at step 4.",
        "The first checkpoints whose tensors differ are of step 4, in 2 of 2:",
        f"  weights: {len(weights)} of 70000 elements, by up to {max(weights):.6g}",
        f"  momentum: {len(momentum)} of 70000 elements, by up to {max(momentum):.6g}",
    ]
    found = findings(1)
    assert found["steps"]["figures"]["loss"] == [one["loss"], other["loss"]]
    assert found["tensors"]["listed"][0]["largest"] == max(weights)


def test_one_weight_parts_runs_whose_steps_agree(train, said):
    train("a")
    train("b", "at=boundary:0:6:meddle")
    assert said(1) == [
        "The steps agree up to step 6.",
        *SAME_RECIPE,
        "The first checkpoints whose tensors differ are of step 6, in 1 of 2:",
        "  weights: 1 of 3000 elements, by up to 1",
    ]


def test_a_dozen_tensors_are_listed_and_the_rest_counted(train, said):
    train("a", "pieces=11")
    train("b", "pieces=11", "samples=90", training__seed=1)
    lines = said(1)
    assert lines[0] == "The runs part at step 1:"
    assert {"  training.seed: 0 in a, 1 in b", "  samples: 100 in a, 90 in b"} <= set(lines)
    assert [line.split(":")[0].strip() for line in lines[-13:]] == [
        *(f"weights.{i}" for i in range(11)),
        "momentum.0",
        "and 10 more",
    ]


def test_tensors_that_one_lacks_or_shapes_otherwise_are_named(train, said):
    train("a", "state=forward", "teacher=2")
    train("b", "state=misshapen", "frozen=1", "size=2999")
    assert said(1)[-8:] == [
        *(f"  f{i}: absent in a, F32 [1] in b" for i in range(4)),
        "  teacher: F32 [2] in a, absent in b",
        "  weights: F32 [3000] in a, F32 [2999] in b",
        "  extra: U8 [1, 8] in a, U8 [2, 4] in b",
        "  momentum: F32 [3000] in a, F32 [2999] in b",
    ]


def test_serialised_state_is_told_apart_and_does_not_count(train, said):
    train("a", "state=bytes")
    train("b", "state=worker_bytes")
    assert said(0)[-4:] == [
        EQUAL.format(6),
        "Serialised state differs, which does not count, since it can hold wall-clock times:",
        "  extra: U8 [6] in a, absent in b",
        "  rank0/extra: absent in a, U8 [6] in b",
    ]


def test_per_worker_state_is_left_out_if_the_workers_differ(train, findings):
    train("a", "state=worker")
    train("b", "state=worker", n=2)
    tensors = findings(1)["tensors"]
    assert (tensors["compared"], tensors["per_worker_left_out"]) == (2, 2)


def test_format_1_is_compared_by_its_bytes(run, ctl, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "a")
    for seed in (0, 1):
        shutil.rmtree(run.path, ignore_errors=True)
        run.start("size=4", training__steps=7, training__seed=seed).finish()
        found = json.loads(ctl("diff", "a", "run", "--json").finish(seed).out)
        assert (found["tensors"]["compared"], found["tensors"]["differing"]) == (2, 2 * seed)
        assert found["manifests"]["environment"]["libinih.so.1"] == ["4c98e6e5afad0418", None]


def test_lines_are_matched_by_their_steps(train, said):
    a = train("a")
    b = train("b", training__steps=8)
    lines = a.metrics().splitlines(keepends=True)
    (a.path / "metrics.jsonl").write_bytes(b"".join([lines[1], b"junk\n", *lines[3:]]) + b'{"st')
    assert said(0) == [
        "The steps agree from step 2 up to step 6, apart from 1 that one of the runs has no "
        "line for.",
        "  last step: 6 in a, 8 in b",
        "Differences in the settings at steps 6 and 8:",
        "  training.steps: 6 in a, 8 in b",
        "No difference in the environment at steps 6 and 8.",
        NO_TENSORS,
    ]
    (b.path / "metrics.jsonl").write_bytes(b.metrics().replace(b'"samples":8', b'"samples":9'))
    assert said(1)[:2] == [
        "The runs differ at step 2, the first that both have:",
        "  samples: 8 in a, 9 in b",
    ]


def test_a_damaged_checkpoint_is_never_taken_for_equal(train, said):
    b = copy_of(train("a", **EVERY_OTHER))
    (b.checkpoints / "step-2/manifest.json").unlink()
    lost = (
        "Passed over: b/checkpoints/step-2 cannot be used: cannot read manifest.json: "
        "No such file or directory"
    )
    assert said(0)[-2:] == [EQUAL.format(6), lost]
    flip_last_bit(b.checkpoints / "step-6/model.safetensors")
    assert said(2)[-3:] == [
        EQUAL.format(4),
        lost,
        "Passed over: b/checkpoints/step-6 cannot be used: model.safetensors does not match its "
        "checksum",
    ]


def test_damage_in_format_1_is_not_taken_for_a_difference(said, tmp_path):
    for name in "ab":
        shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / name)
    flip_last_bit(tmp_path / "a/checkpoints/step-7/state.safetensors")
    assert said(2)[-2:] == [
        NO_TENSORS,
        "Passed over: a/checkpoints/step-7 cannot be used: state.safetensors does not match its "
        "checksum",
    ]


def test_trouble_has_status_2(ctl, said, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "a")
    for words in ([], ["a"], ["a", "--json"]):
        error = ctl("diff", *words).finish(2).err
        assert error == "accel-ctl: usage: accel-ctl diff DIR OTHER [--json]\n"
    assert ctl("diff", "a", "b").finish(2).err == "accel-ctl: b is not a run folder\n"
    (tmp_path / "b/checkpoints").mkdir(parents=True)
    assert ctl("diff", "a", "b").finish(2).err == (
        "accel-ctl: nothing to compare: the runs have no step and no checkpoint in common\n"
    )
    shutil.copytree(tmp_path / "a/checkpoints", tmp_path / "b/checkpoints", dirs_exist_ok=True)
    (tmp_path / "b/metrics.jsonl").mkdir()
    assert said(2)[-1] == "Passed over: cannot read b/metrics.jsonl: Is a directory"


def test_control_characters_do_not_reach_the_terminal(run, ctl):
    for name, threads in (("a", "1"), ("b", "1\033[2J")):
        flags = "--run-dir", name, "-n", 1, "--set", "training.steps=1"
        run.launch(*flags, "env", f"OMP_NUM_THREADS={threads}", worker("mishap")).finish()
    assert "  OMP_NUM_THREADS: 1 in a, 1 [2J in b\n" in ctl("diff", "a", "b").finish().out
