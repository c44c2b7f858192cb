"""With training.shard = optimizer, accel.Run has the unsharded run's weights and checkpoints."""

import re

import pytest

from e2e.exchanges import IN_ROUNDS
from e2e.loopback import TOKEN
from e2e.saved_runs import RESTARTS, digests, resumes
from harness import ROOT, settings

SHARDED = {"training__shard": "optimizer"}
ONE_COPY = {**SHARDED, "training__shard_copies": 1}
IS_SHARDED = "the optimizer's state is sharded"

# A launch trains one run, so this one has a model for each optimizer.
EVERY_OPTIMIZER = """
from functools import partial
from torch import optim

def muon(parameters, lr):
    return optim.Muon([each for each in parameters if each.dim() == 2], lr)

kinds = [
    optim.AdamW, partial(optim.AdamW, fused=True), partial(optim.Adam, foreach=True, amsgrad=True),
    optim.SGD, partial(optim.SGD, momentum=0.9, nesterov=True), muon, optim.Adadelta, optim.Adamax,
    optim.Adagrad, partial(optim.RMSprop, momentum=0.5, centered=True), optim.NAdam, optim.RAdam,
    partial(optim.Adafactor, eps=(1e-7, 1e-3)), Counted,
]
models = nn.ModuleList(Awkward() for _ in kinds)
optimizers = [kind(model.parameters(), 0.01) for kind, model in zip(kinds, models)]
for model in models[1::2]:  # state from before the run, of which rank 0's counts
    model.tied.bias.grad = torch.full([4], 1.0 + int(os.environ.get("RANK", 0)))
for optimizer in optimizers[1::2]:
    optimizer.step()
models.zero_grad()

options = dict(micro_batch=4, global_batch=20, steps=8, clip_norm=1, batch_norm="all")
with accel.Run(models, optimizers, Noisy(52), **options) as run:
    for step in run:
        die_once(run, step, int(os.environ.get("KILL", 0)))
        for model in models if step.number == 4 else ():
            model.first.bias.requires_grad_(False)
        for x, y in step:
            step.backward(sum(mse_loss(model(x), y) for model in models))
        step.update()
        if step.number == int(os.environ.get("STOP", 0)):
            os.kill(os.getpid(), signal.SIGINT)
        gradients = sum(each.grad is not None for each in models.parameters())
    run.save_as("end")
states = sum(each.requires_grad for optimizer in optimizers for each in optimizer.state)
print(f"gradients={gradients} states={states}")
print(f"digest={digest(models)}_{saved_digest(run)}")
"""


def counts(job, what):
    return [int(each) for each in re.findall(rf"{what}=(\d+)", job.finish().out)]


def test_every_optimizer_has_its_bits_on_any_workers_and_machines(
    python, meeting, activated, tmp_path
):
    alone = python(EVERY_OPTIMIZER, n=1, folder="alone")
    (whole,) = counts(alone, "states")
    for n, copies, values in [(2, 1, IN_ROUNDS), (3, 2, {}), (5, 2, IN_ROUNDS)]:
        job = python(
            EVERY_OPTIMIZER, n, f"on-{n}", training__shard_copies=copies, **SHARDED, **values
        )
        assert digests(job) == digests(alone)
        assert ("go in rounds" in job.err) == bool(values)
        assert sum(counts(job, "states")) == copies * whole
        assert counts(job, "gradients") == [0] * n

    program = ["--run-dir", "apart", "-n", 2, tmp_path / "program0.py"]
    env = {**activated, "ACCEL_TOKEN": TOKEN}
    nodes = [meeting.node(2, *program, rank=rank, env=env, **SHARDED) for rank in (0, 1)]
    assert digests(nodes[1]) == digests(nodes[0]) == digests(alone)
    assert IS_SHARDED in nodes[0].err


def test_sharding_is_switched_at_resumes_and_a_kill_costs_no_step(python):
    alone = python(EVERY_OPTIMIZER, n=1, folder="alone")
    python(EVERY_OPTIMIZER, n=1, env={"STOP": "2"}).finish(130)
    job = python(
        EVERY_OPTIMIZER, n=3, env={"KILL": "5", "STOP": "6"}, **SHARDED, **RESTARTS
    ).finish(130)
    assert resumes(job) == [2, 4] and IS_SHARDED in job.err
    job = python(EVERY_OPTIMIZER, n=1)
    assert digests(job) == digests(alone)
    assert resumes(job) == [6]


@pytest.mark.parametrize(
    ("optimizer", "n"), [("adamw", 3), ("sgd", 2), ("adafactor", 2), ("muon", 5)]
)
def test_the_example_has_its_unsharded_digest(launch, activated, optimizer, n):
    program = [
        ROOT / "examples/train.py",
        "--samples",
        1500,
        "--hidden",
        16,
        "--optimizer",
        optimizer,
    ]
    alone = launch("--run-dir", "alone", *program, env=activated)
    flags = settings(**(ONE_COPY if n == 2 else SHARDED))
    job = launch("-n", n, "--run-dir", "run", *flags, *program, env=activated)
    assert job.finish().digest == alone.finish().digest
    assert IS_SHARDED in job.err


