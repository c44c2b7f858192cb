"""A run: the engine, a source of data, and the program's own loop around them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from accel._advice import Advice
from accel._best import BestScores
from accel._data.batches import Batches, Collate
from accel._data.choice import choose_source
from accel._engine import Engine, Stage
from accel._errors import SettingsError, UsageError
from accel._evaluation import evaluate
from accel._native import library as raw
from accel._native.session import Session
from accel._results import figures_in
from accel._state.names import Models, as_one
from accel._state.objects import Stateful
from accel._state.training import Optimizers, TrainingState
from accel._step import Step, as_number, checked_name

Hook = TypeVar("Hook", bound=Callable[[Step], object])

# Marks an exception. Keeping the exception itself would keep the failed pass's tensors.
_FROM_EVALUATION = "_accel_from_evaluation"


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"`{name}` is {' or '.join(map(repr, choices))}, not {value!r}")


_HAS_OWN_HOOKS = b"a rank has hooks that rank 0 lacks, which nobody would run in its absence"
_BREAKS = b"the program has left its loop by `break`, where a replacement cannot follow"
_NO_GRADIENT = (
    b"in a sharded run, .grad is None after step.update() unless step.sync() was called first, "
    b"and optimizer.state has only the worker's own parameters"
)


class Run:
    """A training run that gives the same weights on any number of workers, and after any crash.

    Entering it resumes from the run folder's newest checkpoint, or else gives all ranks rank 0's
    weights. Iterating gives the steps, and saves and stops between them.

        with accel.Run(model, optimizer, dataset, micro_batch=64, global_batch=256) as run:
            for step in run:
                for x, y in step:
                    step.backward(loss_fn(model(x), y))
                step.update()

    Attributes:
        rank: This worker's number, from 0.
        workers: How many there are.
        seed: The run's seed. It is known before `with`, for the initial weights.
    """

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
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
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batches_per_step: int | None = None,
        scheduler: Stateful | Sequence[Stateful] | None = None,
        step_scheduler: bool = True,
        batch_norm: Literal["all", "first"] | None = None,
        weighting: Literal["gradient", "loss"] | None = None,
    ) -> None:
        """Sets a run up. It starts when it is entered.

        The keywords from `micro_batch` to `settings` are the program's defaults, which accel.ini,
        the environment and the launcher's flags override.

        Args:
            model: A module, or a list or dict of them, already on `accel.device()`. It may be
                compiled, but not wrapped in DistributedDataParallel or FSDP.
            optimizer: An optimizer, or a list of them that step together. The first group's rate
                is the schedule's peak, and the other groups keep their ratio to it.
            dataset: Anything with `len()` and indexing, or an iterable. Every rank gives the whole
                data set, and the run shares it out.
            micro_batch: The samples in one forward and backward pass.
            global_batch: The samples in one step, over all workers. By default one micro-batch.
            epochs: The passes over the data. By default one.
            steps: The run's length in steps, in place of `epochs`.
            seed: Decides the data's order, dropout and augmentation. By default 0.
            clip_norm: The largest norm of the mean gradient. A larger one is scaled down to it.
            loss_scale: For f16, in place of a GradScaler: "dynamic", or a fixed factor.
            schedule: How the rate moves: "constant" (the default), "linear", "cosine",
                "polynomial", "inverse_sqrt", "cosine_restarts" or "warmup_stable_decay". Or a pure
                function of the count of updates and their total, giving a factor on the peak.
            warmup: The updates over which the rate climbs from 0 to its peak.
            settings: Any other defaults of accel.ini(5), such as `{"checkpoint.keep": 5}`.
            collate: Makes a micro-batch of a list of samples, as a DataLoader's `collate_fn`.
            loader_workers: Processes that load ahead, as a DataLoader's `num_workers`.
            state: Other objects to save, by name, with `state_dict` and `load_state_dict`. They
                are saved as they were at a step's end.
            sampler: Gives an epoch's indices, in place of the run's own shuffle. It is drawn under
                the epoch's seed, and must not split the data by rank.
            batch_sampler: Likewise, but gives each micro-batch's list of indices. It takes the
                place of `micro_batch` and `global_batch`.
            batches_per_step: How many of `batch_sampler`'s batches make a step, over all workers.
                By default one.
            scheduler: A learning-rate scheduler of PyTorch's or transformers', or a list of them,
                in place of `schedule` and `warmup`. It is saved, and stepped after each update.
                One that needs a metric, as ReduceLROnPlateau does, gets the step's loss.
            step_scheduler: False if the program steps `scheduler` itself, on all ranks: once an
                epoch, say, or with a validation loss.
            batch_norm: Which of a step's micro-batches move BatchNorm's running statistics. Use
                "all", as plain PyTorch does. The default is "first", with a warning.
            weighting: What a micro-batch's weight multiplies. Use "gradient", so that a large
                count of tokens cannot overflow f16. The default is "loss", with a warning if it
                overflows. The two differ in rounding.

        Raises:
            UsageError: If an argument is not supported. The message names it.
            SettingsError: If a setting is wrong.
        """
        _check_choice("batch_norm", batch_norm, "all", "first")
        _check_choice("weighting", weighting, "gradient", "loss")
        if scheduler is not None and (schedule is not None or warmup is not None):
            raise UsageError("`scheduler` takes the place of `schedule` and `warmup`")
        if batch_sampler is None and batches_per_step is not None:
            raise UsageError("`batches_per_step` is for a `batch_sampler`; give `global_batch`")
        if batch_sampler is not None and (micro_batch is not None or global_batch is not None):
            raise UsageError(
                "a `batch_sampler` makes the micro-batches; in place of `micro_batch` and "
                "`global_batch`, give `batches_per_step`"
            )
        session = Session()
        training = TrainingState(
            session,
            as_one(model),
            optimizer,
            schedulers=scheduler,
            steps_schedulers=step_scheduler,
            objects=state or {},
            chains_batch_norm=batch_norm == "all",
        )
        self._engine = Engine(session, training, weights_gradients=weighting == "gradient")
        self._collate, self._loaders = collate, loader_workers
        self._source = choose_source(
            session,
            Batches(dataset, collate),
            loader_workers,
            training.device,
            sampler,
            batch_sampler,
        )
        self._batches_per_step = 1 if batches_per_step is None else batches_per_step
        self._has_batch_sampler = batch_sampler is not None
        self._batch_norm, self._weighting = batch_norm, weighting
        self._schedule = schedule if callable(schedule) else None
        self._defaults = {
            "training.micro_batch": micro_batch,
            "training.global_batch": global_batch,
            "training.epochs": epochs,
            "training.steps": steps,
            "training.seed": seed,
            "training.clip_norm": clip_norm,
            "training.loss_scale": loss_scale,
            "scheduler.kind": None if callable(schedule) else schedule,
            "scheduler.warmup": warmup,
            **(settings or {}),
        }
        self._step: Step | None = None
        self._hooks: list[Callable[[Step], object]] = []
        self._any_rank_has_hooks: bool | None = None  # known once the loop begins
        self._best = BestScores(self._engine)
        self._logged: dict[str, float] = {}  # in this step, by `log`
        self._evaluated: dict[str, object] = {}  # likewise: the data set behind each name
        self._open()

    def _open(self) -> None:
        session = self._engine.session
        try:
            self._engine.open(self._source.length(), self._schedule, self._defaults)
        except BaseException:
            session.close()
            raise
        self.rank: int = session.rank
        self.workers: int = session.workers
        self.seed: int = self._engine.seed

    @property
    def folder(self) -> Path:
        """The run folder, with the checkpoints and the metrics. It follows one that is renamed."""
        return self._engine.session.folder

    @property
    def steps_done(self) -> int:
        """The steps that are finished, those before a resume included."""
        return self._engine.steps_done

    def _pin_batches(self) -> None:
        """The runtime then counts the sampler's batches where it would count samples."""
        session, why = self._engine.session, "its batch_sampler makes the micro-batches"
        session.call("pin", "training.micro_batch", "1", why)
        session.call("pin", "training.global_batch", str(self._batches_per_step), why)
        if session.setting("scheduler.unit") == "samples":
            raise SettingsError("scheduler.unit = samples does not work with a `batch_sampler`")

    def _start(self) -> None:
        engine, session, objects = self._engine, self._engine.session, self._engine.state.objects
        if not session.is_open:  # it has given way to a later run
            self._open()
        if self._has_batch_sampler:
            self._pin_batches()
        chosen = {"batch_norm": self._batch_norm or "first", "weighting": self._weighting or "loss"}
        for option, value in chosen.items():
            session.call("depends_on", f"Run's {option}", value)
        self._source.register(objects)
        self._best.register()
        engine.register()
        engine.start()
        self._source.follow_fork(objects)
        if engine.state.is_sharded and self.rank == 0:
            session.lib.accel_say(session.handle, _NO_GRADIENT)
        self._advice = Advice(session, engine.state.module, self._batch_norm, self._weighting)
        if self._source.length() != raw.STREAM:
            self._advice.at_start(self._source.length())

    def __enter__(self) -> "Run":
        if self._engine.stage is not Stage.NOT_STARTED:
            raise UsageError("a run can be entered only once")
        try:
            self._start()
        except BaseException as error:
            self._engine.advise_on(error)
            self._close()
            raise
        return self

    def _close(self) -> int:
        result = self._engine.close()
        self._source.close()
        return result

    def __exit__(self, _kind: object, error: BaseException | None, *_: object) -> None:
        try:
            self._engine.advise_on(error)
            if error is None and self._step:  # after a break
                self._finish_early()
            elif getattr(error, _FROM_EVALUATION, False):
                self._engine.abandon()  # every rank has raised it, so no survivor would save
        finally:
            result = self._close()
        if error is None:
            raw.check(result)

    def _finish_early(self) -> None:
        # A replacement would get the state from after the code that follows the loop, and then
        # run that code on it again.
        self._engine.session.call("forgo_recovery", _BREAKS)
        # A step that is given up has no line in the metrics, so its values follow the last one.
        counts = self._engine.stage in (Stage.SYNCED, Stage.UPDATED)
        orphans = {} if counts else self._logged
        self.stop()
        self._advance(runs_hooks=counts)
        for name, value in orphans.items():
            self.log(name, value)

    def _call_hooks(self) -> None:
        step = self._step = self._step or Step(self._engine, self._source, self._advice)
        for hook in self._hooks:
            hook(step)

    def _compare_hooks(self) -> bool:
        """Whether any rank has hooks. A replacement is still alone here, but has been told."""
        session = self._engine.session
        counts = session.gather_objects(len(self._hooks))
        if max(counts) > counts[0]:
            session.call("forgo_recovery", _HAS_OWN_HOOKS)
        return any(counts) or session.group().uses_hooks

    def _advance(self, runs_hooks: bool = True) -> Step | None:
        engine = self._engine
        if engine.stage is Stage.ENDED:
            return None
        is_first = self._any_rank_has_hooks is None
        if is_first:
            self._any_rank_has_hooks = self._compare_hooks()
        if self._any_rank_has_hooks and runs_hooks:
            engine.run_hooks(self._call_hooks)
        if is_first:
            self._source.begin_loop()
        self._step, self._logged, self._evaluated = None, {}, {}
        if engine.begin_step():
            self._step = Step(engine, self._source, self._advice)
        else:
            self._source.close()
            for scheduler in engine.state.schedulers.values() if self.rank == 0 else ():
                scheduler.warn_if_never_stepped()
        return self._step

    def _check_entered(self) -> None:
        if self._engine.stage is Stage.NOT_STARTED or not self._engine.session.is_open:
            raise UsageError("use the run inside `with accel.Run(...) as run`")

    def __iter__(self) -> Iterator[Step]:
        """Gives the steps that remain. On a stop signal it saves, and raises SystemExit."""
        self._check_entered()
        while True:
            if self._step and not self._step.updated:
                raise UsageError(f"step {self._step.number} was left without step.update()")
            if not (step := self._advance()):
                return
            yield step

    def after_step(self, hook: Hook) -> Hook:
        """Adds a hook: work that is done at least once for each step, whichever worker dies.

        This is the place to evaluate, to save the best model and to call a tracker. Hooks run in
        the order of their adding, after the loop's body and before the step is finished. If a
        worker fails meanwhile, the next start runs that step's hooks again, from the state that
        they began with. Add hooks before the loop; this method works as a decorator.

        Args:
            hook: Is called with the step. `.grad` is empty by then.

        Returns:
            `hook` itself.
        """
        if self._any_rank_has_hooks is not None:
            raise UsageError("add hooks before the loop, so that a resume has them from its start")
        self._hooks.append(hook)
        return hook

    def stop(self) -> None:
        """Finishes the run for good, at the end of this step. Any one rank may call it."""
        self._engine.finish()

    def save(self) -> None:
        """Makes a checkpoint at the end of this step. Any one rank may call it."""
        self._engine.save()

    def save_as(self, name: str) -> Path:
        """Writes the present state to a named checkpoint, for `accel.load`. All ranks call it.

        It replaces the one of that name atomically. It is never pruned, and never resumed from.

        Args:
            name: Up to 63 letters, digits, "-" and "_".

        Returns:
            Its folder, `checkpoints/NAME` in the run folder, once it is on disk.

        Raises:
            Error: On all ranks, if it cannot be written. The earlier one stays, and a program that
                catches this can go on training.
        """
        self._check_entered()
        self._engine.save_as(name)
        return self.folder / "checkpoints" / name

    def save_best(
        self, score: float | torch.Tensor, name: str = "best", *, higher_is_better: bool = False
    ) -> bool:
        """Calls `save_as` if the score is the best so far. All ranks call it, with the same score.

        The best score is saved with the run, so a resume cannot replace a better model. Before the
        loop it counts only at a fresh start, as a baseline.

        Args:
            score: Such as a validation loss from `evaluate`. NaN is never the best.
            name: The checkpoint's name. Each name has a best score of its own.
            higher_is_better: True for a score such as an accuracy.

        Returns:
            Whether it was the best so far.
        """
        self._check_entered()
        # An unbroken run is never offered the model that a resume begins with.
        if self._engine.stage is Stage.BEFORE_LOOP and self.steps_done > 0:
            return False
        sign = -1 if higher_is_better else 1
        return self._best.offer(self.folder / "checkpoints", name, as_number(score), sign)

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Adds a finished figure, such as a perplexity, to metrics.jsonl and TensorBoard.

        It joins the current step's line. Before the loop it joins step 1's, or on a resume is only
        printed. After the loop it goes to a last line of its own.

        Args:
            name: Up to 63 bytes.
            value: Recorded as it is. If the ranks' differ, the lowest rank's counts.
        """
        self._check_entered()
        self._logged[checked_name(name)] = as_number(value)
        self._engine.session.call("log_value", name, self._logged[name])

    def long_work(self, seconds: float) -> None:
        """Tells the supervisor that a time without progress is no hang.

        Args:
            seconds: How long it may take, or `math.inf`. It ends sooner if the next step begins.
        """
        self._engine.session.call("long_work", seconds)

    def evaluate(
        self,
        function: Callable[[Any], Any],
        dataset: Any,
        *,
        batch: int = 0,
        collate: Collate | None = None,
        name: str | None = "eval",
    ) -> Any:
        """Calls `function` on a data set's batches, shared among the workers. All ranks call it.

        The model, and any module in `state`, is in eval mode and has no gradients meanwhile, and
        training is left as it was. Each sample counts once, and the result does not depend on the
        number of workers. `function` sees only this worker's batches, so it should return what it
        finds, and not collect it elsewhere.

        Args:
            function: Takes a batch. It returns a float (the batch's mean), an `accel.Mean` or
                `accel.Sum`, a tensor or list with an entry for each sample, or a tuple or dict of
                those.
            dataset: Anything with `len()` and indexing, or an iterable, which is read into memory.
            batch: The samples in a batch. By default, the run's `micro_batch`.
            collate: By default, the run's.
            name: Means and sums are logged under this name, or as "NAME/KEY" if they are in a dict.
                None logs nothing.

        Returns:
            On every rank, what `function` returns, for the whole data set. Floats become their
            weighted mean, as a float. Entries are joined in the samples' order: into one tensor,
            or into a list if their shapes differ.

        Raises:
            Exception: Whatever `function` or the data set has raised on any rank is raised on all.
                A program that catches it can go on training.
        """
        self._check_entered()
        state = self._engine.state
        batches = Batches(dataset, collate or self._collate)
        try:
            result = evaluate(
                self._engine.session,
                state.modules,
                function,
                batches,
                batch,
                self._loaders,
                state.device,
            )
        except Exception as error:
            setattr(error, _FROM_EVALUATION, True)
            raise
        for key, value in figures_in(result, name) if name else ():
            if self._evaluated.setdefault(key, dataset) is not dataset and self.rank == 0:
                warnings.warn(
                    f'two data sets are logged as "{key}" in one step, so the metrics keep only '
                    "the later; give each evaluation a `name`",
                    stacklevel=2,
                )
            self.log(key, value)
        return result
