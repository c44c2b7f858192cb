"""The package's behaviour at its edges: wrong use, endings, evaluation and installing."""

import re
import shutil
import signal
import subprocess

from e2e.manual import examples
from e2e.scripted import summary
from harness import BUILD, LAUNCHER, ROOT, TORCH_PYTHON, json_lines


def test_wrong_use_raises_and_says_what_is_expected(python):
    text = """
        model = nn.Linear(4, 1)
        optimizer = sgd(model)

        def refused(words, body, kind=accel.UsageError, **options):
            given = dict(model=model, optimizer=optimizer, dataset=rows(8), micro_batch=2,
                global_batch=4)
            with raises(kind, words), accel.Run(**{**given, **options}) as run:
                for step in run:
                    body(step)
            assert not (Path("run/checkpoints")).exists()

        def read(step):
            for x, y in step:
                step.backward(mse_loss(model(x), y))

        def one(step):
            step.backward(model(next(step)[0]).mean())

        class Unsavable(Counter):
            def state_dict(self):
                return {"f": print}

        in_folder("run")
        refused("without step.update()", read)
        refused("every micro-batch read", lambda step: (one(step), step.update()))
        refused("needs step.backward", list)
        refused("one number", lambda step: step.backward(model(next(step)[0])))
        refused("alternating updates", lambda step: (one(step), step.backward(model.bias.sum())))
        refused("alternating updates", lambda step: (read(step), optimizer.step()))
        refused("alternating updates", lambda step: (read(step), step.update(optimizer)))
        refused("alternating updates", lambda step: (read(step), step.update(), step.update()))
        refused("the run sets the rate",
            lambda step: (read(step), optimizer.param_groups[0].update(lr=1), step.update()))
        refused("once for each worker", lambda step: (model.bias.sum().backward(), read(step)))
        scheduled = torch.optim.lr_scheduler.LambdaLR(sgd(model), float).optimizer
        refused("has a scheduler", read, optimizer=scheduled)
        refused("LBFGS is not", read, optimizer=torch.optim.LBFGS(model.parameters()))
        adam = torch.optim.Adam(model.parameters())
        refused("was removed", lambda step: (read(step), step.update(), step.number == 2
            and adam.state.clear()), optimizer=adam)
        refused("in none of the models", read, model=nn.Linear(4, 1))
        refused("the data set itself", read, dataset=torch.utils.data.DataLoader(rows(8)))
        refused("state.x['f'] holds a builtin", read, state={"x": Unsavable()})
        refused("training.epochs", read, accel.SettingsError, epochs=0)
        refused("division by zero", read, ZeroDivisionError, schedule=lambda tick, total: 1 / tick)
        refused("not finite",
            lambda step: ([step.backward(model(x).mean() / 0) for x, _ in step],
                step.update()), accel.Error)
        assert optimizer.param_groups[0]["lr"] == 0.1
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    python(text).finish()


def test_an_overflow_is_skipped_and_a_damaged_checkpoint_is_not_loaded(python):
    text = """
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
        in_folder("run")
        with accel.Run({"net": model}, sgd(model), rows(12), micro_batch=4,
            loss_scale="dynamic") as run:
            for step in run:
                before = digest(model)
                for x, y in step:
                    step.backward(mse_loss(model(x), y) / (step.number != 2))
                assert step.update() == (step.number != 2) == (digest(model) != before)
        weights = Path("run/checkpoints/latest/model.safetensors")
        weights.write_bytes(weights.read_bytes()[:-1] + b"?")
        with raises(accel.Error, "does not match its checksum"):
            accel.load({"net": model}, "run")
    """
    python(text).finish()


def test_a_break_saves_the_last_finished_step_wherever_it_comes(python):
    text = """
        results = set()
        for place in ("after", "top", "inside"):
            torch.manual_seed(0)
            model = Awkward()
            in_folder(place)
            with accel.Run(model, sgd(model, 0.01), rows(80), micro_batch=2, global_batch=4) as run:
                for step in run:
                    if (place, step.number) == ("top", 4):
                        break
                    for x, y in step:
                        step.backward(mse_loss(model(x), y))
                    if (place, step.number) == ("inside", 4):
                        break
                    step.update()
                    if (place, step.number) == ("after", 3):
                        break
            accel.load(saved := Awkward(), place)
            results |= {digest(model), digest(saved)}
            assert metrics(run, "step") == [1, 2, 3]
        assert len(results) == 1
    """
    python(text).finish()


def test_one_rank_can_stop_the_run_and_evaluation_gives_each_sample_once(python):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(80), micro_batch=2, global_batch=6) as run:
            train(run, model, lambda step: step.number == 4 and run.rank == 2 and run.stop())
            for size in (1, 3, 16):
                ids, names = run.evaluate(lambda b: (b, [str(i) for i in b.tolist()]), range(10),
                    batch=size)
                assert ids.tolist() == list(range(10)) == list(map(int, names))
            assert model.training
            with raises(accel.UsageError, "an entry for each sample"):
                run.evaluate(lambda b: [b, b], range(9), batch=3)
        done(run, model)
    """
    assert python(text, n=3).finish().out.count("done steps=4 ") == 3


