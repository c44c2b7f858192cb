"""Gradients that leave during the backward pass, and the mean that `.grad` is a view of."""

import re

# Its weights fill more buckets than the ring has slots.
WIDE = """
from torch.utils.checkpoint import checkpoint

ROUNDS = {"training.dealing": "rounds", "training.bucket_kib": 4}

def unpacking(function):
    '''Calls it inside the backward pass, in a way that accel cannot see.'''
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: [function(x), x][1])

class Wide(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.held = reentrant, []
        self.first, self.shared, self.tied = nn.Linear(4, 48), nn.Linear(48, 48), nn.Linear(48, 48)
        self.last, self.unused = nn.Linear(48, 1), nn.Linear(48, 48)
        self.tied.weight = self.shared.weight

    def look(self, _):
        self.held.append(self.last.weight.grad is not None)

    def forward(self, x):
        with unpacking(self.look):
            x = self.first(x)
        for _ in range(2):
            if self.reentrant is None:
                x = self.shared(x)
            else:
                x = checkpoint(self.shared, x, use_reentrant=self.reentrant)
        return self.last(self.tied(x.tanh()))

def trained(name, settings, backward, **options):
    in_folder(name)
    model = Wide(**options)
    optimizer = torch.optim.AdamW(model.parameters())
    with accel.Run(
        model, optimizer, rows(20), micro_batch=1, global_batch=5, settings=settings
    ) as run:
        for step in run:
            for x, y in step:
                backward(step, model, mse_loss(model(x), y))
            step.update()
    return model

def usual(step, model, loss):
    step.backward(loss)
"""


def test_a_gradient_leaves_early_only_if_the_graph_shows_it_finished_and_the_bits_stay(python):
    job = python(
        WIDE
        + """
def twice(step, model, loss):
    model.last.weight.square().sum().backward()
    step.backward(loss)

def weighted(step, model, loss):
    step.backward(loss, weight=int(loss * 100) % 3)

def hooked(step, model, loss):
    def double(parameter):
        parameter.grad *= 2
    hook = model.last.bias.register_post_accumulate_grad_hook(double)
    step.backward(loss)
    hook.remove()

def watched(step, model, loss):
    hook = model.first.bias.register_hook(lambda each: each * model.last.bias.grad)
    step.backward(loss)
    hook.remove()

def clamped(step, model, loss):
    def clamp():
        model.last.weight.grad.clamp_(-0.01, 0.01)
    loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(clamp))
    step.backward(loss)

def fused(step, model, loss):
    # The inner pass comes first, and reaches a parameter that the outer graph lacks.
    step.backward(checkpoint(lambda x: x * model.unused.bias.sum(), loss, use_reentrant=True))

def fused_and_shared(step, model, loss):
    step.backward(checkpoint(lambda x: x * model.last.bias.sum(), loss, use_reentrant=True))

def retried(step, model, loss):
    with unpacking(lambda _: 1 / 0):
        failing = loss.square()
    with raises(ZeroDivisionError, ""):
        step.backward(failing)
    step.backward(mse_loss(model(torch.ones(1, 4)), torch.ones(1, 1)))

cases = {
    "usual": (usual, {}, True),
    "weighted": (weighted, {}, True),
    "recomputed": (usual, {"reentrant": False}, True),
    "reentrant": (usual, {"reentrant": True}, False),
    "twice": (twice, {}, False),
    "hooked": (hooked, {}, False),
    "watched": (watched, {}, False),
    "clamped": (clamped, {}, False),
    "fused": (fused, {}, True),
    "fused-and-shared": (fused_and_shared, {}, False),
    "retried": (retried, {}, True),
}
for name, (backward, options, is_early) in cases.items():
    ranges, rounds = (
        trained(f"{name}-{len(each)}", each, backward, **options) for each in ({}, ROUNDS)
    )
    assert digest(ranges) == digest(rounds) != digest(Wide()), name
    assert set(ranges.held) == {True} and set(rounds.held) == {not is_early}, name
    assert torch.equal(rounds.unused.weight, Wide().unused.weight)

def with_late_hook(model, hook):
    with unpacking(hook):
        x = model.first(torch.ones(4))
    return model.last(x).sum()

def hidden(step, model, loss):
    def again(_):
        with torch.enable_grad():
            model.last.weight.sum().backward()
    step.backward(with_late_hook(model, again))

with raises(accel.UsageError, '"last.weight" got another gradient after its first had left'):
    trained("hidden", ROUNDS, hidden)

def skipping(step, model, loss):
    with raises(ZeroDivisionError, ""):
        step.backward(with_late_hook(model, lambda _: 1 / 0))
    step.backward(loss, weight=0)

with raises(accel.UsageError, "can be neither repeated nor skipped"):
    trained("skipping", ROUNDS, skipping)

in_folder("backwards")
model = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
with accel.Run(model, sgd(model), rows(2), micro_batch=1, settings=ROUNDS) as run:
    train(run, nn.Sequential(*reversed(model), nn.AdaptiveAvgPool1d(1)))
"""
    ).finish()
    reasons = [
        line.partition("because ")[2] for line in job.err.splitlines() if "leave only" in line
    ]
    assert reasons == [
        "its checkpointing is reentrant (use_reentrant=False is not)",
        "an earlier backward pass has left some",
        *["a hook on a parameter may read them"] * 2,
        "the forward pass has added a hook, which may read them",
        "its checkpointing is reentrant (use_reentrant=False is not)",
    ]
    assert re.findall(r'wait for that of "(.*)"', job.err) == ["3.bias"]