LOOKING = """
    import pickle

    model = Awkward()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    norms = lambda: [p.grad.norm().item() for p in model.parameters() if p.grad is not None]
    with accel.Run(model, optimizer, Noisy(52), micro_batch=4, global_batch=12, epochs=2,
        batch_norm="all") as run:
        for step in run:
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            if step.number == 2 and run.rank == 0:  # the others must still send their parts
                step.sync()
                print("norms", norms())
            elif step.number > 2:
                step.sync()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if step.number == 7:
                break
            before, versions = norms(), [each._version for each in model.first.parameters()]
            step.update()
            assert step.number <= 2 or norms() == before
            assert all(each._version > old for each, old in zip(model.first.parameters(), versions))
            if run.workers > 1:
                with raises(accel.UsageError, "state_dict() would have only this worker's part"):
                    optimizer.state_dict()
    print(f"digest={digest(model)}_{saved_digest(run)}")
    for call, work in {
        "state_dict()": optimizer.state_dict,
        "step() after the run": optimizer.step,
        "copy or pickle": lambda: pickle.dumps(optimizer),
    }.items() if run.workers > 1 else ():
        with raises(accel.UsageError, f"the optimizer's {call} would have only this worker's part"):
            work()
"""


def test_a_program_that_syncs_sees_the_whole_gradient_and_never_a_part_of_the_state(python):
    alone = python(LOOKING, n=1, folder="alone", **SHARDED)
    job = python(LOOKING, n=3, **ONE_COPY, **IN_ROUNDS)
    assert digests(job) == digests(alone)
    assert re.search("norms .*", job.out)[0] == re.search("norms .*", alone.out)[0]
    assert job.err.count("step.sync() may read .grad, so every worker gets the whole mean") == 1
    assert job.err.count(".grad is None after step.update() unless step.sync() was called") == 1


def test_what_cannot_be_sharded_is_refused_by_name_even_on_one_worker(python):
    text = """
        import itertools
        from torch.optim.optimizer import register_optimizer_step_post_hook
        from transformers.optimization import Adafactor, AdafactorSchedule

        class Mine(torch.optim.SGD):
            pass

        class Noise(Counted):
            def step(self):
                torch.rand(1)

        def clip(*_):
            pass

        model, folders = nn.Linear(4, 1), itertools.count()

        def go(optimizer, after=lambda step: None, shard="optimizer", **options):
            in_folder(next(folders))
            with accel.Run(model, optimizer, rows(8), micro_batch=2,
                settings={"training.shard": shard}, **options) as run:
                train(run, model, after)

        with raises(accel.UsageError, "cannot shard __main__.Mine: accel has not tested that"):
            go(mine := Mine(model.parameters()))
        go(mine, shard="off")
        mine.treats_parameters_apart = True
        mine.register_step_pre_hook(clip)
        go(mine)

        hooked = "its step hook clip would see only a part"
        with raises(accel.UsageError, hooked):
            (optimizer := sgd(model)).register_step_pre_hook(clip)
            go(optimizer)
        with raises(accel.UsageError, hooked):
            go(optimizer := sgd(model), lambda step: not optimizer.register_step_post_hook(clip))
        with raises(accel.UsageError, hooked), register_optimizer_step_post_hook(clip):
            go(sgd(model))
        with raises(accel.UsageError, "its step method has been replaced"):
            (optimizer := sgd(model)).step = clip
            go(optimizer)
        go(optimizer := sgd(model), scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))
        with raises(accel.UsageError, "cannot shard Noise: its step draws random numbers"):
            go(Noise(model.parameters(), 0.1))
        with raises(accel.UsageError, "AdafactorSchedule reads the optimizer's state"):
            go(optimizer := Adafactor(model.parameters()), scheduler=AdafactorSchedule(optimizer))
        with raises(accel.UsageError, "a group mixes torch.bfloat16 and torch.float32"):
            model = Awkward()
            go(torch.optim.Adafactor(model.parameters()))
        with raises(accel.UsageError, '"0.weight" and "1.weight", which overlap in memory'):
            model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(4, 1))
            model[1].weight.data = model[0].weight.data.t()
            go(sgd(model))
    """
    python(text).finish()


def test_a_plain_value_that_the_program_changes_in_its_part_is_refused(python):
    text = """
        model = nn.Linear(4, 1)
        optimizer = Counted(model.parameters(), 0.1)
        with accel.Run(model, optimizer, rows(8), micro_batch=2) as run:
            train(run, model, lambda step: next(iter(optimizer.state.values())).update(count=0))
    """
    job = python(text, n=2, supervisor__max_restarts=0, **ONE_COPY).finish(1)
    assert "a value in the optimizer's state that is no tensor was changed outside" in job.err


def test_a_lack_of_memory_names_the_setting(python):
    text = """
        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(8), micro_batch=2) as run:
            train(run, model, lambda step: torch.empty(1 << 60, dtype=torch.uint8))
    """
    job = python(text, n=2, supervisor__max_restarts=0).finish(1)
    advice = "training.shard = optimizer with training.shard_copies = 1 divides the optimizer's"
    assert re.search(f"(?s)root cause.*can't allocate memory.*{advice}", job.err)
