"""TensorBoard's own reader, on a run that was restarted."""

import pytest

from harness import json_lines


def test_tensorboard_reads_each_step_of_a_restarted_run_once(run, tensorboard):
    run.stop_at(3)
    # Steps that reach the file and are then replayed, and steps that only a rescue holds.
    job = run.start("at=compute:0:9:hold", n=1)
    job.until(lambda: 8 in run.steps_in_metrics())
    job.kill()
    with max(run.path.glob("tensorboard/*")).open("ab") as newest:
        newest.write(b"torn")
    run.start("at=compute:0:15:kill").finish()

    scalars = tensorboard()
    lines = [
        {**line, "user/weight": line["user"]["weight"]}
        for line in json_lines(run.path / "metrics.jsonl")
    ]
    for tag in ("loss", "lr", "grad_norm", "user/weight"):
        assert [step for step, _ in scalars[tag]] == list(range(1, 27))
        assert [value for _, value in scalars[tag]] == pytest.approx([line[tag] for line in lines])