def test_the_mean_is_held_once_and_a_gradient_that_is_kept_stays_as_it_was(python):
    job = python(
        WIDE
        + """
for settings in ({}, ROUNDS):
    in_folder(f"kept-{len(settings)}")
    model, kept, storages = Wide(), [], []
    with accel.Run(model, sgd(model), rows(5), micro_batch=1, settings=settings) as run:
        for step in run:
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            step.update()
            pair = model.first.weight, model.last.weight
            storages.append(len({each.grad.untyped_storage().data_ptr() for each in pair}))
            if step.number > 1:
                kept.append((model.last.bias.grad.detach(), model.last.bias.grad.clone()))
            model.first.weight.grad.data = torch.zeros(48, 4)
    assert storages == [1, 1, 2, 2, 2]
    assert all(torch.equal(*pair) for pair in kept) and len({each.item() for each, _ in kept}) == 4

    # PyTorch negates the first gradient by a flag, and gives the second no memory.
    in_folder(f"lazy-{len(settings)}")
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    with accel.Run(model, sgd(model), rows(1), micro_batch=1, settings=settings) as run:
        for step in run:
            for _ in step:
                conjugate = torch.complex(torch.ones(1), model[0]).conj()
                step.backward((conjugate * (2 + 3j)).real.sum() + model[1].sgn().sum())
            step.update()
            assert [each.grad.item() for each in model] == [3, 0]
"""
    ).finish()
    assert job.err.count("has kept a .grad beyond its step") == 1


def test_rounds_keep_the_promise_with_a_stream_and_an_evaluation_inside_the_step(keeps_the_promise):
    job = keeps_the_promise(
        WIDE
        + """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(60))

model = nn.ModuleList([Awkward(), Wide()])
optimizer = torch.optim.AdamW(model.parameters())
options = {"batch_norm": "all", "weighting": "gradient", "clip_norm": 0.5, "epochs": 2}
settings = ROUNDS if KILLS else {}
with accel.Run(
    model, optimizer, Stream(), micro_batch=2, global_batch=14, settings=settings, **options
) as run:
    def evaluate():
        run.evaluate(lambda batch: mse_loss(model[1](batch[0]), batch[1]).item(), rows(6))

    for step in run:
        if run.rank == 0:
            evaluate()
        for x, y in step:
            die_once(run, step, KILLS[0] if KILLS else 0)
            step.log_mean("x", x.mean())
            step.backward(mse_loss(model[0](x) + model[1](x), y), weight=int(x[0, 0] * 9) % 4)
        if run.rank > 0:
            evaluate()
        step.update()
done(run, model)
""",
        kills=[7],
        restarts=True,
    )
    assert "go in rounds" in job.err
    assert "waits in extra memory" in job.err


def test_a_process_group_of_its_own_on_any_rank_keeps_ranges(python):
    job = python(
        WIDE
        + """
if os.environ["RANK"] == "1":
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
trained("run", ROUNDS, usual)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
""",
        n=2,
    ).finish()
    assert "ranges are used, because the program has a process group of its own" in job.err
