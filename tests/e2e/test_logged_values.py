"""What accel_log puts in metrics.jsonl."""

from unittest.mock import ANY

from harness import json_lines, worker


def test_sums_are_weighted_like_the_loss_and_other_values_are_kept_as_they_are(launch, tmp_path):
    launch("-n", 3, "--run-dir", "run", worker("logging")).finish()
    *lines, closing = json_lines(tmp_path / "run/metrics.jsonl")
    assert len(lines) == 6
    assert closing == {"step": 6, "after_loop": True, "user": {"first_weight": ANY, "seven": 7}}
    for line in lines:
        assert line["user"] == {
            "loss_again": line["loss"],
            "mean_before": line["loss"],
            "mean_after": line["loss"],
            "mean_of_one_batch": 5,
            "last_number": line["samples"] // 2 - 1,
            **({"baseline": ANY} if line["step"] == 1 else {}),
            "three": 3,
            "last_batch_only": 16 / line["samples"],
            "rank": 0,
            "replaced": 2,
            'last "rank"\né': line["step"],
            **({"infinite": None} if line["step"] == 2 else {}),
        }


def test_logged_values_have_the_same_bytes_after_a_stop_and_a_resize(launch, tmp_path):
    launch("--run-dir", "unbroken", worker("logging")).finish()
    launch("-n", 5, "--run-dir", "run", worker("logging"), "stop=2").finish()
    for _ in ("resumed", "finished already"):
        launch("-n", 2, "--run-dir", "run", worker("logging")).finish()
    unbroken = (tmp_path / "unbroken/metrics.jsonl").read_bytes()
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == unbroken
