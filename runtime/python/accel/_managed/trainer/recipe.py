"""TrainingArguments as the run's defaults, and the user's settings written back into them."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from accel._data.choice import choose_source
from accel._data.source import Source
from accel._errors import SettingsError
from accel._managed.loaders import LoaderParts
from accel._managed.patching import replaced
from accel._managed.trainer.world import World
from accel._native.session import Session


@dataclass
class _Shortened:
    """A sampler without its last, partial batch."""

    sampler: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return islice(self.sampler, self.length)


class Recipe:
    """The batches and the length of a run.

    Attributes:
        loader: The script's own training loader, unprepared.
        source: Where the micro-batches come from.
        defaults: For the runtime's settings.
    """

    def __init__(self, trainer: Any, world: World, session: Session, reference: int | None) -> None:
        """`reference` is the worker count behind the batch of a folder that is being resumed."""
        self._trainer, self._session = trainer, session
        args = trainer.args
        self.defaults: dict[str, object] = {
            "training.seed": args.seed if args.data_seed is None else args.data_seed,
            "training.clip_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
            "training.loss_scale": "dynamic"
            if trainer.accelerator.mixed_precision == "fp16"
            else None,
            "training.reference_workers": reference,
        }
        self._take_settings()
        world.micro_batches = self.micro_batches = self._count_micro_batches(reference)
        with (
            world.hidden(),
            replaced(trainer.accelerator, prepare_data_loader=lambda each, **_: each),
        ):
            self.loader = trainer.get_train_dataloader()
            self.parts = LoaderParts(self.loader)
            self.source = self._choose_source()
            self._measure()

    def _chosen(self, name: str) -> int | None:
        text = self._session.setting(name)
        return int(text) if self._session.is_chosen(name) and text.isdigit() else None

    def _take_settings(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        if size := self._chosen("training.micro_batch"):
            args.per_device_train_batch_size = trainer._train_batch_size = size
        if accumulation := self._chosen("training.accumulation_steps"):
            args.gradient_accumulation_steps = accumulation
        if steps := self._chosen("training.steps"):
            args.max_steps = steps
        if epochs := self._chosen("training.epochs"):
            args.num_train_epochs = epochs
            # Without a length, Trainer needs max_steps for its schedule.
            args.max_steps = -1 if isinstance(trainer.train_dataset, Sized) else args.max_steps

    def _count_micro_batches(self, reference: int | None) -> int:
        session, size = self._session, self._trainer._train_batch_size
        if total := self._chosen("training.global_batch"):
            if total % size:
                raise SettingsError(
                    f"training.global_batch = {total} is no multiple of Trainer's batch of {size}"
                )
            return int(total // size)
        accumulation: int = self._trainer.args.gradient_accumulation_steps
        self.defaults["training.accumulation_steps"] = accumulation
        given = session.setting("training.reference_workers")
        return accumulation * (int(given) if given.isdigit() else reference or session.workers)

    def _choose_source(self) -> Source:
        session, parts, sampler = self._session, self.parts, self.parts.sampler
        # The runtime counts a batch sampler's batches where it would count samples.
        self.micro_batch = parts.size if parts.is_regular else 1
        if self.micro_batch != self._trainer._train_batch_size:
            why = "the script's own loader makes the batches"
            session.call("pin", "training.micro_batch", str(self.micro_batch), why)
            accumulation = self._trainer.args.gradient_accumulation_steps
            session.call("pin", "training.accumulation_steps", str(accumulation), why)
        self.defaults["training.micro_batch"] = self.micro_batch
        if parts.streams or not parts.is_regular:
            sampler = None
        elif parts.drop_last and isinstance(sampler, Sized) and len(sampler) % parts.size:
            sampler = _Shortened(sampler, len(sampler) - len(sampler) % parts.size)
        elif type(sampler) in (RandomSampler, SequentialSampler) and (
            len(sampler) == len(parts.batches.samples)
            and not getattr(sampler, "replacement", False)
        ):
            self.defaults["training.shuffle"] = "on" if type(sampler) is RandomSampler else "off"
            sampler = None
        grouping = None if parts.is_regular else parts.grouping
        device = self._trainer.args.device
        return choose_source(session, parts.batches, parts.loaders, device, sampler, grouping)

    def _measure(self) -> None:
        trainer, counted = self._trainer, self.loader
        self.global_batch = self.micro_batch * self.micro_batches
        if self._session.setting("training.last_window") == "drop" and not self.parts.streams:
            kept = self.source.length() // self.global_batch * self.global_batch
            counted = DataLoader(counted.dataset, self.micro_batch, sampler=range(kept))
        (
            self.epochs, self.steps_per_epoch, _, self.samples_in_all, _, self.batches_per_epoch,
            self.steps,
        ) = trainer.set_initial_training_values(trainer.args, counted)  # fmt: skip
        self.epochs = self._chosen("training.epochs") or self.epochs
        self.defaults["training.steps"] = self.steps

    def describe(self, seed: int) -> dict[str, int]:
        """What must not change when a run resumes from one of Trainer's folders."""
        return {
            "the seed": seed,
            "the samples in a micro-batch": self.micro_batch,
            "the micro-batches in a step": self.micro_batches,
            "the samples in an epoch": 0 if self.parts.streams else self.source.length(),
        }
