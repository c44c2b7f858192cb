"""PyTorch programs get the same weights on any number of workers and after any crash."""

import os
import re
import signal

import pytest

from e2e.saved_runs import RESTARTS, digests, replaced, resumes
from harness import ROOT, json_lines

EXAMPLE = ROOT / "examples/train.py"


def test_the_example_has_one_digest_on_any_workers_and_after_a_kill_and_a_resize(
    launch, ctl, activated, tmp_path
):
    small = [EXAMPLE, "--samples", 20000, "--hidden", 32]
    jobs = [launch("-n", n, *small, env=activated).finish() for n in (1, 3)]
    assert len({job.digest for job in jobs}) == 1
    assert float(re.search(r"accuracy=(\S+)", jobs[0].out)[1]) >= 0.8

    longer = ["--set", "training.epochs=10", *small]
    unbroken = launch(*longer, env=activated)
    job = launch("-n", 2, "--run-dir", "run", *longer, env=activated)
    job.until(lambda: len(json_lines(tmp_path / "run/metrics.jsonl")) > 20)
    os.kill(job.workers()[0], signal.SIGKILL)
    job.until(lambda: replaced(job) or resumes(job))
    job.until(lambda: ctl("resize", 3, "run").finish(None).status == 0)
    assert job.finish().digest == unbroken.finish().digest
    assert replaced(job) == [0] and len(resumes(job)) == 1


AWKWARD = """
    model, counter = Awkward(), Counter()
    groups = [{"params": [model.scale], "lr": 0.1}, {"params": model.rare.parameters()}]
    others = [p for name, p in model.named_parameters() if not name.startswith(("scale", "rare"))]
    optimizers = [torch.optim.SGD(groups, 0.01, momentum=0.9, dampening=0.5),
        torch.optim.AdamW(others, 0.01)]
    options = dict(micro_batch=4, global_batch=20, epochs=6, clip_norm=1, schedule="linear")
    with accel.Run(model, optimizers, Noisy(52), loader_workers=LOADERS, state={"c": counter},
        **options) as run:
        for step in run:
            for number in KILLS:
                die_once(run, step, number)
            for x, y in step:
                with torch.autocast("cpu"):
                    loss = mse_loss(model(x), y)
                step.backward(loss)
            step.update()
            counter.state["steps"] += 1
            counter.state["history"] = torch.cat([counter.state["history"], torch.rand(1)])
            with torch.no_grad():
                model.scale += counter.state["history"].mean() / 100
            fast, slow = (each.param_groups[0]["lr"] for each in optimizers)
            assert abs(fast - 10 * slow) < 1e-12
        assert counter.state["steps"] == model.calls == 18 and counter.state[3] == (b"x", None, 1)
        assert model.unused.weight not in optimizers[1].state
        assert model.rare.weight in optimizers[0].state
    done(run, model)
    plain = Awkward()
    accel.load(plain, run.folder)
    assert digest(plain) == digest(model)
"""


def test_dropout_augmentation_batchnorm_and_lazy_state_keep_the_promise(python, tmp_path):
    alone = python(AWKWARD.replace("LOADERS", "0").replace("KILLS", "[]"))
    job = python(
        AWKWARD.replace("LOADERS", "2").replace("KILLS", "[2, 11]"),
        n=3,
        checkpoint__every_steps=4,
        training__audit_every=2,
        **RESTARTS,
    )
    assert digests(job) == digests(alone)
    assert resumes(job) == [1, 10]
    header = (tmp_path / "run/checkpoints/latest/state.safetensors").read_bytes()
    assert b'"optimizer1.first.weight.exp_avg"' in header


LANGUAGE_MODEL = """
    from transformers import GPT2Config, GPT2LMHeadModel

    texts = [torch.arange(start, start + 1 + start % 11) % 32 for start in range(48)]

    def collate(texts):
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
        return {"input_ids": ids.clamp(min=0), "labels": ids}

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1,
        n_head=2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    with accel.Run(model, optimizer, texts, micro_batch=2, global_batch=12, steps=40,
        collate=collate) as run:
        for step in run:
            die_once(run, step, KILL)
            for batch in step:
                step.backward(model(**batch).loss, weight=(batch["labels"][:, 1:] >= 0).sum())
            step.update()
    done(run, model)
"""


def test_a_transformer_trains_with_token_weights_and_resumes_exactly(python, tmp_path):
    alone, job = (
        python(LANGUAGE_MODEL.replace("KILL", "0")),
        python(LANGUAGE_MODEL.replace("KILL", "17"), n=2, **RESTARTS),
    )
    assert digests(job) == digests(alone)
    assert resumes(job) == [16]
    losses = [line["loss"] for line in json_lines(tmp_path / "run/metrics.jsonl")]
    assert losses[-1] < losses[0] / 3


