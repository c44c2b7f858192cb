"""Run.after_step and named checkpoints."""

import pytest

from e2e.saved_runs import resumes

BEST = """
    model, counter = Awkward(), Counter()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    run = accel.Run(model, optimizer, Noisy(48), micro_batch=2, global_batch=6, steps=10,
        schedule="linear", state={"c": counter}, batch_norm="all")

    def track(step):
        for number in KILLS:
            die_once(run, step, number, rank=0)
        Path(run.folder, f"tracked-{step.number}").touch()
        step.log("rate", optimizer.param_groups[0]["lr"])

    @run.after_step
    def validate(step):
        assert model.scale.grad is None and step.updated and run.steps_done == step.number
        counter.state["steps"] += 1
        run.log("drawn", torch.rand(()) + step.loss + step.gradient_norm + counter.state["steps"])
        run.evaluate(lambda batch: mse_loss(model(batch[0]), batch[1]), rows(7))
        if run.save_best(abs(step.number - 4)):
            counter.state["best"] = digest(model)

    if run.rank == 0:
        run.after_step(track)
    with run:
        assert run.save_best(9 - 20 * (run.steps_done > 0)) == (run.steps_done == 0)
        train(run, model)
    assert counter.state["steps"] == 10
    accel.load(best := Awkward(), run.folder / "checkpoints/best")
    assert digest(best) == counter.state["best"] != digest(model)
    done(run, model)
"""


def test_hooks_and_the_best_model_survive_the_death_of_rank_0(keeps_the_promise, tmp_path):
    job = keeps_the_promise(BEST, [4, 6, 10], restarts=True)
    assert resumes(job) == [4, 6, 10]
    assert len(list(tmp_path.glob("run/tracked-*"))) == 10
    assert "saved step 7 as" not in job.err


@pytest.mark.parametrize("change", ["model.weight.data[0, 2500] += 1", "average.data += 1"])
def test_a_large_tensor_that_a_hook_changes_counts_once(keeps_the_promise, change):
    text = f"""
        model, counter = nn.Linear(5000, 1), Counter()
        counter.state["average"] = torch.zeros(50_000)
        run = accel.Run(model, sgd(model, 1e-5), rows(24, 5000), micro_batch=2, global_batch=6,
            state=dict(c=counter), settings={{"checkpoint.every_steps": 2}})

        @run.after_step
        def hook(step):
            average = counter.state["average"]
            {change}
            run.evaluate(lambda batch: average[0], range(9))
            for number in KILLS:
                die_once(run, step, number)

        with run:
            train(run, model)
        done(run, model)
    """
    assert resumes(keeps_the_promise(text, [3], restarts=True)) == [2]


def test_named_checkpoints_hold_the_present_state_and_a_failed_one_can_be_caught(python):
    text = """
        import json

        def saved(path):
            accel.load(other := Awkward(), path)
            return digest(other)

        def step_of(name):
            manifest = run.folder / "checkpoints" / name / "manifest.json"
            return json.loads(manifest.read_text())["cursor"]["step"]

        def swap(step):
            own = {name: each.data for name, each in model.state_dict(keep_vars=True).items()}
            for name, each in model.state_dict(keep_vars=True).items():
                each.data = average.state_dict()[name]
            assert saved(run.save_as("average")) == digest(average)
            for name, each in model.state_dict(keep_vars=True).items():
                each.data = own[name]

        model, average, scores = Awkward(), Awkward(), []
        with accel.Run(model, torch.optim.Adam(model.parameters()), rows(16), micro_batch=4,
            batch_norm="all") as run:
            run.after_step(swap)
            for step in run:
                assert saved(run.save_as("top")) == digest(model)
                for x, y in step:
                    with raises(accel.UsageError, "in the middle of a step"):
                        run.save_as("inside")
                    step.backward(mse_loss(model(x), y))
                step.update()
                assert saved(run.save_as("updated")) == digest(model)
                assert (step_of("top"), step_of("updated")) == (step.number - 1, step.number)
                with raises(accel.UsageError, "add hooks before the loop"):
                    run.after_step(print)
            assert saved(run.folder) == digest(model)
            for score in (float("nan"), 0.5, 0.5, 0.4, 0.7):
                scores.append(run.save_best(score, "accuracy", higher_is_better=True))
            (blocker := run.folder / "checkpoints").rename("aside")
            blocker.touch()
            with raises(accel.Error, 'the checkpoint "accuracy" was not written'):
                run.save_best(0.9, "accuracy", higher_is_better=True)
            blocker.unlink()
            Path("aside").rename(blocker)
            assert run.save_best(0.8, "accuracy", higher_is_better=True)
        assert scores == [False, True, False, False, True]
    """
    python(text).finish()


def test_a_hook_can_stop_the_run_and_one_that_raises_is_run_again(python):
    text = """
        def fit(folder, hook, leave=0):
            torch.manual_seed(0)
            model = nn.Linear(4, 1)
            in_folder(folder)
            with accel.Run(model, sgd(model), rows(80), micro_batch=4) as run:
                run.after_step(lambda step: hook(run, step))
                train(run, model, lambda step: step.number == leave)
            return digest(model), metrics(run, "step")

        calls = []
        stopped = fit("stopped", lambda run, step: step.number == 5 and run.stop())
        assert stopped[1] == [1, 2, 3, 4, 5]
        with raises(ZeroDivisionError, "division"):
            fit("raised", lambda run, step: 1 / (3 - step.number))
        assert fit("raised", lambda run, step: calls.append(step.number), leave=5) == stopped
        assert calls == [3, 4, 5]
    """
    python(text).finish()


def test_a_run_that_goes_back_to_an_earlier_checkpoint_keeps_its_better_model(python):
    text = """
        def fit(after):
            torch.manual_seed(0)
            model, verdicts = nn.Linear(4, 1), []
            in_folder("run")
            with accel.Run(model, sgd(model), rows(80), micro_batch=4) as run:
                run.after_step(lambda step: verdicts.append(run.save_best(abs(step.number - 4))))
                train(run, model, after)
            return verdicts

        with stopping_at(2) as stop:
            fit(stop)
        with raises(ZeroDivisionError, "division"):
            fit(lambda step: 1 / (step.number - 6) and False)
        best = Path("run/checkpoints/best/model.safetensors")
        fourth = best.read_bytes()
        assert fit(lambda step: step.number == 3) == [True]
        assert best.read_bytes() == fourth
    """
    python(text).finish()


def test_a_modules_mode_survives_several_resumes_of_a_run_with_hooks(python):
    text = """
        def fit(folder, after=lambda step: None):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
            in_folder(folder)
            with accel.Run(model, sgd(model), rows(40), micro_batch=4) as run:
                run.after_step(lambda step: step.number == 2 and model[0].eval())
                train(run, model, after)
            return digest(model)

        for number in (4, 7):
            with stopping_at(number) as stop:
                fit("stopped", stop)
        assert fit("stopped") == fit("unbroken")
    """
    python(text).finish()


def test_save_best_needs_one_score(python):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(8), micro_batch=2) as run:
            with raises(accel.UsageError, "one score on all ranks, as run.evaluate gives"):
                run.save_best(run.rank)
            run.after_step(lambda step: run.rank == 0 and run.save_best(1))
            with raises(accel.Error, "every rank must"):
                train(run, model)
            print("told")
            os._exit(1)
    """
    assert "told" in python(text, n=2).finish(1).out
