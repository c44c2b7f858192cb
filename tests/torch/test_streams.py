"""Iterable data sets: one order on any workers, and an exact resume by replay or by a seek."""

import re
import signal

from harness import json_lines

SOURCES = """
    import random

    class Shuffling(torch.utils.data.IterableDataset):
        '''Shuffles through a buffer, and splits itself among loader processes as many do.'''

        def __init__(self, count):
            self.rows, self.read = list(rows(count)), 0

        def __iter__(self):
            info, buffer = torch.utils.data.get_worker_info(), []
            for x, y in self.rows[info.id :: info.num_workers] if info else self.rows:
                self.read += 1
                buffer.append((x + torch.rand(()), y))
                if len(buffer) > 5:
                    yield buffer.pop(random.randrange(5))
            yield from buffer

    class Seeking(Shuffling):
        at = 0

        def __iter__(self):
            while self.at < len(self.rows):
                self.at, self.read = self.at + 1, self.read + 1
                yield self.rows[self.at - 1]

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    def fit(folder, data, after=lambda step: None, **options):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        in_folder(folder)
        with accel.Run(model, sgd(model, 0.01), data, micro_batch=2, global_batch=5,
            **{"epochs": 2, **options}) as run:
            train(run, model, after)
        return digest(model), (run.folder / "metrics.jsonl").read_text()
"""

LOOP = """
    model = nn.Linear(4, 1)
    with accel.Run(model, sgd(model, 0.01), data, micro_batch=2, global_batch=7, epochs=2,
        loader_workers=LOADERS, collate=collate) as run:
        for step in run:
            for number in KILLS:
                die_once(run, step, number)
            for x, y in step:
                step.backward(mse_loss(model(x), y))
            step.update()
    done(run, model)
"""


def test_a_stream_that_shuffles_keeps_the_promise_with_loader_processes(
    keeps_the_promise, tmp_path
):
    job = keeps_the_promise(f"{SOURCES}\n    data, collate = Shuffling(30), None{LOOP}", [3, 8], 2)
    assert "found it by a replay of 14 items" in job.err
    samples = [line["samples"] for line in json_lines(tmp_path / "run/metrics.jsonl")]
    assert samples == [7, 7, 7, 7, 2] * 2


PACKED = """
    import datasets

    def pack(lines):
        numbers = [float(word) for line in lines["text"] for word in line.split()]
        return {"block": [numbers[at : at + 5] for at in range(0, len(numbers) - 4, 5)]}

    def collate(samples):
        return torch.tensor([sample["block"] for sample in samples]).split(4, dim=1)

    data = datasets.load_dataset("text", data_files="part*.txt", split="train", streaming=True)
    data = data.map(pack, batched=True, batch_size=7, remove_columns=["text"])
"""


def write_parts(folder):
    for part in range(3):
        lines = [" ".join(str((part + n * i) % 9 / 9) for i in range(n % 8)) for n in range(30)]
        (folder / f"part{part}.txt").write_text("\n".join(lines))


def test_a_datasets_stream_with_packing_and_shuffling_keeps_the_promise(
    keeps_the_promise, tmp_path
):
    write_parts(tmp_path)
    job = keeps_the_promise(f"{PACKED}    data = data.shuffle(0, buffer_size=9){LOOP}", [12], 1)
    # The launcher's lines come by another way than a worker's, and may fall between them.
    said = "".join(re.findall(r"(?m)^\[rank 0\] .*\n", job.err))
    assert re.search(r"item \d+ of epoch 1\n.*found it by a replay", said)
    assert "did not lead back" not in job.err


def test_every_kind_resumes_exactly_after_any_step(python, tmp_path):
    write_parts(tmp_path)
    text = f"""{SOURCES}{PACKED}
    kinds = {{"replay": lambda: Shuffling(20), "seek": lambda: Seeking(21), "hub": lambda: data}}
    for kind, make in kinds.items():
        options = dict(collate=collate) if kind == "hub" else {{}}
        unbroken = fit(kind, make(), **options)
        for number in range(1, unbroken[1].count("\\n")):
            with stopping_at(number) as stop:
                fit(f"{{kind}}-stopped", make(), stop, **options)
        assert fit(f"{{kind}}-stopped", make(), **options) == unbroken, kind
    """
    words = python(text).finish().err
    assert "did not lead back" not in words
    assert words.count("a seek and a replay of 5 items") > 20


