"""Ordinary habits give the right result, or are named. None is silently wrong."""

import re

from e2e.saved_runs import digests
from harness import ROOT, json_lines


def test_batch_norm_is_within_three_points_of_plain_pytorch_on_any_workers(launch, activated):
    script = ROOT / "tests/torch/scripts/batch_norm_lag.py"
    jobs = [launch("-n", n, script, "all", env=activated) for n in (1, 3)]
    assert digests(jobs[0]) == digests(jobs[1])
    ours, plain = map(float, re.search(r"accel=(\S+) plain=(\S+)", jobs[1].out).groups())
    assert plain > 0.75
    assert abs(ours - plain) <= 0.03


def test_batch_norms_statistics_are_a_plain_loops(python):
    text = """
        class Layers(nn.Module):
            def __init__(self):
                super().__init__()
                self.twice, self.rarely = nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4)
                self.averaging, self.frozen = nn.BatchNorm1d(4, momentum=None), nn.BatchNorm1d(4)
                self.stateless = nn.BatchNorm1d(4, track_running_stats=False)
                self.frozen.eval()

            def forward(self, x):
                out = self.twice(x) + self.twice(x * 3 + 1) + self.frozen(x) + self.stateless(x)
                if x[0, 0] > 0:
                    out = out + self.rarely(x + 5) + self.averaging(x * 2 - 1)
                return out.sum(1, keepdim=True)

        model, plain = Layers(), Layers()
        for x, _ in torch.utils.data.DataLoader(rows(70), 4):
            plain(x)
        with warned(), accel.Run(model, sgd(model, 0), rows(70), micro_batch=4, global_batch=20,
            batch_norm="all", settings={"training.shuffle": "off"}) as run:
            train(run, model)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert 0 < model.rarely.num_batches_tracked < 18
    """
    python(text, n=3).finish()


def test_token_weights_cost_no_more_skipped_steps_than_gradscaler_has(python):
    text = """
        def loss_of(model, x):
            with torch.autocast("cpu", torch.float16):
                return (model(x).float() - 1).square().mean()

        def fresh():
            model = nn.Linear(1, 1, bias=False)
            nn.init.zeros_(model.weight)
            return model, sgd(model, 0.01)

        def fit(**options):
            (model, optimizer), skipped = fresh(), 0
            with accel.Run(model, optimizer, tokens, micro_batch=1, loss_scale="dynamic",
                **options) as run:
                for step in run:
                    for x in step:
                        step.backward(loss_of(model, x), 8192)
                    skipped += not step.update()
            return skipped, model.weight.item()

        tokens, scaler, theirs = torch.ones(32, 8192, 1), torch.amp.GradScaler("cpu"), 0
        model, optimizer = fresh()
        for x in tokens:
            optimizer.zero_grad()
            before = scaler.get_scale()
            scaler.scale(loss_of(model, x)).backward()
            scaler.step(optimizer)
            scaler.update()
            theirs += scaler.get_scale() < before
        with warned():
            assert fit(weighting="gradient") == (theirs, model.weight.item())
            assert fit(weighting="loss")[0] == theirs + 13
        with warned('pass weighting="gradient"'):
            fit()
    """
    python(text).finish()


def test_the_mean_gradient_can_be_seen_and_changed_before_it_is_applied(
    keeps_the_promise, tmp_path
):
    text = """
        model, data = nn.Linear(4, 1), rows(12)
        model.register_buffer("norms", torch.zeros(()))
        plain = copy.deepcopy(model)
        with accel.Run(model, sgd(model), data, micro_batch=5, global_batch=12, epochs=3,
            weighting="gradient") as run:
            for step in run:
                for x, y in step:
                    step.backward(loss := mse_loss(model(x), y))
                    step.log_mean("again", loss)
                    step.log("last", len(x))
                before = digest(model)
                assert step.sync() and step.sync() and digest(model) == before
                mse_loss(plain(data.tensors[0]), data.tensors[1]).backward()
                torch.testing.assert_close(model.weight.grad, plain.weight.grad)
                for each in (model, plain):
                    nn.utils.clip_grad_value_(each.parameters(), 0.1)
                for each in (model, plain):
                    each.norms += each.weight.grad.norm()
                assert step.update()
                sgd(plain).step()
                plain.zero_grad()
                torch.testing.assert_close(model.state_dict(), plain.state_dict())
        done(run, model)
    """
    keeps_the_promise(text, [])
    for line in json_lines(tmp_path / "run/metrics.jsonl"):
        assert line["user"] == {"again": line["loss"], "last": 2}


