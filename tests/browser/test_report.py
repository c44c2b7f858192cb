"""The HTML report of real runs, as Chromium renders it. The fixture `report` checks every page's
axes, and that it asks for no other file."""

import json
import re
import shutil

import pytest

from browser.plots import is_logarithmic, x_of, y_of
from harness import CTL, ROOT, json_lines, settings, worker

BUILT_IN = ["Loss", "Learning rate", "Gradient norm"]


@pytest.fixture
def train(launch, tmp_path):
    """train(folder, steps, *arguments, **settings) runs the trainer, and gives its metrics."""

    def run(folder, steps, *arguments, status=0, **values):
        flags = ["--run-dir", folder, "-n", 1, *settings(training__steps=steps, **values)]
        launch(*flags, worker("curves"), *arguments).finish(status)
        return json_lines(tmp_path / folder / "metrics.jsonl")

    return run


def marks(plot, kind, run=0):
    return [mark for mark in plot.runs[run].marks if mark.kind == kind]


def are_at(plot, shapes, steps):
    return [shape.x for shape in shapes] == [x_of(plot, step) for step in steps]


def test_every_value_has_a_plot_and_the_settings_are_listed(train, report):
    lines = train("run", 300, "evaluate=50", "name=accuracy", scheduler__kind="cosine")[:-1]
    page = report("run")
    assert list(page.plots) == [*BUILT_IN, "eval_loss", "test_accuracy", "accuracy"]
    columns = zip(BUILT_IN, ["loss", "lr", "grad_norm"], strict=True)
    logged = {title: [line[key] for line in lines] for title, key in columns}
    logged["accuracy"] = [line["user"]["accuracy"] for line in lines]
    for title, values in logged.items():
        plot = page.plots[title]
        (run,) = plot.runs
        assert (run.curve.left, run.curve.right) == (x_of(plot, 1), x_of(plot, 300))
        assert run.curve.top == y_of(plot, max(values))
        assert run.curve.bottom == y_of(plot, min(values))
        assert not run.points and not run.band

    plot = page.plots["eval_loss"]
    assert [(point.x, point.y) for point in plot.runs[0].points] == [
        (x_of(plot, line["step"]), y_of(plot, line["user"]["eval_loss"])) for line in lines[49::50]
    ]
    assert "0.875 at step 300" in page.plots["test_accuracy"].caption
    assert page.settings["scheduler.kind"].values == ["cosine"]
    assert page.settings["command"].values[0].endswith("curves evaluate=50 name=accuracy")
    assert "SUSPECT" not in page.text


def test_failures_and_checkpoints_are_marked_at_their_steps(train, report):
    train("run", 200, "crash=70", "crash=133", checkpoint__every_steps=50, checkpoint__keep=2)
    page = report("run")
    assert page.legend == ["failure", "checkpoint", "checkpoint no longer on disk"]
    for plot in page.plots.values():
        assert are_at(plot, marks(plot, "failure"), [70, 133])
        assert are_at(plot, marks(plot, "checkpoint"), [150, 200])
        assert are_at(plot, marks(plot, "gone"), [50, 100])
        assert plot.runs[0].curve.segments == 1
    assert "was killed by SIGKILL at step 70" in marks(plot, "failure")[0].text
    assert marks(plot, "failure")[0].bottom < marks(plot, "checkpoint")[0].top
    assert marks(plot, "checkpoint")[1].text == "Checkpoint of step 200 (final)"


def test_a_failure_beyond_the_last_recorded_step_is_on_the_axis(train, report, tmp_path):
    train("run", 20)
    train("run", 200, "crash=90", status=137, supervisor__max_restarts=0)
    metrics = tmp_path / "run/metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:20]))
    plot = report("run").plots["Loss"]
    assert are_at(plot, marks(plot, "failure"), [90])


def test_a_failure_after_the_loop_stays_at_what_was_then_the_last_step(train, report):
    train("run", 20, "late=1")
    train("run", 40)
    plot = report("run").plots["Loss"]
    (mark,) = marks(plot, "failure")
    assert are_at(plot, [mark], [20]) and mark.text.startswith("Failure after the last step: ")


def test_a_failure_in_the_final_save_is_marked_and_one_at_start_up_is_not(run, report):
    script = ("state=bytes", "at=open:0:0:kill", "at=save:0:14:kill")
    for status in (137, 137, 0):
        run.start(*script, n=1, training__steps=14, supervisor__max_restarts=0).finish(status)
    run.start(*script, n=1, training__steps=30).finish()
    assert [event.get("step") for event in run.events("failure")] == [None, None]
    plot = report("run").plots["Loss"]
    (mark,) = marks(plot, "failure")
    assert are_at(plot, [mark], [14]) and mark.text.startswith("Failure after the last step: ")