def test_a_seek_reads_one_step_and_one_that_goes_astray_is_replaced_by_a_replay(python):
    text = f"""{SOURCES}
    class Forgetful(Seeking):
        def state_dict(self):
            return dict(at=self.at and self.at + 1)

    class Unsavable(Seeking):
        def state_dict(self):
            return dict(at=self.at, seen=set())

    unbroken = fit("unbroken", Seeking(52), epochs=1)
    for kind, read in ((Seeking, 5 + 12), (Forgetful, 2 + 52), (Unsavable, 52)):
        with stopping_at(8) as stop:
            fit(kind.__name__, kind(52), stop, epochs=1)
        assert fit(kind.__name__, data := kind(52), epochs=1) == unbroken
        assert data.read == read, (kind, data.read)
    """
    words = python(text).finish().err
    assert words.count("the Forgetful's own state did not lead back to the same items") == 1
    assert "holds a set; only tensors, numbers, text, lists and dicts can be kept, so a" in words


def test_a_datasets_stream_that_a_seek_would_change_is_replayed(python):
    text = f"""{SOURCES}
    import datasets

    def stream(change):
        numbers = datasets.Dataset.from_dict(dict(n=range(60))).to_iterable_dataset()
        return numbers.map(lambda batch: dict(n=list(map(change, batch["n"]))), batched=True,
            batch_size=25)

    def counting():
        last = [0, 0]  # what a packer carries over is no part of the stream's state

        def running_sum(n):
            last[:] = n, n + last[1] * (n == last[0] + 1)
            return last[1] % 99

        return stream(running_sum)

    def collate(samples):
        x = torch.tensor([[sample["n"] / 99] * 4 for sample in samples])
        return x, x[:, :1]

    makers = dict(counting=counting, drawing=lambda: stream(lambda n: n + (random.random() < 0.1)))
    for name, make in makers.items():
        unbroken = fit(name, make(), collate=collate, epochs=1)
        with stopping_at(7) as stop:
            fit(f"{{name}}-stopped", make(), stop, collate=collate, epochs=1)
        assert fit(f"{{name}}-stopped", make(), collate=collate, epochs=1) == unbroken
    """
    words = python(text).finish().err
    assert words.count("did not lead back") == 1
    assert "found it by a replay of 35 items" in words


def test_a_datasets_stream_with_a_skip_has_later_epochs_and_says_what_they_lack(python):
    text = """
        import datasets
        numbers = datasets.Dataset.from_dict(dict(n=range(9))).to_iterable_dataset(num_shards=3)
        model, seen = nn.Linear(1, 1), []
        with warned("ends_epoch is always False", "every epoch has the first one's order"):
            with accel.Run(model, sgd(model), numbers.skip(2), micro_batch=8, epochs=3) as run:
                for step in run:
                    assert step.number > 1 or not step.ends_epoch
                    for batch in step:
                        seen.append(batch["n"].tolist())
                        step.backward(model.weight.sum())
                    step.update()
                    assert step.ends_epoch
        assert seen == [list(range(2, 9))] * 3
    """
    python(text).finish()


def test_a_stream_that_cannot_be_repeated_is_refused(python):
    text = f"""{SOURCES}
    class Drifting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(list(rows(9))[self.passes :])

    with raises(accel.UsageError, "the Drifting gives other items each time"):
        fit("drifting", Drifting())
    with raises(accel.UsageError, "a generator is no data set"):
        fit("once", iter(Shuffling(9)))
    with raises(accel.UsageError, "a sampler needs a data set with indexing"):
        fit("sampled", Shuffling(9), sampler=[0])
    with raises(accel.UsageError, "the stream has 0 items"):
        fit("empty", Shuffling(0))
    with stopping_at(3) as stop:
        fit("edited", Shuffling(30), stop)
    edited = Shuffling(30)
    del edited.rows[0]
    with raises(accel.Error, "from item 10 of epoch 0 on, the Shuffling does not give"):
        fit("edited", edited)
    assert fit("edited", Shuffling(30)) == fit("unbroken", Shuffling(30))
    """
    python(text).finish()


def test_a_long_replay_shows_progress_and_ends_at_a_stop(python):
    text = """
        class Slow:
            def __iter__(self):
                while True:
                    time.sleep(0.01 * Path("slow").exists())
                    yield rows(1)[0]

        model = nn.Linear(4, 1)
        with accel.Run(model, sgd(model), Slow(), micro_batch=20, global_batch=40) as run:
            for step in run:
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.update()
                if step.number == 500:
                    Path("slow").touch()
                    os.kill(os.getpid(), signal.SIGTERM)
    """
    python(text, n=1).finish(143)
    job = python(text, n=2)
    job.says(r"replaying the stream: item [\d,]+ of 20,000 \(\d+%\)")
    job.send(signal.SIGINT)
    assert "step 500 is saved" in job.finish(130).err
    assert "ran out" not in job.err
