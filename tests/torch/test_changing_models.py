"""Programs that change their model behind the run's back are saved rightly, or told."""

import signal

from e2e.saved_runs import RESTARTS, digests, resumes


def test_the_best_weights_are_saved_however_they_are_loaded(python):
    text = """
        def by_data(best):
            for name, tensor in model.state_dict(keep_vars=True).items():
                tensor.data = best[name].clone()

        ways = [lambda best: model.load_state_dict(best), by_data,
            lambda best: model.load_state_dict(copy.deepcopy(best), assign=True)]
        for number, load in enumerate(ways):
            for place in ("top", "inside", "after"):
                model = Awkward()
                best, wanted = copy.deepcopy(model.state_dict()), digest(model)
                in_folder(f"{place}{number}")
                with accel.Run(model, sgd(model, 0.01), rows(80), micro_batch=2, global_batch=4,
                    settings={"checkpoint.every_steps": 1}, batch_norm="first") as run:
                    for step in run:
                        if (place, step.number) != ("top", 3):
                            for x, y in step:
                                step.backward(mse_loss(model(x), y))
                        if place == "after" or step.number < 3:
                            step.update()
                        if step.number == 3:
                            load(best)
                            break
                accel.load(saved := Awkward(), run.folder)
                assert digest(saved) == digest(model) == wanted, (place, number)
    """
    assert "Warning" not in python(text).finish().err


def test_what_would_depend_on_the_workers_is_named(python):
    text = """
        import warnings

        class Late(nn.Linear):
            def forward(self, x):
                self.register_buffer("mean", x.mean())
                return super().forward(x)

        class Extra(nn.Linear):
            total = 0.0

            def get_extra_state(self):
                return self.total

            def set_extra_state(self, total):
                self.total = total

            def forward(self, x):
                self.total += x.sum().item()
                return super().forward(x)

        class Lookup(nn.Embedding):
            def forward(self, x):
                return super().forward((x > 0).long()).sum(1)

        for model, words in [
            (Late(4, 1), '"mean" was not there'),
            (Extra(4, 1), "extra_state. changes in the micro-batches"),
            (Lookup(2, 1, max_norm=0.01), '"weight" changes in the micro-batches'),
        ]:
            with warnings.catch_warnings(record=True, action="always") as caught:
                with accel.Run(model, sgd(model), rows(12), micro_batch=2, global_batch=4) as run:
                    train(run, model)
            assert [words in str(each.message) for each in caught] == [True], caught

        model = nn.Linear(4, 1)
        with raises(accel.UsageError, '"bias" was added or replaced'):
            with accel.Run(model, sgd(model), rows(12), micro_batch=4) as run:
                train(run, model, lambda _: setattr(model, "bias", nn.Parameter(torch.ones(1))))
        model = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 1))
        with raises(accel.UsageError, '"1.bias" was added or replaced'):
            with accel.Run(model, sgd(model), rows(12), micro_batch=4) as run:
                train(run, model, lambda _: setattr(model[1], "bias", model[0].bias))
        for wrap in (torch.compile, nn.Sequential):
            with raises(accel.UsageError, "the plain model"):
                accel.Run(wrap(nn.DataParallel(model)), sgd(model), rows(12))
    """
    python(text).finish()


FREEZING = """
    class Counting(torch.optim.SGD):
        def step(self):
            self.state["count"] = self.state.get("count", 0) + 1
            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is not None:
                    parameter.data -= parameter.grad / (10 + self.state["count"])

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    with accel.Run(model, Counting(model.parameters()), rows(64), micro_batch=4,
        global_batch=8) as run:
        model.train()
        for step in run:
            if step.number == 3:
                model[0].requires_grad_(False).eval()
            die_once(run, step, KILL)
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            step.update()
    done(run, model)
"""


def test_a_modules_mode_and_an_optimizers_own_keys_survive_a_crash(python):
    alone = python(FREEZING.replace("KILL", "0"))
    job = python(FREEZING.replace("KILL", "6"), n=2, **RESTARTS)
    assert digests(job) == digests(alone)
    assert resumes(job) == [5]


def test_what_a_program_does_as_it_leaves_does_no_harm(python):
    text = """
        def fit(folder, steps, leave=None):
            torch.manual_seed(0)
            last = nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))
            model, counter = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), last), Counter()
            counter.state_dict = lambda: {"at": time.time_ns(), "strided": torch.ones(1, 3)[:, 0]}
            in_folder(folder)
            with accel.Run(model, sgd(model), rows(64), micro_batch=4, steps=steps,
                state={"c": counter}) as run:
                for step in run:
                    for x, y in step:
                        step.backward(mse_loss(model(x), y))
                    if leave and step.number == 5:
                        leave(model, x)
                        break
                    step.update()
                    model.train(step.number < step.total)
            return digest(model), Path(folder, "checkpoints/latest/model.safetensors").read_bytes()

        short = fit("extended", 4)
        assert fit("extended", 8) == fit("unbroken", 8)
        assert fit("forward", 8, lambda model, x: model(x)) == short
        strip = nn.utils.parametrize.remove_parametrizations
        fit("stripped", 8, lambda model, x: strip(model[2], "weight"))
        assert Path("stripped/checkpoints/step-4").exists()
    """
    words = python(text).finish().err
    assert words.count("Warning") == words.count('"2.weight" is new') == 1


def test_a_resize_does_not_wait_for_ever_for_a_program_to_close_its_run(python, ctl):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(8), micro_batch=2, steps=10**9) as run:
            try:
                train(run, model, lambda step: step.number == 1 and print("under way"))
            finally:
                time.sleep(600)
    """
    job = python(text, n=1, supervisor__grace="0.2s")
    job.says("under way")
    ctl("resize", 2, "run").finish()


def test_a_step_is_not_given_up_for_a_rescue_that_would_be_refused(python):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(80), micro_batch=2, global_batch=4) as run:
            for step in run:
                model.load_state_dict(copy.deepcopy(model.state_dict()))
                if step.number == 3:
                    print("in step 3")
                    while not is_hurried():
                        time.sleep(0.01)
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.update()
    """
    job = python(text, n=1, supervisor__grace="8s")
    job.says("in step 3")
    job.send(signal.SIGTERM)
    assert "step 3 is saved" in job.finish(143).err
    assert "Traceback" not in job.err