def test_a_failure_without_a_step_is_placed_by_its_words(train, report, tmp_path):
    """The worker is in the same phase both times, and no final checkpoint follows."""
    train("run", 20)
    with (tmp_path / "run/events.jsonl").open("a") as events:
        for place in ("", " after the last step"):
            text = f'root cause: rank 0 (node-a, pid 7) was killed by SIGKILL{place} in "waiting"'
            print(json.dumps({"event": "start"}), file=events)
            print(json.dumps({"event": "failure", "phase": "waiting", "text": text}), file=events)
    plot = report("run").plots["Loss"]
    (mark,) = marks(plot, "failure")
    assert are_at(plot, [mark], [20]) and mark.text == f"Failure after the last step: {text}"


@pytest.mark.alarms
def test_a_checkpoint_in_doubt_after_a_failed_audit_is_marked_as_suspect(run, report):
    values = {"training__audit_every": 3, "checkpoint__every_steps": 2, "training__steps": 14}
    run.start("wrong=1", "wrong_from=5", n=3, supervisor__max_restarts=0, **values).finish(1)
    page = report("run")
    plot = page.plots["Loss"]
    assert are_at(plot, marks(plot, "checkpoint"), [2])
    (mark,) = marks(plot, "doubtful")
    assert are_at(plot, [mark], [4]) and mark.text == "Checkpoint of step 4 (regular, suspect)"
    assert "suspect checkpoint" in page.legend


def test_a_damaged_checkpoint_is_marked_as_such(train, report, tmp_path):
    train("run", 200, checkpoint__every_steps=50, checkpoint__keep=3)
    (tmp_path / "run/checkpoints/step-100/manifest.json").unlink()
    (tmp_path / "run/checkpoints/step-200/manifest.json").write_text("{")
    page = report("run")
    plot = page.plots["Loss"]
    assert are_at(plot, marks(plot, "unusable"), [100, 200])
    assert are_at(plot, marks(plot, "checkpoint"), [150]) and are_at(
        plot, marks(plot, "gone"), [50]
    )
    assert marks(plot, "unusable")[1].text == "Checkpoint of step 200, which is damaged"
    assert "damaged or unreadable checkpoint" in page.legend


def test_a_checkpoint_at_every_step_takes_little_memory(train, start, report, tmp_path):
    count = 250_000
    train("run", 2)
    shutil.rmtree(tmp_path / "run/checkpoints")
    events = (f'{{"event":"checkpoint","step":{n + 1},"kind":"regular"}}\n' for n in range(count))
    (tmp_path / "run/events.jsonl").write_text("".join(events))
    within_18_mib = ["sh", "-c", 'ulimit -d 18432 && exec "$@"', "sh"]
    start(*within_18_mib, CTL, "report", "run", "--html", "page.html").finish()
    groups = marks(report("run").plots["Loss"], "gone")
    assert sum(int(re.match(r"\d+", group.text)[0]) for group in groups) == count


def test_equal_points_of_two_runs_both_show(train, report):
    train("run", 1)
    (inner,), (outer,) = (run.points for run in report("run", "run").plots["Loss"].runs)
    assert outer.left + 1 < inner.left and inner.right < outer.right - 1
    assert outer.fill == "rgba(0, 0, 0, 0)" != inner.fill


def test_two_runs_are_overlaid_and_their_settings_compared(train, report):
    train("one", 100, "evaluate=20", "crash=30")
    train("other", 160, "evaluate=20", "name=extra", "crash=120", training__skip_steps="5-6")
    page = report("one", "other")
    assert list(page.plots) == [*BUILT_IN, "eval_loss", "test_accuracy", "extra"]
    plot = page.plots["Loss"]
    one, other = (run.curve for run in plot.runs)
    assert (one.right, other.right) == (x_of(plot, 100), x_of(plot, 160))
    assert one.colour != other.colour and one.dashes != other.dashes
    (first,), (second,) = (marks(plot, "failure", run) for run in (0, 1))
    assert are_at(plot, [first, second], [30, 120]) and first.bottom < second.top
    assert second.text.startswith("other: Failure at step 120")
    assert not plot.runs[1].not_finite  # A skipped step has no loss, which is not a NaN.
    assert "one: not logged" in page.plots["extra"].caption

    assert page.settings["training.skip_steps"].values == ["off", "5-6"]
    assert page.settings["training.seed"].values == ["0", "0"]
    marked = {name for name, row in page.settings.items() if row.is_marked}
    assert marked == {"command", "training.steps", "training.skip_steps"}


