"""With dropout off and the same batches, a managed Trainer does what stock Trainer does alone."""

import json

import pytest

SCRIPT = """
import sys
from tiny import *

class Items(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tokenized(24))

class EndsEpochEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2

class MeanLoss(Trainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.model_accepts_loss_kwargs = False

def measure(prediction):
    logits, labels = prediction.predictions, prediction.label_ids
    in_order = labels * torch.arange(len(labels))[:, None].numpy()
    return {"labels": int(in_order.sum()), "logit": logits[-1, 0, 0]}

usual = dict(dropout=0, train_sampling_strategy="sequential", gradient_accumulation_steps=5,
             optim="sgd", learning_rate=0.3, max_grad_norm=1.0, logging_first_step=True)
parts = dict(callbacks=[Events("events")], compute_metrics=measure)
if sys.argv[1] == "tokens":
    options = dict(num_train_epochs=2, eval_strategy="steps", eval_steps=2, save_strategy="epoch",
                   eval_on_start=True, include_num_input_tokens_seen="non_padding")
elif sys.argv[1] == "means":
    options = dict(kind=MeanLoss, num_train_epochs=3, dataloader_drop_last=True,
                   eval_strategy="epoch",
                   lr_scheduler_type="reduce_lr_on_plateau", metric_for_best_model="labels",
                   lr_scheduler_kwargs={"patience": 0}, save_strategy="best")
    parts["callbacks"].append(EndsEpochEarly())
else:
    options = dict(data=Items(), max_steps=7, gradient_accumulation_steps=4, eval_strategy="epoch")
trainer = language_trainer(parts=parts, **{**usual, **options})

def collate(samples, stock=trainer.data_collator):
    batch = stock(samples)  # whose first tensor no longer tells the number of samples
    return {"position_ids": torch.arange(batch["labels"].shape[1])[None], **batch}

if sys.argv[1] != "stream":  # where stock Accelerate would cut the batch to that size
    trainer.data_collator = collate
trainer.train()
predicted = trainer.predict(trainer.eval_dataset)
report(trainer)
if RANK == 0:
    weights = torch.cat([each.flatten() for each in trainer.model.parameters()]).tolist()
    Path("numbers").write_text(json.dumps(weights + predicted.predictions[:, 0].flatten().tolist()))
"""


def compare(managed, kind, n):
    managed.stock(SCRIPT, kind).finish()
    managed(SCRIPT, kind, n=n, training__reference_workers=1).finish()

    def read(name, file):
        return (managed.folder / name / file).read_text()

    # A rank sees the ends of its own micro-batches only.
    ours, stocks = (
        [line for line in read(name, "events").splitlines() if n == 1 or "substep" not in line]
        for name in ("run", "stock")
    )
    assert ours == stocks
    for entry, expected in zip(managed.history("run"), managed.history("stock"), strict=True):
        assert entry == pytest.approx(expected, rel=1e-4)
    numbers = [json.loads(read(name, "numbers")) for name in ("run", "stock")]
    assert numbers[0] == pytest.approx(numbers[1], abs=1e-5)
    folders = [
        sorted(path.name for path in (managed.folder / name / "out").iterdir())
        for name in ("run", "stock")
    ]
    assert folders[0] == folders[1]


def test_a_loss_over_tokens_with_every_event(either):
    compare(either, "tokens", n=1)


def test_a_mean_loss_with_a_plateau_scheduler_and_an_epoch_cut_short(managed):
    compare(managed, "means", n=2)


def test_a_stream_that_ends_with_a_whole_step(managed):
    compare(managed, "stream", n=1)
