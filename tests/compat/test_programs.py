"""A release's compiled programs, and the runs that they left, under today's runtime."""

import random
import signal
from dataclasses import dataclass, field

import pytest
from safetensors.numpy import load_file

from compat.versions import TODAY
from e2e.saved_runs import ENDLESS
from e2e.tabular import BF16, F16, batching, mixed_table
from harness import json_lines

ROWS, COLUMNS, STOP_STEP = 61, 40, 4


@dataclass
class Program:
    """`stop` is the argument with which it asks to stop after STOP_STEP, if it has one."""

    path: str
    arguments: str
    stop: str = ""
    settings: dict = field(default_factory=dict)

    def command(self, release, *more):
        return [release.build / self.path, *self.arguments.split(), *more]

    def workers(self, wanted):
        """`fast` repeats only on the same number of workers."""
        return 3 if self.settings.get("training__reduction") == "fast" else wanted


def tabular(arguments="", **values):
    return Program(
        "tests/tabular",
        f"rows={ROWS} dense={COLUMNS - 8} rare=8 {arguments}",
        f"at={STOP_STEP}",
        batching(2, 14, training__epochs=4, **values),
    )


DECAY = {"scheduler__kind": "cosine", "scheduler__warmup": 3, "scheduler__total": 100_000}
PROGRAMS = {
    "train.bin": Program("examples/train.bin", "--samples 1500 --hidden 16", settings=DECAY),
    "lm.bin": Program("examples/lm.bin", "text", settings=DECAY),
    "f16-dynamic-scale": tabular(f"type={F16}", training__loss_scale="dynamic"),
    "f16-fixed-scale": tabular(f"type={F16} own=1 overwrites=1", training__loss_scale=128),
    "bf16-clipped": tabular(f"type={BF16}", training__clip_norm=0.5, training__last_window="drop"),
    "fast": tabular(training__reduction="fast"),
    "stream": tabular("stream=1"),
    "own-schedule": tabular("height=2", training__seed=7),
    "logging": Program("tests/logging", "", f"stop={STOP_STEP}"),
    "bytes-state": Program("tests/mishap", "log=1 state=bytes", f"at=boundary:0:{STOP_STEP}:stop"),
}
each_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    """The tabular trainer's table, and the language model's text."""
    mixed_table(ROWS, COLUMNS).tofile(tmp_path / "table.f32")
    draw = random.Random(0)
    words = ["gradient", "step", "worker", "rate", "batch", "checkpoint", "epoch", "loss"]
    lines = (" ".join(draw.choices(words, k=draw.randint(1, 6))) for _ in range(300))
    (tmp_path / "text").write_text("\n".join(lines))


def check_same(training, reference):
    """The saved weights are compared too, since the tabular trainer prints no digest."""

    def weights(each):
        tensors = load_file(each.run / "checkpoints/latest/model.safetensors")
        return {name: tensor.tobytes() for name, tensor in tensors.items()}

    training.matches(reference)
    assert weights(training) == weights(reference)


@each_program
def test_a_released_program_gives_the_same_result_today(train, release, program):
    values = program.settings if program.stop else {**program.settings, "training__steps": 15}
    command = program.command(release)
    reference = train(release, "reference", program.workers(1), *command, **values).finish()
    for workers in {program.workers(1), program.workers(3)}:
        check_same(
            train(TODAY, f"today-{workers}", workers, *command, **values).finish(), reference
        )


def stop_midway(train, release, program):
    """Returns the stopped training, and the settings of the whole run."""
    workers, values = program.workers(2), program.settings
    if program.stop:
        command = program.command(release, program.stop)
        return train(release, "run", workers, *command, **values).finish(), values
    # The run is endless, so Ctrl-C cannot come too late. Its length is set once the stop is known.
    stopped = train(
        release, "run", workers, *program.command(release), **values, training__steps=ENDLESS
    )
    stopped.job.until(lambda: json_lines(stopped.run / "metrics.jsonl"), "a step")
    stopped.job.send(signal.SIGINT)
    stopped.finish(128 + signal.SIGINT)
    return stopped, {**values, "training__steps": stopped.saved()[1] + 10}


@each_program
def test_a_run_that_the_release_stopped_resumes_today(train, release, program):
    stopped, values = stop_midway(train, release, program)
    kind, step = stopped.saved()
    assert kind == "stop"
    command = program.command(release)
    resumed = train(TODAY, "run", program.workers(3), *command, **values).finish()
    assert resumed.resumed_from() == [step]
    reference = train(release, "reference", program.workers(1), *command, **values).finish()
    check_same(resumed, reference)


@pytest.mark.parametrize("killed", [0, 2])
def test_a_run_that_the_release_rescued_resumes_today(train, release, killed):
    """When rank 0 is the one killed, the rescue holds metrics that never reached the file."""
    command = PROGRAMS["bytes-state"].command(release)
    crashed = train(release, "run", 3, *command, f"at=compute:{killed}:9:kill")
    assert crashed.finish(128 + signal.SIGKILL).saved() == ("rescue", 8)
    resumed = train(TODAY, "run", 2, *command).finish()
    assert resumed.resumed_from() == [8]
    check_same(resumed, train(release, "reference", 1, *command).finish())


def test_the_dynamic_scale_backs_off_on_both_sides_of_the_stop(train, release):
    """Otherwise the comparisons above would not notice a resume that forgot the scale."""
    program = PROGRAMS["f16-dynamic-scale"]
    training = train(release, "run", 1, *program.command(release), **program.settings).finish()
    skipped = [line["skipped"] for line in json_lines(training.run / "metrics.jsonl")]
    assert any(skipped[:STOP_STEP]) and any(skipped[STOP_STEP:]) and not all(skipped)


def test_without_injection_a_released_program_is_seen_to_load_its_own_library(train, release):
    """So the check of the library in every other test can tell the two apart."""
    training = train(TODAY, "run", 1, *PROGRAMS["logging"].command(release), launch__inject="off")
    training.job.finish(None)
    assert training.libraries() == {(release.build / "lib/libaccel.so.0").resolve()}
