"""The program's own order of the data: samplers and batch samplers."""

import pytest

from e2e.manual import examples
from harness import json_lines

LOOP = """
    model = nn.Linear(4, 1)
    with accel.Run(model, sgd(model, 0.01), Noisy(30), epochs=3, loader_workers=LOADERS,
        **options) as run:
        for step in run:
            for number in KILLS:
                die_once(run, step, number)
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            step.update()
            after(step)
    done(run, model)
"""


def test_a_weighted_sampler_whose_weights_keep_changing_resumes_exactly(keeps_the_promise):
    text = """
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * 30, 22)
    options = dict(sampler=sampler, micro_batch=2, global_batch=8)

    def after(step):
        sampler.weights = sampler.weights + torch.rand(30) * 9
    """
    keeps_the_promise(text + LOOP, [4, 5], loaders=2)


def test_batches_grouped_by_length_keep_the_promise(keeps_the_promise, tmp_path):
    text = """
    from transformers.trainer_pt_utils import LengthGroupedSampler
    by_length = LengthGroupedSampler(4, lengths=[1 + index % 7 for index in range(30)])
    options = dict(batch_sampler=torch.utils.data.BatchSampler(by_length, 4, False),
        batches_per_step=3)
    after = print
    """
    keeps_the_promise(text + LOOP, [5], loaders=1)
    samples = [line["samples"] for line in json_lines(tmp_path / "run/metrics.jsonl")]
    assert samples == [12, 12, 6] * 3


def test_a_batch_sampler_of_no_fixed_length_keeps_the_promise(keeps_the_promise, tmp_path):
    text = """
    class Budgeted:
        def __iter__(self):
            left = torch.randperm(30).tolist()
            while left:
                size = int(torch.randint(1, 6, ()))
                yield left[:size]
                left = left[size:]

    options, after = dict(batch_sampler=Budgeted(), batches_per_step=3), print
    """
    keeps_the_promise(text + LOOP, [6], loaders=2)
    lines = json_lines(tmp_path / "run/metrics.jsonl")
    for epoch in range(3):
        assert sum(line["samples"] for line in lines if line["epoch"] == epoch) == 30


def test_the_order_is_the_samplers_under_the_seed_and_the_epoch(python):
    text = """
        from torch.utils.data import RandomSampler, WeightedRandomSampler

        class ByEpoch(list):
            def set_epoch(self, epoch):
                self[:] = [epoch] * len(self)

        def orders(**options):
            model, epochs = nn.Linear(1, 1), [[], []]
            with accel.Run(model, sgd(model), list(range(20)), epochs=2, **options) as run:
                for step in run:
                    for batch in step:
                        epochs[step.epoch] += batch.tolist()
                        step.backward(model.weight.sum())
                    step.update()
            return epochs

        assert orders(sampler=[5, 5, 1], micro_batch=2) == [[5, 5, 1]] * 2
        assert orders(sampler=ByEpoch("ab"), micro_batch=2) == [[0, 0], [1, 1]]
        assert orders(batch_sampler=[[3], [1, 2]]) == [[3, 1, 2]] * 2
        rare = WeightedRandomSampler([0] * 18 + [1, 1], 50)
        assert set(orders(sampler=rare, micro_batch=7)[0]) == {18, 19}
        for generator in (None, torch.Generator()):
            sampler = RandomSampler(range(20), generator=generator)
            first, second = orders(sampler=sampler, micro_batch=3)
            assert first != second and sorted(first) == sorted(second) == list(range(20))
            assert orders(sampler=sampler, micro_batch=5) == [first, second]
            assert orders(sampler=sampler, micro_batch=3, seed=1)[0] != first
    """
    python(text).finish()


def test_batches_of_unequal_size_give_the_gradient_of_all_their_samples(python):
    text = """
        model, data = nn.Linear(4, 1), rows(10)
        plain = copy.deepcopy(model)
        mse_loss(plain(data.tensors[0]), data.tensors[1]).backward()
        groups = [[0], list(range(1, 8)), [8, 9]]
        with accel.Run(model, sgd(model), data, batch_sampler=groups, batches_per_step=3) as run:
            train(run, model, lambda _: torch.testing.assert_close(model.weight.grad,
                plain.weight.grad))
        assert metrics(run, "samples") == [10]
    """
    python(text).finish()


def test_a_sampler_that_cannot_keep_the_promise_is_refused(python):
    text = """
        from torch.utils.data import DistributedSampler

        class Private:
            generator = numpy.random.default_rng(0)

            def __len__(self):
                return 8

            def __iter__(self):
                return iter(self.generator.permutation(8))

        class Short(Private):
            def __iter__(self):
                return iter(range(7))

        def refused(words, kind=accel.UsageError, **options):
            model = nn.Linear(4, 1)
            with raises(kind, words), accel.Run(model, sgd(model), rows(8), **options) as run:
                train(run, model)

        refused("another order each time", sampler=Private(), micro_batch=2)
        refused("had the length 8, but gave 7", sampler=Short(), micro_batch=2)
        refused("leave DistributedSampler out", sampler=DistributedSampler(range(8), 2, 0))
        refused("must give whole numbers, not [0, 1]", sampler=[[0, 1]], micro_batch=1)
        refused("must give lists of whole numbers, not 0", batch_sampler=[0, 1])
        refused("an empty batch", batch_sampler=[[0], []])
        refused("not both", sampler=[0], batch_sampler=[[0]])
        refused("give `batches_per_step`", batch_sampler=[[0]], global_batch=4)
        refused("is for a `batch_sampler`", micro_batch=2, batches_per_step=2)
        refused("because its sampler decides the order", accel.SettingsError, sampler=[0],
            micro_batch=1, settings={"training.shuffle": "on"})
        os.environ["ACCEL_TRAINING_GLOBAL_BATCH"] = "64"
        refused("needs training.global_batch = 1", accel.SettingsError, batch_sampler=[[0]])
    """
    python(text).finish()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("rows(8), sampler=range(RANK, 8, 2)", "gives ranks 0 and 1 different orders in epoch 0"),
        ("Split()", "gives ranks 0 and 1 different items in step 1"),
    ],
)
def test_data_that_is_split_by_rank_is_refused(python, options, words):
    text = f"""
        RANK, model = int(os.environ["RANK"]), nn.Linear(4, 1)

        class Split:
            def __iter__(self):
                return iter(list(rows(8))[RANK::2])

        with accel.Run(model, sgd(model), {options}, micro_batch=1, global_batch=2) as run:
            train(run, model)
    """
    assert words in python(text, n=2).finish(1).err


def test_the_manuals_examples_run(python, tmp_path):
    (tmp_path / "corpus.txt").write_text("a line of text\n" * 100)
    before = """
import datasets
dataset, labels, lengths = rows(40), [0, 1] * 20, list(range(40))
model = nn.Linear(4, 1)
optimizer = sgd(model)
pack = lambda lines: {"size": [len(line) for line in lines["text"]]}
collate = lambda samples: (torch.ones(len(samples), 4), torch.ones(len(samples), 1))
"""
    after = "with run:\n    train(run, model)\nprint(run.steps_done)\n"
    text = before + "".join(example + after for example in examples("accel-data.7", "python"))
    assert python(text).finish().out.split() == ["2", "2", "20"]