def test_habits_that_may_be_harmless_draw_one_warning(python):
    text = """
        import torch.distributed as dist
        from torch.nn.utils import clip_grad_norm_

        def fit(model, inside=lambda x: None, before_update=lambda step: None, count=16, **options):
            with accel.Run(model, sgd(model), rows(count), micro_batch=4, global_batch=8,
                **options) as run:
                for step in run:
                    for x, y in step:
                        step.backward(mse_loss(model(x), y))
                        inside(x)
                    before_update(step)
                    step.update()

        line, normed = nn.Linear(4, 1), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.new_group([0])
        for collective in (dist.all_reduce, lambda x: dist.broadcast(x, 0, group)):
            with warned("a torch.distributed collective"):
                fit(line, inside=collective)
        with warned("clip_grad_norm_ found no gradient"):
            fit(line, before_update=lambda step: clip_grad_norm_(line.parameters(), 1), count=8)
        with warned('pass batch_norm="all"'):
            fit(normed)
        with warned("set training.last_window = drop"), raises(ValueError, "more than 1 value"):
            fit(normed, count=13, batch_norm="all")
        with warned():
            fit(normed, count=13, batch_norm="all", settings={"training.last_window": "drop"})
            fit(normed.eval())
            fit(line, before_update=lambda step: (dist.barrier(), step.sync(),
                clip_grad_norm_(line.parameters(), 1)))
            clip_grad_norm_(line.parameters(), 1)
        dist.destroy_process_group()
    """
    python(text).finish()


def test_what_is_not_supported_is_refused_by_name(python):
    text = """
        import torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        def refused(words, model, body=None, **options):
            with raises(accel.UsageError, words):
                with accel.Run(model, sgd(model), rows(8), micro_batch=4, **options) as run:
                    for step in run:
                        body(step)

        def twice(step):
            for x, y in step:
                line(x).mean().backward()
                step.backward(line(x).mean())

        def unapplied(step):
            for x, y in step:
                step.backward(line(x).mean())
            step.sync()

        def holding(register, tensor):
            getattr(model := nn.Linear(4, 1), register)("odd", tensor)
            return model

        line, wave = nn.Linear(4, 1), torch.ones(2, dtype=torch.complex64)
        refused("a second backward pass", line, twice)
        refused("a second backward pass", line, twice, weighting="gradient", loss_scale=4)
        refused("without step.update()", line, unapplied)
        refused("`batch_norm` is 'all' or 'first', not True", line, batch_norm=True)
        refused('"odd" is complex', holding("register_parameter", nn.Parameter(wave)))
        refused('"odd" is complex', holding("register_buffer", wave))
        refused("float8", holding("register_buffer", torch.ones(2).to(torch.float8_e4m3fn)))
        refused("on meta", nn.Linear(4, 1, device="meta"))
        refused("call the model once", nn.LazyLinear(1))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        refused("0 is sharded (FSDPModule)", nn.Sequential(fully_shard(nn.Linear(4, 1))))
        wrapped = FullyShardedDataParallel(nn.Linear(4, 1), device_id=torch.device("cpu"))
        refused("the model is sharded (FullyShardedDataParallel)", wrapped)
        dist.destroy_process_group()
    """
    python(text).finish()


