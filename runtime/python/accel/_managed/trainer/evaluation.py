"""Trainer's evaluation, with one process's result on any number of workers.

The workers take the batches in rounds and gather what `prediction_step` gives. Trainer's own loop
then runs on every rank, in a world of one, and is handed those results in the batches' order. No
batch is padded with repeated samples.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply, send_to_device
from transformers.trainer_pt_utils import find_batch_size

from accel._data.randomness import FORWARD, seed_all, seed_of_epoch, undisturbed
from accel._managed import group
from accel._managed.job import job
from accel._managed.loaders import LoaderParts
from accel._managed.patching import replaced, wrap
from accel._managed.trainer.side_metrics import Noted, SideMetrics
from accel._managed.trainer.world import World
from accel._native import library as raw

_PLAIN_LOADER = "_accel_plain_loader"


class _Outcome(NamedTuple):
    inputs: Any
    samples: int
    predicted: Any
    noted: Noted


class _Replay:
    """Stands for the prepared loader. Accelerate reads its two flags to trim the last batch."""

    def __init__(self, loader: Any, outcomes: Iterator[_Outcome], trainer: Any) -> None:
        self._loader, self._outcomes, self._trainer = loader, outcomes, trainer
        self.end_of_dataloader, self.remainder = False, -1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        args, state = self._trainer.args, self._trainer.accelerator.gradient_state
        upcoming = next(self._outcomes, None)
        state._add_dataloader(self)
        try:
            for number in itertools.count():
                if not upcoming:
                    break
                self.current, upcoming = upcoming, next(self._outcomes, None)
                self.end_of_dataloader = not upcoming
                is_short = self.current.samples < (self._loader.batch_size or 0)
                self.remainder = self.current.samples if is_short else 0
                # What follows runs on every rank, and compute_metrics may draw a bootstrap.
                seed_all(seed_of_epoch(args.seed, 1, number), FORWARD, args.device)
                yield send_to_device(self.current.inputs, args.device)
        finally:
            state._remove_dataloader(self)


def _for_sending(value: Any) -> Any:
    """Copies, since pickling a view would send all of its storage."""
    return recursively_apply(lambda tensor: tensor.detach().to("cpu", copy=True), value)


class Evaluation:
    def __init__(self, trainer: Any, world: World) -> None:
        self._trainer, self._world, self._side = trainer, world, SideMetrics(trainer)
        wrap(trainer.accelerator, "prepare_data_loader", self._prepare_loader)

    @staticmethod
    def _prepare_loader(prepare: Callable[..., Any], loader: Any, *rest: Any, **more: Any) -> Any:
        prepared = prepare(loader, *rest, **more)
        if prepared is not loader:
            setattr(prepared, _PLAIN_LOADER, loader)
        return prepared

    def _own_batches(self, parts: LoaderParts, first: int, stride: int) -> Iterator[Any]:
        """With their sizes. Each has a seed, for a collator that masks and for generation."""
        args = self._trainer.args
        ordered: list[tuple[int, int]] = []

        def orders() -> Iterator[tuple[list[Any], int]]:
            numbered = enumerate(parts.draw(args.seed, 0))
            for number, entries in itertools.islice(numbered, first, None, stride):
                ordered.append((len(entries), seed_of_epoch(args.seed, 0, number)))
                yield entries, ordered[-1][1]

        with contextlib.closing(parts.feed(orders(), args.device)) as feed:
            for batch, (samples, seed) in zip(feed, ordered, strict=False):
                job.session().enter(raw.Phase.EVALUATION)
                seed_all(seed, FORWARD, args.device)
                yield batch, samples

    def _outcomes(self, parts: LoaderParts, predict: Callable[[Any], Any]) -> Iterator[_Outcome]:
        session, args = job.session(), self._trainer.args
        dealt_in, done = None, 0
        while True:
            if (present := session.group()).number != dealt_in:
                dealt_in = present.number
                own = self._own_batches(parts, done + present.index, present.count)
            outcome = None
            for batch, samples in itertools.islice(own, 1):
                # Trainer takes the size of the inputs, and seldom needs more of them.
                inputs: Any = [torch.empty(find_batch_size(batch) or samples, 0)]
                if "inputs" in args.include_for_metrics:
                    inputs = _for_sending(batch)
                with self._side.catching() as noted, group.refusing("a batch of an evaluation"):
                    predicted = predict(send_to_device(batch, args.device))
                outcome = _Outcome(inputs, samples, _for_sending(predicted), noted)
            everyones = session.gather_objects(outcome)
            if session.group().number != dealt_in:  # a worker is lost, and the round with it
                continue
            done += len(everyones)
            yield from filter(None, everyones)
            if None in everyones:
                return

    def _share(self, stock: Callable[..., Any], loader: Any, **options: Any) -> Any:
        trainer, args = self._trainer, self._trainer.args
        step, preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        loss_only = options.get("prediction_loss_only")
        loss_only = args.prediction_loss_only if loss_only is None else loss_only

        def predict(inputs: Any) -> Any:
            ignored = options.get("ignore_keys")
            loss, logits, labels = step(trainer.model, inputs, loss_only, ignore_keys=ignored)
            if preprocess and logits is not None:  # before they travel, since that is its purpose
                logits = preprocess(logits, labels)
            return loss, logits, labels

        replay = _Replay(loader, self._outcomes(LoaderParts(loader), predict), trainer)

        def replayed(*_: object, **__: object) -> Any:
            self._side.add(replay.current.noted)
            return send_to_device(replay.current.predicted, args.device)

        with replaced(trainer, prediction_step=replayed, preprocess_logits_for_metrics=None):
            return stock(replay, **options)

    def _repeat(self, stock: Callable[..., Any], loader: Any, *rest: Any, **options: Any) -> Any:
        """A loop that the script has changed may do anything with a batch, so none is shared."""
        if job.session().workers > 1:
            name = type(self._trainer).__name__
            job.say(f"{name} has its own evaluation_loop, so every worker evaluates all the data")

        batches = self._own_batches(LoaderParts(loader), 0, 1)
        outcomes = (_Outcome(batch, samples, None, Noted()) for batch, samples in batches)
        return stock(_Replay(loader, outcomes, self._trainer), *rest, **options)

    def run(self, stock: Callable[..., Any], dataloader: Any, *rest: Any, **options: Any) -> Any:
        """Collective. It takes the arguments of `evaluation_loop`."""
        trainer, loader = self._trainer, getattr(dataloader, _PLAIN_LOADER, dataloader)
        usual = sys.modules["transformers.trainer"].Trainer.evaluation_loop
        with (
            job.session().timing(raw.Phase.EVALUATION),
            self._world.hidden(),
            undisturbed(trainer.args.device),
        ):
            if type(trainer).evaluation_loop is not usual:
                return self._repeat(stock, loader, *rest, **options)
            names = "description", "prediction_loss_only", "ignore_keys", "metric_key_prefix"
            return self._share(stock, loader, **dict(zip(names, rest, strict=False)), **options)