def test_awkward_values_get_readable_axes(train, report):
    lines = train("run", 60, "awkward=1")
    plots = report("run").plots
    for name in ("constant", "zero", "negative", "tiny", "huge", "narrow", "decades"):
        plot, values = plots[name], [line["user"][name] for line in lines]
        curve = plot.runs[0].curve
        assert (curve.top, curve.bottom) == (y_of(plot, max(values)), y_of(plot, min(values)))
        assert is_logarithmic(plot) == (name == "decades")
    gaps = plots["gaps"]
    (run,) = gaps.runs
    assert (run.not_finite.left, run.not_finite.right) == (x_of(gaps, 10), x_of(gaps, 20))
    assert run.curve.segments == 3 and "NaN or infinite in 2 steps" in gaps.caption
    assert plots["never_finite"].remark == "no value is finite"


def test_a_long_run_keeps_its_spike_in_a_small_file(train, report):
    train("run", 5, checkpoint__every_steps=1, checkpoint__keep=1)
    lines = train("run", 30_000, "spike=23457", "times=10")
    page = report("run")
    plot = page.plots["Loss"]
    assert plot.runs[0].band.top == y_of(plot, lines[23456]["loss"])
    assert "at step 23457" in plot.caption
    (group,) = marks(plot, "gone")
    assert group.text.startswith("5 checkpoints that are no longer on disk, from step 1 to 5.")
    assert page.bytes < 100_000


def test_the_number_of_plots_is_limited_and_the_rest_are_named(train, report):
    train("run", 4, "layers=102", "evaluate=2")
    page = report("run")
    layers = [f"block{layer}" for layer in range(98)]
    assert list(page.plots) == [*BUILT_IN, "eval_loss", "test_accuracy", *layers]
    assert "only in metrics.jsonl: block98, block99, block100, block101." in page.text


def test_one_step_is_a_point_and_no_step_is_said(train, launch, report):
    (line,) = train("short", 1)
    launch("--run-dir", "empty", "true").finish()
    for folders in (["short"], ["empty", "short"]):
        page = report(*folders)
        plot = page.plots["Loss"]
        (point,) = plot.runs[-1].points
        assert (point.x, point.y) == (x_of(plot, 1), y_of(plot, line["loss"]))
        assert not any(row.is_marked for row in page.settings.values())
    page = report("empty")
    assert not page.plots and "nothing to plot" in page.text and "no usable checkpoint" in page.text


def test_a_rewind_unmarks_its_abandoned_checkpoints_and_a_fork_has_its_own(train, ctl, report):
    train("run", 200, checkpoint__every_steps=50, checkpoint__keep=9)
    ctl("fork", "run", 150, "fork").finish()
    ctl("rewind", "run", 100).finish()
    plot = report("run", "fork").plots["Loss"]
    assert are_at(plot, plot.runs[0].marks, [50, 100]) and are_at(plot, plot.runs[1].marks, [150])
    assert [run.curve.right for run in plot.runs] == [x_of(plot, 100), x_of(plot, 150)]
    train("run", 200, checkpoint__every_steps=170)
    plot = report("run").plots["Loss"]
    assert are_at(plot, plot.runs[0].marks, [50, 100, 170, 200])


def test_a_run_of_format_1_is_plotted(report, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old", symlinks=True)
    page = report("old")
    plot = page.plots["Loss"]
    assert list(page.plots) == BUILT_IN and are_at(plot, plot.runs[0].points, range(1, 8))
    assert are_at(plot, marks(plot, "checkpoint"), [7])
    assert page.settings["training.global_batch"].values == ["8"]


@pytest.mark.alarms
def test_a_suspect_run_says_so(run, report):
    run.start("at=boundary:1:6:flip", "flip=22", training__steps=14).finish()
    assert 'is SUSPECT: after step 6, "weights" differs' in report("run").text


def test_users_text_stays_text(train, report, chromium):
    name = "\"'></h3></svg><img src=x onerror=alert(1)>&lt;\\é"
    words = "</title></pre><script>alert(2)</script><link rel=stylesheet href=y>"
    folder = '"><img src=z onerror=alert(3)>&amp;' + "w" * 150
    train("plain", 20, "name=plain", "crash=5")
    train(folder, 20, f"name={name}", f"words={words}", "crash=6")
    plain = report("plain", "plain")
    # The escaping must do without the page's policy, which would hide a script that got in.
    chromium.call("Page.setBypassCSP", enabled=True)
    try:
        alone, paired = report(folder), report("plain", folder)
    finally:
        chromium.call("Page.setBypassCSP", enabled=False)
    for page in (alone, paired):
        assert set(page.tags) <= set(plain.tags) - {"script", "img", "link"}
        assert set(page.attributes) <= set(plain.attributes)
        assert name in page.plots and folder in page.title
        assert f"words={words}" in page.settings["command"].values[-1]
        assert words in page.text.partition("Failures")[2]
    assert marks(paired.plots[name], "failure", 1)[0].text.startswith(f"{folder}: Failure")