def test_wrappers_leave_no_trace_in_a_checkpoint_and_may_change_at_a_resume(python):
    text = """
        import safetensors
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        def build(wrap):
            torch.manual_seed(0)
            inner = nn.Sequential(wrap(nn.Linear(4, 4)), wrap(nn.Dropout()))
            return wrap(nn.Sequential(nn.BatchNorm1d(4), wrap(inner), nn.Linear(4, 1)))

        def fit(folder, wrap, after=lambda step: None):
            model = build(wrap)
            dropout = next(part for part in model.modules() if isinstance(part, nn.Dropout))
            in_folder(folder)
            with accel.Run(model, torch.optim.Adam(model.parameters()), rows(32), micro_batch=4,
                state={"average": build(wrap)}) as run:
                run.after_step(lambda step: step.number == 2 and dropout.eval())
                train(run, model, after)
            files = sorted(Path(folder).glob("checkpoints/latest/*.safetensors"))
            return digest(model), [list(safetensors.safe_open(each, "pt").keys()) for each in files]

        bare, compiled = lambda part: part, lambda part: torch.compile(part, backend="eager")
        plain = fit("plain", bare)
        leaves = lambda part: part if isinstance(part, nn.Sequential) else checkpoint_wrapper(part)
        for number, (first, then) in enumerate([(compiled, bare), (bare, compiled),
            (leaves, bare)]):
            with stopping_at(4) as stop:
                fit(number, first, stop)
            assert fit(str(number), then) == plain, number
            accel.load(loaded := build(first), "plain")
            assert digest(loaded) == plain[0]
    """
    python(text).finish()


def test_a_run_that_is_never_entered_does_not_block_the_next(python):
    text = """
        model = nn.Linear(4, 1)
        first = accel.Run(model, sgd(model), rows(12), micro_batch=2, global_batch=4, seed=5)
        second = accel.Run(model, sgd(model), rows(99), micro_batch=3, steps=7, clip_norm=1e-9,
            schedule=lambda tick, total: 0.5)
        assert (first.seed, second.seed) == (5, 0)
        with first:
            train(first, model)
        print(metrics(first, "samples"), metrics(first, "lr"))
    """
    for job in (python(text), python(text, n=2)):
        assert "[4, 4, 4] [0.1, 0.1, 0.1]" in job.finish().out
        assert "seed=5 shuffle=on last_window=keep clip_norm=off" in job.err


def test_the_generator_that_is_seeded_is_the_models_gpus(python):
    """Stand-ins take the place of four GPUs' generators."""
    text = """
        from accel._data.randomness import FORWARD, seed_all

        torch.cuda.default_generators = [torch.Generator().manual_seed(1) for _ in range(4)]
        torch.cuda.current_device = lambda: 0
        seed_all(77, FORWARD, torch.device("cuda", 3))
        assert [each.initial_seed() for each in torch.cuda.default_generators] == [77, 1, 1, 77]
    """
    python(text).finish()


def test_every_public_class_and_argument_has_documentation(python):
    text = """
        import inspect, re

        def check(name, function):
            assert function.__doc__, name
            for argument in set(inspect.signature(function).parameters) - {"self"}:
                assert re.search(rf"(?m)^ +\\*?{argument}: ", function.__doc__), (name, argument)

        for name in accel.__all__:
            public = getattr(accel, name)
            assert public.__doc__, name
            if inspect.isfunction(public) or public in (accel.Mean, accel.Sum):
                check(name, public)
            for member, value in vars(public).items():
                if not member.startswith("_") or (public, member) == (accel.Run, "__init__"):
                    check(member, value.fget if isinstance(value, property) else value)
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(2), micro_batch=2) as run:
            steps = []
            train(run, model, steps.append)
        for each in (run, *steps):
            for attribute in vars(each):
                assert attribute.startswith("_") or f" {attribute}: " in each.__doc__, attribute
    """
    python(text).finish()
