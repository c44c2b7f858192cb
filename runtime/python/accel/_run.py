"""A run: from opening, through its steps, to saving and closing."""

import ctypes as c
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch

from accel import _library as raw
from accel._data import Batches
from accel._errors import UsageError
from accel._evaluation import evaluate
from accel._model import Model, Models, as_one
from accel._objects import Stateful, register_object
from accel._optimizer import Optimizer
from accel._randomness import END, seed_all, seed_of_step
from accel._session import Session
from accel._step import Step, Training

Collate = Callable[[list[Any]], Any]


class Run:
    """The keywords up to `settings` are the program's defaults, which files and flags override."""

    def __init__(
        self,
        model: Models,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        dataset: Any,
        *,
        micro_batch: int | None = None,
        global_batch: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        clip_norm: float | None = None,
        loss_scale: float | str | None = None,
        schedule: str | Callable[[int, int], float] | None = None,
        warmup: int | None = None,
        settings: Mapping[str, object] | None = None,
        collate: Collate | None = None,
        loader_workers: int = 0,
        state: Mapping[str, Stateful] | None = None,
    ) -> None:
        if not isinstance(dataset, Sized) or isinstance(
            dataset, torch.utils.data.DataLoader | torch.utils.data.IterableDataset
        ):
            raise UsageError(
                "accel needs the data set itself, with len() and indexing; it makes the DataLoader"
            )
        self._module, self._objects = as_one(model), dict(state or {})
        self._batches, self._loaders = Batches(dataset, collate), loader_workers
        self._optimizers: list[Optimizer] = []
        several = isinstance(optimizer, Sequence)
        for number, each in enumerate(
            optimizer if isinstance(optimizer, Sequence) else [optimizer]
        ):
            groups = sum(len(earlier.base_rates) for earlier in self._optimizers)
            self._optimizers.append(
                Optimizer(each, f"optimizer{number if several else ''}", self._module, groups)
            )
        self._peak = next(
            (rate for each in self._optimizers for rate in each.base_rates if rate), 0.0
        )
        self._device = next(
            (p.device for p in self._module.parameters() if p.is_cuda), torch.device("cpu")
        )
        self._training: Training | None = None
        self._step: Step | None = None
        self._ended = self._lent_interrupt = False

        defaults = {
            "training.micro_batch": micro_batch,
            "training.global_batch": global_batch,
            "training.epochs": epochs,
            "training.steps": steps,
            "training.seed": seed,
            "training.clip_norm": clip_norm,
            "training.loss_scale": loss_scale,
            "scheduler.kind": None if callable(schedule) else schedule,
            "scheduler.warmup": warmup,
            "scheduler.learning_rate": self._peak,
            **(settings or {}),
        }
        self._session = Session()
        try:
            self._open(schedule if callable(schedule) else None, defaults)
        except BaseException:
            self._session.close()
            raise
        lib, handle = self._session.lib, self._session.handle
        self.rank: int = lib.accel_rank(handle)
        self.workers: int = lib.accel_workers(handle)
        self.seed: int = lib.accel_seed(handle)
        self.folder = Path(os.fsdecode(lib.accel_run_dir(handle)))
        self.steps_done = 0

    def _open(
        self, schedule: Callable[[int, int], float] | None, defaults: Mapping[str, object]
    ) -> None:
        session = self._session
        options = raw.Options(
            c.sizeof(raw.Options), len(self._batches.samples), flags=raw.OVERWRITES_GRADIENTS
        )
        options.adopt = session.callback(raw.Adopt, self._adopt, None)
        if schedule:
            options.schedule = session.callback(
                raw.Schedule, lambda tick, total: float(schedule(tick, total)), float("nan")
            )
        if self._device.type == "cuda":
            options.stream = torch.cuda.current_stream(self._device).cuda_stream
        session.open(options)
        for name, value in defaults.items():
            if value is not None:
                session.check(
                    session.lib.accel_default(session.handle, name.encode(), str(value).encode())
                )

    def _adopt(self, spec: Any) -> None:
        for optimizer in self._optimizers:
            optimizer.adopt(spec.contents)

    def _declare_threads(self) -> None:
        threads, usual = str(torch.get_num_threads()), os.environ.get("OMP_NUM_THREADS", "1")
        self._session.lib.accel_depends_on(
            self._session.handle, b"PyTorch's thread count", threads.encode()
        )
        if threads != usual and self.rank == 0 and self._device.type == "cpu":
            warnings.warn(
                f"PyTorch has {threads} threads, where accel-launch gives {usual}. The weights "
                f"depend on that number: set OMP_NUM_THREADS={threads} to keep it on any number "
                "of workers.",
                stacklevel=4,
            )

    def _start(self) -> None:
        session = self._session
        if self._training:
            raise UsageError("a run can be entered only once")
        self._declare_threads()
        model = Model(
            session,
            self._module,
            {each for optimizer in self._optimizers for each in optimizer.parameter_ids()},
        )
        for optimizer in self._optimizers:
            optimizer.attach(session, self._peak)
        for name, kept in self._objects.items():
            register_object(session, f"state.{name}", kept.state_dict, kept.load_state_dict)
        # The runtime takes only unhandled signals, and a KeyboardInterrupt would lose the step.
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            self._lent_interrupt = True
        session.check(session.lib.accel_start(session.handle))
        model.restore()
        for optimizer in self._optimizers:
            optimizer.restore()
        self.steps_done = session.lib.accel_steps_done(session.handle)
        self._training = Training(
            session, model, self._optimizers, self._batches, self._loaders, self._device
        )

    def __enter__(self) -> "Run":
        try:
            self._start()
        except BaseException:
            self._close()
            raise
        return self

    def _take_interrupt_back(self) -> None:
        if self._lent_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._lent_interrupt = False

    def _close(self) -> int:
        if self._training:
            self._training.model.drop_gradients()
        result = self._session.close()
        self._take_interrupt_back()
        for optimizer in self._optimizers:
            optimizer.detach()
        if self._training:
            self._training.stop_loading()
        return result

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._step and not self._ended:  # after a break
                self.stop()
                self._advance()
        finally:
            result = self._close()
        if kind is None:
            raw.check(result)

    def _advance(self) -> Step | None:
        session, training = self._session, self._training
        if not training:
            raise UsageError("use the run inside `with accel.Run(...) as run`")
        if self._step and self._step.begun and not self._step.updated:
            training.model.buffers.undo_forward()
        if self._step:
            training.model.refresh()
            # An eval() at the very end is not meant for the steps of a longer run.
            goes_on = not session.finishing and self._step.number != self._step.total
            for optimizer in self._optimizers:
                optimizer.refresh()
                if goes_on:
                    optimizer.note_modes()
            for take_snapshot in session.at_step_end:
                take_snapshot()
        else:
            for optimizer in self._optimizers:
                optimizer.begin_loop()
        training.model.note_versions()
        training.model.drop_gradients()
        facts = session.lib.accel_next_step(session.handle)
        status = session.check()
        self.steps_done = session.lib.accel_steps_done(session.handle)
        self._step = Step(training, facts.contents) if facts else None
        if not facts:
            self._ended = True
            training.stop_loading()
            if status == raw.STOPPED:  # what follows the loop is for a finished run
                raise SystemExit(session.lib.accel_exit_status(status))
            self._take_interrupt_back()
            seed_all(seed_of_step(self.seed, self.steps_done), END, training.on_gpu)
        return self._step

    def __iter__(self) -> Iterator[Step]:
        while True:
            if self._step and not self._step.updated:
                raise UsageError(f"step {self._step.number} was left without step.update()")
            if not (step := self._advance()):
                return
            yield step

    def _request(self, request: int) -> None:
        if not self._ended:
            self._session.check(self._session.lib.accel_request(self._session.handle, request))

    def stop(self) -> None:
        """Any one rank may call it: all finish the run, for good, at the end of this step."""
        self._request(raw.REQUEST_FINISH)
        self._session.finishing = True

    def save(self) -> None:
        """Any one rank may call it: a checkpoint is made at the end of this step."""
        self._request(raw.REQUEST_SAVE)

    def long_work(self, seconds: float) -> None:
        """So long without progress, until the next step, is no hang."""
        self._session.check(self._session.lib.accel_long_work(self._session.handle, seconds))

    def evaluate(
        self,
        function: Callable[[Any], Any],
        dataset: Any,
        *,
        batch: int = 0,
        collate: Collate | None = None,
    ) -> Any:
        """All ranks call it, and get `function`'s results for all samples, in order."""
        batches = Batches(dataset, collate or self._batches.collate)
        return evaluate(
            self._session, self._module, function, batches, batch, self._loaders, self._device
        )