def test_gradients_are_those_of_the_whole_batch_by_samples_and_by_tokens(python):
    text = """
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        data = rows(23)
        x, y = data.tensors
        with accel.Run(model, sgd(model), data, micro_batch=5, global_batch=23, epochs=4) as run:
            for step in run:
                kept = (lambda y: y[:, 0] > 0.8) if step.number % 2 else (lambda y: y[:, 0] < 99)
                plain = copy.deepcopy(model)
                loss = mse_loss(plain(x)[kept(y)], y[kept(y)])
                loss.backward()
                for xs, ys in step:
                    step.backward(mse_loss(model(xs)[kept(ys)], ys[kept(ys)]), kept(ys).sum())
                step.update()
                assert abs(step.loss - loss.item()) < 1e-6
                for ours, theirs in zip(model.parameters(), plain.parameters()):
                    torch.testing.assert_close(ours.grad, theirs.grad)
        done(run, model)
    """
    assert python(text, n=3).finish().out.count("done steps=4") == 3


def test_the_examples_gradient_is_a_plain_loops(python):
    text = f"""
        import runpy
        example = runpy.run_path("{EXAMPLE}")
        data = example["fashion_mnist"](Path("/usr/share/datasets/fashion-mnist"), "t10k", 256)
        model = example["Network"](256).eval()  # no dropout
        plain = copy.deepcopy(model)
        cross_entropy(plain(data.tensors[0]), data.tensors[1]).backward()
        with accel.Run(model, sgd(model), data, micro_batch=64, global_batch=256) as run:
            for step in run:
                for x, y in step:
                    step.backward(cross_entropy(model(x), y))
                step.update()
                for ours, theirs in zip(model.parameters(), plain.parameters()):
                    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-7)
        done(run, model)
    """
    assert "done steps=1" in python(text, n=2).finish().out


def test_another_thread_count_or_version_is_never_silent(python):
    text = """
        model = nn.Linear(4, 1)
        in_folder("run")
        for epochs in (1, 2):
            torch.set_num_threads(epochs)
            torch.__version__ = f"9.{epochs}"
            with accel.Run(model, sgd(model), rows(4), micro_batch=2, epochs=epochs) as run:
                train(run, model)
    """
    words = python(text).finish().err
    assert words.count("PyTorch has 2 threads, where accel-launch gives 1") == 1
    assert "PyTorch's thread count was 1 and is 2" in words
    assert "torch was 9.1 and is 9.2" in words


MEDDLING = """
    class Shifting(Noisy):
        epoch = 0

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.epoch, y

    model, data, counter, kept = Awkward(), Shifting(12), Counter(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.5)
    with accel.Run(model, optimizer, data, micro_batch=2, global_batch=4, epochs=3,
        loader_workers=LOADERS, state={"c": counter}) as run:
        for step in run:
            data.epoch = step.epoch
            counter.state["steps"] += 1
            model.calls += 100
            optimizer.param_groups[0]["momentum"] *= 0.9
            if step.number == 2:
                model.first.bias.requires_grad_(False)
            die_once(run, step, KILL)
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            noise = torch.rand(())
            step.update()
            model.scale.data += noise / 100
            kept.append(model.scale.grad.detach())
    assert counter.state["steps"] == 9 and model.calls == 909
    assert len({gradient.item() for gradient in kept}) == len(kept)
    model.scale.data += torch.rand(())
    done(run, model)
"""


def test_what_a_program_changes_at_the_top_of_a_step_counts_once(python):
    alone = python(MEDDLING.replace("LOADERS", "0").replace("KILL", "0"))
    job = python(MEDDLING.replace("LOADERS", "1").replace("KILL", "5"), n=2, **RESTARTS)
    assert digests(job) == digests(alone)
    assert resumes(job) == [4]
    text = MEDDLING.replace("LOADERS", "0").replace("KILL", "6")
    job = python(text, n=2, folder="in-place", env={"VICTIM": "0"})
    assert digests(job) == digests(alone) and replaced(job) == [0]


@pytest.mark.parametrize("change", ["average.data += 1", "model.weight.detach()[0, 3001] += 1"])
def test_a_large_tensor_that_changes_in_mid_step_is_not_rescued(python, change):
    text = f"""
        model, counter, average = nn.Linear(5000, 1), Counter(), torch.zeros(50_000)
        counter.state["average"] = average
        with accel.Run(model, sgd(model, 1e-5), rows(16, 5000), micro_batch=2, global_batch=4,
            state=dict(c=counter)) as run:
            for step in run:
                {change}
                die_once(run, step, 3)
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.update()
    """
    job = python(text, n=2, supervisor__max_restarts=0).finish(137)
    assert "a survivor saved" not in job.err
    assert "has changed since the step's end" in job.err
