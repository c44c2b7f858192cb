"""`save_state` and `load_state`: Accelerate's own files, and a record of the place in the data.

Many scripts save on the main process alone, so saving waits for no other rank. All ranks hold the
same state, and the random numbers follow from the place, so one rank's files are enough.
"""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel._errors import Error, SettingsError, UsageError
from accel._managed.job import IS_TRIAL, job
from accel._managed.loops import publishing
from accel._managed.loops.loader import Deck, Place
from accel._managed.loops.training import Training
from accel._managed.patching import replaced
from accel._native import library as raw
from accel._native.session import say

_NUMBERED = "checkpoint_"


def _shape(deck: Deck) -> str:
    size = f"batches of {deck.parts.size}"
    is_sized = hasattr(deck.plain.dataset, "__len__")
    return f"{len(deck.plain.dataset)} samples in {size}" if is_sized else f"a stream in {size}"


class States:
    def __init__(self, accelerator: Any, training: Training) -> None:
        self._accelerator, self._training = accelerator, training

    @property
    def _handles_files(self) -> bool:
        accelerator = self._accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        return bool(
            accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        )

    def _numbered_folders(self) -> list[Path]:
        found = Path(self._accelerator.project_dir, "checkpoints").glob(f"{_NUMBERED}*")
        numbers = {each: each.name.removeprefix(_NUMBERED) for each in found}
        return sorted(
            (each for each in numbers if numbers[each].isdecimal()),
            key=lambda each: int(numbers[each]),
        )

    def _facts(self) -> dict[str, Any]:
        training = self._training
        return {
            "reference_workers": training.reference,
            "accumulation": self._accelerator.gradient_accumulation_steps,
            "seed": training.seed,
            "steps": training.sums.steps,
            "next_save": self._accelerator.project_configuration.iteration,
            "loaders": [
                {"shape": _shape(deck), **dataclasses.asdict(deck.place)} for deck in training.decks
            ],
        }

    def _write(self, stock: Callable[..., Any], folder: Path, *rest: Any, **more: Any) -> None:
        config = self._accelerator.project_configuration
        staging = publishing.begin(folder, self._training.rank)
        try:
            with replaced(config, automatic_checkpoint_naming=False):
                stock(str(staging), *rest, **more)
            publishing.commit(staging, folder, self._facts())
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if config.automatic_checkpoint_naming and config.total_limit:
            others = [each for each in self._numbered_folders() if each != folder]
            for old in others[: max(len(others) + 1 - config.total_limit, 0)]:
                shutil.rmtree(old)

    def _call_hooks_aside(self) -> None:
        """On a rank that writes nothing. A hook may still wait for the others."""
        accelerator = self._accelerator
        accelerator.project_configuration.iteration += 1
        if not accelerator._save_model_state_pre_hook:
            return
        weights = [model.state_dict() for model in accelerator._models]
        with tempfile.TemporaryDirectory() as folder:
            for hook in accelerator._save_model_state_pre_hook.values():
                hook(accelerator._models, weights, folder)
            if written := sorted(each.name for each in Path(folder).iterdir()):
                say(
                    f"rank {self._training.rank}'s own copy of {written[0]} is not kept; a saved "
                    "state has only what the hooks write on the main process"
                )

    def save(
        self, stock: Callable[..., Any], output_dir: Any = None, *rest: Any, **more: Any
    ) -> Path:
        config = self._accelerator.project_configuration
        if config.automatic_checkpoint_naming:
            output_dir = Path(config.project_dir, "checkpoints", f"{_NUMBERED}{config.iteration}")
            if self._handles_files and output_dir.exists():
                raise UsageError(
                    f"{output_dir} exists already; load it, or choose another project_dir"
                )
        if output_dir is None:
            raise UsageError("save_state needs a folder, or automatic_checkpoint_naming")
        if IS_TRIAL and self._handles_files:
            say(
                f"under --verify save_state does not make {output_dir}; if the script needs that "
                "folder, end the runs before this save with --verify-steps"
            )
        with self._training.session.timing(raw.Phase.CHECKPOINT):
            if self._handles_files and not IS_TRIAL:
                self._write(stock, Path(output_dir), *rest, **more)
            else:
                self._call_hooks_aside()
        return Path(output_dir)

    def _find(self, input_dir: Any) -> tuple[Path, dict[str, Any] | None]:
        """Collective. The first gather waits for a rank that is still saving."""
        session = self._training.session
        session.gather(b"")
        if (
            input_dir is None
            and self._accelerator.project_configuration.automatic_checkpoint_naming
        ):
            input_dir = next(reversed(self._numbered_folders()), None)
        if input_dir is None or not (folder := Path(input_dir).expanduser()).is_dir():
            raise ValueError(f"there is no saved state in {input_dir or 'the project folder'}")
        failure = None
        if self._handles_files:
            try:
                publishing.finish_moving(folder)
                publishing.read(folder, verifies=True)
            except (Error, OSError) as error:
                failure = str(error)
        if failure := next(filter(None, session.gather_objects(failure)), None):
            raise Error(failure)
        return folder, publishing.read(folder, verifies=False)

    def _check(self, folder: Path, facts: dict[str, Any]) -> None:
        training = self._training
        is_settled = training.is_reference_given or training.sums.has_started
        pairs = [
            (
                "gradient_accumulation_steps",
                facts["accumulation"],
                self._accelerator.gradient_accumulation_steps,
            ),
            *(
                [("training.reference_workers", facts["reference_workers"], training.reference)]
                * is_settled
            ),
            *(
                (f"loader {deck.number}", saved["shape"], _shape(deck))
                for deck, saved in zip(training.decks, facts["loaders"], strict=False)
                if saved["batch"] > 0 and not saved["is_at_end"]
            ),
        ]
        is_mid_epoch = any(each["batch"] > 0 and not each["is_at_end"] for each in facts["loaders"])
        for what, then, now in pairs:
            if then != now and is_mid_epoch:
                raise SettingsError(
                    f"cannot go on from the middle of an epoch in {folder}: {what} was {then} and "
                    f"is now {now}; restore that, or remove {publishing.RECORD} to load the rest"
                )
            if then != now:
                job.say(f"changed since {folder} was saved: {what} was {then} and is now {now}")

    def _restore(self, facts: dict[str, Any]) -> None:
        training, reference = self._training, facts["reference_workers"]
        if reference != training.reference and not (
            training.is_reference_given or training.sums.has_started
        ):
            if training.has_told_length:
                job.say(
                    "the script took len(loader) before load_state told how many workers its batch "
                    "is meant for, so a schedule or a number of steps that comes from it has "
                    f"changed; to keep them, add --set training.reference_workers={reference}"
                )
            training.set_reference(reference)
        training.seed, training.sums.steps = facts["seed"], facts["steps"]
        self._accelerator.project_configuration.iteration = facts["next_save"]
        for deck, saved in zip(training.decks, facts["loaders"], strict=False):
            deck.restore(Place(**{name: value for name, value in saved.items() if name != "shape"}))

    def load(
        self, stock: Callable[..., Any], input_dir: Any = None, *rest: Any, **more: Any
    ) -> None:
        training = self._training
        with training.session.timing(raw.Phase.CHECKPOINT):
            folder, facts = self._find(input_dir)
            if facts:
                self._check(folder, facts)
            training.sums.drop()
            stock(os.fspath(folder), *rest, **more)
        training.note_load(restores_place=bool(facts))
        if facts:
            self._restore(facts)
        else:
            job.say(
                f"{folder} has no record of a managed run, so it is not checked, and neither the "
                "order of the data nor the place in it can be restored"
            )
