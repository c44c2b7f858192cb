"""The program's own scheduler: stepped once for each update, and saved."""

EVERY_KIND = """
    import transformers
    from torch.optim import lr_scheduler as lr
    from transformers import optimization

    KINDS = {
        "lambda": lambda o: lr.LambdaLR(o, [lambda t: 0.9**t, lambda t: 1 / (1 + t)]),
        "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda t: 0.9),
        "step": lambda o: lr.StepLR(o, 3),
        "multistep": lambda o: lr.MultiStepLR(o, [2, 7, 7]),
        "constant": lr.ConstantLR,
        "linear": lr.LinearLR,
        "exponential": lambda o: lr.ExponentialLR(o, 0.9),
        "polynomial": lambda o: lr.PolynomialLR(o, 12, 2),
        "cosine": lambda o: lr.CosineAnnealingLR(o, 12),
        "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
        "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 3, mode="exp_range", gamma=0.9),
        "one_cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=12),
        "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.StepLR(o, 2)], [6]),
        "warm_multistep": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.MultiStepLR(o, [2])],
            [7]),
        "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
        "two": lambda o: [lr.StepLR(o, 4), lr.ExponentialLR(o, 0.9)],
        "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.001, 9),
        "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1, factor=0.5),
        "greedy": lambda o: optimization.GreedyLR(o, patience=1, smooth=True, window_size=3),
        "adafactor": optimization.AdafactorSchedule,
    }
    EXTRA = {"cosine_with_min_lr": {"min_lr": 1e-3}, "cosine_warmup_with_min_lr": {"min_lr": 1e-3},
        "warmup_stable_decay": {"num_decay_steps": 4}}
    for name in transformers.SchedulerType:
        KINDS[f"hub_{name.value}"] = lambda o, name=name: transformers.get_scheduler(name, o, 2, 12,
            EXTRA.get(name.value))

    def make(kind):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}]
        optimizer = (optimization.Adafactor(model.parameters()) if kind == "adafactor"
            else torch.optim.SGD(groups, 0.05, momentum=0.5))
        return model, optimizer, KINDS[kind](optimizer)

    def fit(kind, folder, after=lambda step: None):
        model, optimizer, scheduler = make(kind)
        in_folder(folder)
        with accel.Run(model, optimizer, rows(48), micro_batch=4, scheduler=scheduler,
            settings={"training.shuffle": "off"}) as run:
            train(run, model, after)
        return digest(model), metrics(run, "lr")

    def plain_loop(kind):
        (model, optimizer, scheduler), rates = make(kind), []
        for x, y in torch.utils.data.DataLoader(rows(48), 4):
            optimizer.zero_grad()
            (loss := mse_loss(model(x), y)).backward()
            rates.append(float(optimizer.param_groups[0]["lr"]))
            optimizer.step()
            for each in scheduler if kind == "two" else [scheduler]:
                each.step(*[loss.item()] * ("plateau" in kind or "greedy" in kind))
        return digest(model), rates

    for kind in KINDS:
        with stopping_at(5) as stop:
            fit(kind, kind, stop)
        assert fit(kind, kind) == plain_loop(kind), kind
    print(len(KINDS))
"""


def test_every_scheduler_gives_a_plain_loops_weights_across_a_resume(python):
    assert int(python(EVERY_KIND).finish().out) >= 30


def test_a_plateau_on_the_validation_loss_keeps_the_promise(keeps_the_promise):
    text = """
        model = nn.Linear(4, 1)
        optimizer = sgd(model, 0.2)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        run = accel.Run(model, optimizer, rows(72), micro_batch=2, global_batch=6,
            scheduler=plateau, step_scheduler=False)

        @run.after_step
        def validate(step):
            plateau.step(run.evaluate(lambda b: mse_loss(model(b[0]), b[1]), rows(9)))
            for number in KILLS:
                die_once(run, step, number)

        with run:
            train(run, model)
        assert plateau.last_epoch == 12 and optimizer.param_groups[0]["lr"] < 0.05
        done(run, model)
    """
    keeps_the_promise(text, [6], restarts=True)


def test_a_skipped_step_leaves_it_and_what_would_fight_it_is_refused(python):
    text = """
        from torch.optim.lr_scheduler import ExponentialLR, StepLR

        def fit(make=lambda o: ExponentialLR(o, 0.5), after=lambda step: None, rate=1, **options):
            global scheduler
            model = nn.Linear(4, 1)
            optimizer = sgd(model, rate)
            scheduler = make(optimizer)
            with accel.Run(model, optimizer, rows(8), micro_batch=2, scheduler=scheduler,
                **options) as run:
                for step in run:
                    for x, y in step:
                        step.backward(mse_loss(model(x), y), weight=step.number != 2)
                    step.update()
                    after(step)
            return metrics(run, "lr")

        assert fit() == [1, 0.5, 0.5, 0.25]
        with raises(accel.UsageError, "the program has stepped its ExponentialLR"):
            fit(after=lambda step: scheduler.step())
        with warned("the ExponentialLR was never stepped"):
            assert fit(step_scheduler=False) == [1] * 4
        with raises(accel.UsageError, "takes the place of `schedule`"):
            fit(schedule="cosine")
        with raises(accel.UsageError, "a str is no scheduler"):
            fit(lambda o: "cosine")
        with raises(accel.UsageError, "an optimizer that the run does not have"):
            fit(lambda o: StepLR(sgd(nn.Linear(1, 1)), 1))
        with raises(accel.SettingsError, "because its scheduler sets the rate"):
            fit(settings={"scheduler.learning_rate": 0.3})
        in_folder("changed")
        with stopping_at(3) as stop:
            fit(after=stop)
        for words, change in [
            ("gamma was 0.5 and is now 0.9", dict(make=lambda o: ExponentialLR(o, 0.9))),
            ("class was ExponentialLR and is now StepLR", dict(make=lambda o: StepLR(o, 1))),
            ("base_lrs was [1] and is now [2]", dict(rate=2)),
        ]:
            with raises(accel.SettingsError, words):
                fit(**change)
        assert fit() == [1, 0.5, 0.5, 0.25]
    """
    python(text).finish()


def test_a_scheduler_that_one_rank_steps_fails_the_run(python):
    text = """
        model = nn.Linear(4, 1)
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with accel.Run(model, optimizer, rows(8), micro_batch=2, scheduler=scheduler,
            step_scheduler=False) as run:
            train(run, model, lambda step: run.rank == 0 and scheduler.step())
    """
    words = python(text, n=2).finish(1).err
    assert 'rank 0 has "the rate 0.05 for group 0" where rank 1 has "the rate 0.1 for' in words
