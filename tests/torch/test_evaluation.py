"""run.evaluate: means, joined results, the metrics, and exceptions."""

import pytest

from e2e.scripted import summary
from harness import json_lines


def test_means_are_weighted_and_results_are_joined_on_any_workers(python):
    text = """
        model = nn.Linear(4, 1)
        texts = [torch.arange(size, dtype=torch.float32) for size in (3, 1, 0, 0, 7, 2, 5)]
        pad = lambda texts: nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-1)

        class Stream:
            def __init__(self, first=0, divisor=1):
                self.first, self.divisor = first, divisor

            def __iter__(self):
                return iter(range(self.first, 7 // self.divisor))

        with accel.Run(model, sgd(model), rows(4), micro_batch=2) as run:
            numbers = run.evaluate(lambda b: {"mean": b.double().mean(), "pair": (b, 1.0),
                "squeezed": b[:, None].squeeze(), "array": b.numpy(), "items": b.squeeze().tolist(),
                "rows": torch.ones(len(b), 5).squeeze()}, Stream(), batch=3)
            per_token = run.evaluate(lambda b: accel.Mean(b[b >= 0].mean(), (b >= 0).sum()),
                texts, collate=pad, name="tokens")
            totals = run.evaluate(lambda b: (accel.Sum(len(b)),
                accel.Sum((b % 2).bincount(None, 2))), range(7), name="sums")
            with raises(accel.UsageError, "no name for a logged value"):
                run.evaluate(lambda b: {"x" * 63: 1.0}, range(3))
            ragged = run.evaluate(lambda b: b, texts, collate=pad)
            with raises(accel.UsageError, "the same keys"):
                run.evaluate(lambda b: {len(b): 1}, range(3))
            with raises(accel.UsageError, "result['a'] needs an entry for each sample"):
                run.evaluate(lambda b: {"a": torch.ones(9)}, range(3))
            with raises(accel.UsageError, "is a whole number"):
                run.evaluate(lambda b: (b > 0).sum(), range(3))
            with raises(accel.UsageError, "gives the ranks different items"):
                run.evaluate(lambda b: b, Stream(run.rank))
            with raises(ZeroDivisionError, "division"):
                run.evaluate(lambda b: b, Stream(run.rank, divisor=run.rank))
            train(run, model)
        assert (numbers["mean"], numbers["pair"][1]) == (3, 1)
        for joined in (numbers["pair"][0], numbers["squeezed"], numbers["array"]):
            assert joined.tolist() == numbers["items"] == list(range(7))
        assert numbers["rows"].shape == (7, 5)
        assert abs(per_token - torch.cat(texts).mean()) < 1e-6
        assert [row[row >= 0].tolist() for row in ragged] == [text.tolist() for text in texts]
        assert metrics(run, "user")[0] == {"eval/mean": 3, "eval/pair/1": 1, "tokens": per_token,
            "sums/0": 7}
        assert (totals[0], totals[1].tolist()) == (7, [4, 3])
        print("checked")
    """
    assert python(text, n=3).finish().out.count("checked") == 3


def test_an_average_among_the_saved_objects_is_evaluated_in_eval_mode_too(python):
    text = """
        model, average = Awkward(), Awkward()
        before = digest(average)
        with accel.Run(model, sgd(model), rows(4), micro_batch=2, state={"a": average}) as run:
            modes = run.evaluate(lambda b: [average.training for _ in average(b[0])], rows(4))
        assert modes == [False] * 4 and average.training and digest(average) == before
    """
    python(text).finish()


def test_its_means_reach_the_metrics_and_tensorboard_from_anywhere(python, tensorboard, tmp_path):
    text = """
        model = nn.Linear(4, 1)
        run = accel.Run(model, sgd(model), rows(8), micro_batch=2)
        run.after_step(lambda step: run.evaluate(lambda b: {"hook": step.number / 1}, [0]))
        with run:
            run.evaluate(lambda b: 0.5, [0], name="before")
            for step in run:
                if step.number == 3:
                    run.evaluate(lambda b: 7.0, [0], name="left")
                    break
                run.evaluate(lambda b: 1.0, [0], name=None)
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.update()
    """
    python(text, n=2).finish()
    assert [line["user"] for line in json_lines(tmp_path / "run/metrics.jsonl")] == [
        {"before": 0.5, "eval/hook": 1},
        {"eval/hook": 2},
        {"left": 7},
    ]
    scalars = tensorboard()
    assert scalars["user/eval/hook"] == [[1, 1], [2, 2]]
    assert (scalars["user/before"], scalars["user/left"]) == ([[1, 0.5]], [[2, 7]])


def test_an_exception_is_raised_on_all_ranks_and_training_can_go_on(keeps_the_promise):
    text = """
        import gc, weakref
        held = []

        class Peculiar(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")

        class Broken(Noisy):
            def __getitem__(self, index):
                if index == 7:
                    raise OSError("a torn file")
                return super().__getitem__(index)

        def failing(error):
            def function(batch):
                held.append(weakref.ref(activations := model(torch.rand(2, 4))))
                if 7 in batch:
                    raise error
                return 1.0
            return function

        model = Awkward()
        with accel.Run(model, sgd(model, 0.01), rows(12), micro_batch=2, global_batch=6,
            batch_norm="all", loader_workers=LOADERS) as run:
            for step in run:
                with raises(torch.OutOfMemoryError, "too long"):
                    run.evaluate(failing(torch.OutOfMemoryError("too long")), range(12))
                gc.unfreeze()  # This undoes the work of scripts/sitecustomize.py.
                gc.collect()
                assert not any(each() is not None for each in held)
                with raises(Peculiar, "1 and 2"):
                    run.evaluate(failing(Peculiar(1, 2)), range(12))
                with raises(OSError, "a torn file"):
                    run.evaluate(lambda batch: 1.0, Broken(12))
                with raises(accel.UsageError, "holds a set"):
                    run.evaluate(lambda batch: {7} if 7 in batch else 1.0, range(12))
                assert model.training and run.evaluate(failing(None), range(7)) == 1
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.update()
        done(run, model)
    """
    keeps_the_promise(text, [], loaders=1)


@pytest.mark.parametrize(("n", "place"), [(1, "top"), (2, "top"), (2, "hook")])
def test_an_exception_that_is_not_caught_saves_the_run_first(python, tmp_path, n, place):
    text = f"""
        def check(step, place):
            if (step.number, place) == (4, "{place}"):
                run.evaluate(lambda batch: 1 / (3 - int(batch[-1])), range(4))

        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), rows(80), micro_batch=2, global_batch=4) as run:
            run.after_step(lambda step: check(step, "hook"))
            for step in run:
                check(step, "top")
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.update()
    """
    text = summary(python(text, n=n, supervisor__max_restarts=0).finish(1))
    assert "ZeroDivisionError" in text
    assert (tmp_path / f"run/checkpoints/step-{3 if place == 'top' else 4}").exists()