def test_an_exception_heads_the_summary_and_that_ranks_state_is_not_saved(python, tmp_path):
    text = """
        def spoil(step):
            if step.number == 3 and run.rank == 0:
                model.weight.data.fill_(float("nan"))
                raise ValueError("a bad label")

        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(80), micro_batch=2, global_batch=4) as run:
            train(run, model, spoil)
    """
    job = python(text, n=2, supervisor__max_restarts=0).finish(1)
    assert re.match(
        r"(?s)root cause: rank 0 .*in spoil.*ValueError: a bad label.*saved step 3", summary(job)
    )
    assert "[rank 1] Traceback" not in job.err
    python("accel.load(m := nn.Linear(4, 1), 'run'); assert m.weight.isfinite().all()").finish()


def test_ctrl_c_inside_a_sync_saves_and_runs_nothing_that_follows_the_loop(python, tmp_path):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), Noisy(80), micro_batch=2, global_batch=4,
            loader_workers=1) as run:
            for step in run:
                for x, y in step:
                    while (step.number, run.rank) == (3, 1) and not Path("go").exists():
                        time.sleep(0.01)
                    step.backward(mse_loss(model(x), y))
                step.update()
            print("finished")
    """
    job = python(text, n=2)
    job.until(lambda: len(json_lines(tmp_path / "run/metrics.jsonl")) == 2)
    job.send(signal.SIGINT)
    job.says("stopping")
    (tmp_path / "go").touch()
    assert "step 3 is saved" in job.finish(130).err
    assert job.out == ""
    assert "Traceback" not in job.err


def test_a_function_is_launched_as_from_a_notebook(python):
    text = """
        def fit(rate):
            model = nn.Linear(4, 1)
            with accel.Run(model, sgd(model, rate), rows(8), micro_batch=2, global_batch=4) as run:
                train(run, model)
            print("hello from", run.rank)
            return run.workers, model.weight.shape

        assert accel.launch(fit, [0.1], workers=2) == (2, (1, 4))
        with raises(accel.Error, "status 1"):
            accel.launch(lambda: 1 / 0)
    """
    words = python(text).finish().out
    assert "[rank 1] hello from 1" in words
    assert "ZeroDivisionError" in words


def test_the_manuals_loops_learn_the_same_line(launch, activated, tmp_path):
    shared, *loops = examples("accel-python.3", "python")
    assert len(loops) == 3
    for number, loop in enumerate(loops):
        (tmp_path / f"{number}.py").write_text(
            shared + loop + "print(f'{model.state_dict().popitem()[1].item():.2f}')"
        )
        assert launch("-n", 2, f"{number}.py", env=activated).finish().out.count("] 3.00\n") == 2


def test_it_installs_from_a_wheel_and_from_git_and_says_when_the_runtime_is_missing(
    start, tmp_path
):
    pip = [TORCH_PYTHON, "-m", "pip", "-q"]
    alone = ["--no-deps", "--no-build-isolation", "--no-index"]
    shutil.copytree(ROOT / "runtime/python", tmp_path / "source")
    subprocess.run([*pip, "wheel", *alone, "./source"], cwd=tmp_path, check=True)
    sources = {
        "wheel": next(tmp_path.glob("*.whl")),
        "git": f"git+file://{ROOT}#subdirectory=runtime/python",
    }
    for name, source in sources.items():
        subprocess.run(
            [*pip, "install", *alone, "--target", name, source], cwd=tmp_path, check=True
        )
        assert (tmp_path / name / "accel/py.typed").exists()
    example = [ROOT / "examples/train.py", "--samples", 256]
    job = start(TORCH_PYTHON, *example, env={"PYTHONPATH": "wheel", "PATH": "."}).finish(1)
    assert "Run the program with accel-launch, or put accel-launch in PATH" in job.err
    env = {"PYTHONPATH": "git", "PATH": str(BUILD / "bin"), "OMP_NUM_THREADS": "1"}
    injected = start(LAUNCHER, TORCH_PYTHON, *example, env={"PYTHONPATH": "wheel"})
    assert start(TORCH_PYTHON, *example, env=env).finish().digest == injected.finish().digest


def test_a_run_follows_its_folder_and_load_passes_over_what_is_no_checkpoint(python):
    text = """
        import warnings

        model = nn.Linear(4, 1)
        in_folder("run")
        with accel.Run(model, sgd(model), rows(8), micro_batch=2) as run:
            train(run, model, lambda step: step.number == 2 and not Path("run").rename("moved"))
            assert run.save_as("end") == Path("moved/checkpoints/end").resolve()
        Path("moved/checkpoints/step-99").mkdir()
        with warnings.catch_warnings(record=True) as said:
            accel.load(loaded := nn.Linear(4, 1), run.folder)
        assert digest(loaded) == digest(model)
        assert "step-99 is no checkpoint, and is passed over" in str(said[0].message)
    """
    python(text).finish()


def test_a_refused_name_for_a_logged_value_does_not_end_the_run(python):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(4), micro_batch=4, epochs=2) as run:
            for step in run:
                for log in (step.log, step.log_mean, run.log):
                    try:
                        log("x" * 64, 1)
                    except accel.UsageError as error:
                        print(error)
                for batch in step:
                    step.backward(model.weight.sum())
                step.update()
        done(run, model)
    """
    said = python(text).finish().out
    assert said.count("is no name for a logged value") == 2 * 3 and "done steps=2" in said
