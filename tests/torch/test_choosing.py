"""training.skip_steps and forks, with each kind of data."""

import pytest

KINDS = """
    import subprocess
    from torch.utils.data import BatchSampler, RandomSampler

    class Replayed:
        def __init__(self, items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    class Seeking(Replayed):
        at = 0

        def __iter__(self):
            while self.at < len(self.items):
                self.at += 1
                yield self.items[self.at - 1]

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    def kinds(items):
        sizes = dict(micro_batch=2, global_batch=4)
        groups = BatchSampler(RandomSampler(items), 2, False)
        return {
            "indexed": dict(dataset=items, **sizes),
            "sampled": dict(dataset=items, sampler=RandomSampler(items), **sizes),
            "grouped": dict(dataset=items, batch_sampler=groups, batches_per_step=2),
            "replayed": dict(dataset=Replayed(items), **sizes),
            "sought": dict(dataset=Seeking(items), **sizes),
        }

    def fit(folder, options, stop=0, **more):
        '''Gives the digest, and the items of each step that has computed any.'''
        torch.manual_seed(0)
        model, seen, options = nn.Linear(1, 1), {}, copy.deepcopy(options)
        in_folder(folder)
        with accel.Run(model, sgd(model, 0.001), **{"epochs": 2, **options, **more}) as run:
            for step in run:
                for x in step:
                    seen.setdefault(step.number, []).extend(x.tolist())
                    step.backward(model(x[:, None].float() + torch.rand(())).square().mean())
                step.update()
                if step.number == stop:
                    os.kill(os.getpid(), signal.SIGINT)
        return digest(model), seen

    def stopped(*arguments, **more):
        with raises(SystemExit, "130"):
            fit(*arguments, **more)

    def fork(parent, step, name):
        subprocess.run(["accel-ctl", "fork", parent, str(step), name], check=True)
        return name
"""


def test_every_kind_of_data_passes_over_skipped_steps(python):
    text = f"""{KINDS}
    skips = dict(settings={{"training.skip_steps": "2,4-6"}})
    for kind, options in kinds(list(range(18))).items():
        _, every = fit(kind, options)
        result, seen = fit(kind + "-skips", options, loader_workers=1, **skips)
        assert seen == {{step: every[step] for step in (1, 3, 7, 8, 9, 10)}}, (kind, seen)
        for stop in (2, 4, 5):
            stopped(f"{{kind}}-{{stop}}", options, stop, **skips)
            assert fit(f"{{kind}}-{{stop}}", options, **skips)[0] == result, (kind, stop)
    """
    python(text).finish()


def test_a_stream_that_ends_in_a_skipped_step_keeps_the_promise(keeps_the_promise):
    text = """
    def collate(items):
        assert not any(x.isnan().any() for x, _ in items)
        return torch.utils.data.default_collate(items)

    class Spoiled:
        def __iter__(self):
            return iter([*rows(12), *[(torch.full((4,), torch.nan), torch.ones(1))] * 7])

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    with accel.Run(model, sgd(model), Spoiled(), micro_batch=2, global_batch=6, steps=6,
        collate=collate, loader_workers=LOADERS, batch_norm="all",
        settings={"training.skip_steps": "3-4"}) as run:
        for step in run:
            for number in KILLS:
                die_once(run, step, number)
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            assert step.update() == (step.number not in (3, 4))
    assert metrics(run, "samples") == [6, 6, 6, 1, 6, 6]
    done(run, model)
    """
    keeps_the_promise(text, [4], 1)


@pytest.mark.alarms
def test_a_fork_may_change_the_seed_the_batch_or_the_data_of_every_kind(python):
    text = f"""{KINDS}
    def items(seen, steps):
        return [item for step in steps for item in seen[step]]

    for kind, options in kinds(list(range(18))).items():
        streams = kind in ("replayed", "sought")
        result, every = fit(kind + "-whole", options)
        stopped(kind, options, 2)
        assert fit(fork(kind, 2, kind + "-same"), options)[0] == result, kind

        _, fresh = fit(kind + "-fresh", options, seed=1)
        _, seen = fit(fork(kind, 2, kind + "-seed"), options, seed=1)
        assert seen == {{step: fresh[step] for step in range(3, 11)}}, kind

        larger = dict(batches_per_step=3) if kind == "grouped" else dict(global_batch=6)
        _, seen = fit(fork(kind, 2, kind + "-batch"), options, **larger)
        rest = items(every, range(1, 6))[12 if streams else 6 :]
        assert items(seen, [3] if streams else [3, 4]) == rest, (kind, seen)

        other = kinds(list(range(100, 114)))[kind]
        result, seen = fit(fork(kind, 2, kind + "-data"), other)
        assert sorted(items(seen, range(3, 7))) == list(range(100, 114)), (kind, seen)
        stopped(fork(kind, 2, kind + "-broken"), other, 3)
        assert fit(kind + "-broken", other)[0] == result, kind

    weights = torch.ones(18)
    def weighted(weights):
        sampler = torch.utils.data.WeightedRandomSampler(weights, 18)
        return dict(kinds(list(range(len(weights))))["sampled"], sampler=sampler)
    _, every = fit("weighted-whole", weighted(weights))
    stopped("weighted", weighted(weights), 2)
    _, seen = fit(fork("weighted", 2, "reweighted"), weighted(torch.eye(18)[5]))
    assert (seen[3], seen[6]) == (every[3], [5] * 4)
    assert max(fit(fork("weighted", 2, "shrunk"), weighted(weights[:3]))[1][3]) < 3
    """
    job = python(text).finish()
    assert job.err.count("it gives other items, so epoch 0 begins again") == 4
    assert job.err.count("stays the parent's, though it now gives another") == 1


def test_a_fork_with_hooks_due_compares_its_stream_to_the_end_although_it_is_stopped(python):
    text = f"""{KINDS}
    class Interrupting(Replayed):
        # A second Ctrl-C would end the process.
        unsent = [signal.SIGINT]

        def __iter__(self):
            if self.unsent:
                os.kill(os.getpid(), self.unsent.pop())
            yield from self.items

    def with_hook(folder, stream, hook):
        in_folder(folder)
        model = nn.Linear(1, 1)
        with accel.Run(model, sgd(model), stream, micro_batch=2, global_batch=4, epochs=1) as run:
            run.after_step(hook)
            for step in run:
                for x in step:
                    seen.extend(x.tolist())
                    step.backward(model(x[:, None].float() / 100).square().mean())
                step.update()

    import itertools, types
    from accel._data import reader
    # With this clock the reader looks for a stop after every micro-batch.
    ticks = itertools.count(0, 0.6 * reader._SECONDS_BETWEEN_REPORTS)
    reader.time = types.SimpleNamespace(monotonic=ticks.__next__)
    seen, others = [], list(range(100, 114))
    with raises(ZeroDivisionError, ""):
        with_hook("parent", Replayed(list(range(18))), lambda step: 1 / (step.number - 3))
    with raises(SystemExit, "130"):
        with_hook(fork("parent", 3, "child"), Interrupting(others), lambda step: None)
    seen.clear()
    with_hook("child", Replayed(others), lambda step: None)
    assert seen == others, seen
    """
    python(text).finish()
