"""PyTorch's CUDA tensors take the runtime's device path."""

import re

import pytest

from e2e.saved_runs import digests, replaced, resumes
from gpu.rig import REAL, placement, usable_gpus
from harness import NEEDS_GPU, ROOT

pytestmark = pytest.mark.skipif(not REAL, reason=NEEDS_GPU)


@pytest.fixture
def on_gpus(launch, activated, tmp_path):
    def start(text, n, *flags):
        path = tmp_path / f"program{len(list(tmp_path.glob('program*')))}.py"
        path.write_text(f"from toys import *\n{text}")
        return launch("-n", n, *flags, *placement(n), "python", path, env=activated)

    return start


AWKWARD = """
model = Awkward().to(accel.device())
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=FUSED)
with accel.Run(model, optimizer, Noisy(52), micro_batch=4, global_batch=20, epochs=6, clip_norm=1,
        loss_scale="dynamic", loader_workers=LOADERS) as run:
    for step in run:
        die_once(run, step, KILL)
        for x, y in step:
            with torch.autocast("cuda"):
                loss = mse_loss(model(x), y)
            step.backward(loss)
        step.update()
    results = run.evaluate(lambda batch: batch[1], rows(13))
assert torch.equal(results.cpu(), rows(13).tensors[1])
done(run, model)
plain = Awkward()
accel.load(plain, run.folder)
assert digest(plain) == digest(model)
"""


@pytest.mark.parametrize("fused", [False, True])
def test_dropout_autocast_and_lazy_state_keep_the_promise(on_gpus, fused):
    alone = on_gpus(f"FUSED, LOADERS, KILL = {fused}, 0, 0{AWKWARD}", 1)
    job = on_gpus(f"FUSED, LOADERS, KILL = {fused}, 2, 11{AWKWARD}", 3)
    assert digests(job) == digests(alone)
    assert replaced(job) == [2] and not resumes(job)


@pytest.mark.parametrize("fused", [False, True])
def test_a_sharded_optimizer_has_the_same_bits_after_a_kill(on_gpus, fused):
    alone = on_gpus(f"FUSED, LOADERS, KILL = {fused}, 0, 0{AWKWARD}", 1)
    program = f"FUSED, LOADERS, KILL = {fused}, 0, 11{AWKWARD}"
    job = on_gpus(program, 3, "--set", "training.shard=optimizer")
    assert digests(job) == digests(alone)
    assert replaced(job) == [2] and "the optimizer's state is sharded" in job.err


def test_gradients_on_a_stream_of_the_programs_are_the_whole_batchs(on_gpus):
    text = """
model = nn.Sequential(nn.Linear(4, 4096), nn.ReLU(), nn.Linear(4096, 1)).to(accel.device())
data = rows(23)
x, y = (tensor.cuda() for tensor in data.tensors)
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    with accel.Run(model, sgd(model, 1e-4), data, micro_batch=5, global_batch=23, epochs=4) as run:
        for step in run:
            plain = copy.deepcopy(model)
            mse_loss(plain(x), y).backward()
            for xs, ys in step:
                step.backward(mse_loss(model(xs), ys))
            step.update()
            for ours, theirs in zip(model.parameters(), plain.parameters()):
                torch.testing.assert_close(ours.grad, theirs.grad)
    done(run, model)
"""
    assert on_gpus(text, 2).finish().out.count("done steps=4") == 2


def test_the_example_learns_and_has_one_digest(launch, activated):
    program = ["python", ROOT / "examples/train.py"]
    jobs = [launch("-n", n, *placement(n), *program, env=activated).finish() for n in (1, 2)]
    assert jobs[0].digest == jobs[1].digest
    assert float(re.search(r"accuracy=(\S+)", jobs[0].out)[1]) >= 0.86


def test_a_card_that_another_job_fills_draws_a_warning(on_gpus, launch):
    text = """
kept = torch.empty(torch.cuda.mem_get_info()[1] // 3, dtype=torch.uint8, device=accel.device())
print("filled")
signal.pause()
"""
    on_gpus(text, 1).says("filled")
    assert "another process holds" in launch("--gpus", usable_gpus()[0], "true").finish().err


def test_an_index_out_of_range_is_not_blamed_on_the_card(on_gpus):
    job = on_gpus("print(torch.zeros(2).cuda()[torch.tensor([5]).cuda()])", 1).finish(1)
    assert re.search(r"rank 0 used .*GPU \d+ \(\d+ C", job.err)
    assert "the card or its driver is at fault" not in job.err
