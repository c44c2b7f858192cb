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
from accelerate.utils import find_batch_size, recursively_apply, send_to_device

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

    def __init__(self, loader: Any, outcomes: Iterator[_Outcome], accelerator: Any) -> None:
        self._loader, self._outcomes, self._accelerator = loader, outcomes, accelerator
        self.end_of_dataloader, self.remainder = False, -1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        state, upcoming = self._accelerator.gradient_state, next(self._outcomes, None)
        state._add_dataloader(self)
        try:
            while upcoming:
                self.current, upcoming = upcoming, next(self._outcomes, None)
                if not upcoming:
                    whole = self.current.samples == self._loader.batch_size
                    self.end_of_dataloader, self.remainder = (
                        True,
                        self.current.samples * (not whole),
                    )
                yield send_to_device(self.current.inputs, self._accelerator.device)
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

    def _own_batches(self, parts: LoaderParts, rank: int, workers: int) -> Iterator[Any]:
        """Each has a seed of its own, for collators that mask and for generation that samples."""
        args, seeds = self._trainer.args, []

        def orders() -> Iterator[tuple[list[Any], int]]:
            numbered = enumerate(parts.draw(args.seed, 0))
            for number, entries in itertools.islice(numbered, rank, None, workers):
                seeds.append(seed_of_epoch(args.seed, 0, number))
                yield entries, seeds[-1]

        with contextlib.closing(parts.feed(orders(), args.device)) as feed:
            for number, batch in enumerate(feed):
                seed_all(seeds[number], FORWARD, args.device)
                yield batch

    def _outcomes(self, parts: LoaderParts, predict: Callable[[Any], Any]) -> Iterator[_Outcome]:
        session, args = job.session(), self._trainer.args
        own = self._own_batches(parts, session.rank, session.workers)
        while True:
            outcome = None
            for batch in itertools.islice(own, 1):
                session.enter(raw.Phase.EVALUATION)
                samples = find_batch_size(batch)
                with self._side.catching() as noted, group.refusing("a batch of an evaluation"):
                    predicted = predict(send_to_device(batch, args.device))
                # Trainer counts the samples in the inputs, and seldom needs more of them.
                inputs = (
                    batch if "inputs" in args.include_for_metrics else [torch.empty(samples, 0)]
                )
                outcome = _Outcome(inputs, samples, _for_sending(predicted), noted)
            everyones = session.gather_objects(outcome)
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

        replay = _Replay(loader, self._outcomes(LoaderParts(loader), predict), trainer.accelerator)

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

        def outcomes() -> Iterator[_Outcome]:
            for batch in self._own_batches(LoaderParts(loader), 0, 1):
                job.session().enter(raw.Phase.EVALUATION)
                yield _Outcome(batch, find_batch_size(batch), None, Noted())

        return stock(_Replay(loader, outcomes(), self._trainer.accelerator), *rest, **options)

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
