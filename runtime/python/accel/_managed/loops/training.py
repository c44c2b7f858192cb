"""Ties each backward pass of an Accelerate loop to the batch that it came from, and to its window.

Accelerate counts calls of `accumulate`, and ends a window when any loader ends. Here the windows
are part of the loader's dealing, so only the loader that is trained on has a say in them.
"""

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from accel._data.randomness import FORWARD, UPDATE, seed_all, seed_of_epoch
from accel._data.source import declare_data
from accel._errors import SettingsError, UsageError
from accel._managed.job import Level, job
from accel._managed.loops.loader import DealtLoader, Deck, Pass, Place, Turn
from accel._managed.loops.sums import Sums
from accel._native import library as raw

_THE_SCRIPTS_OWN = (
    *(f"training.{name}" for name in (
        "micro_batch", "global_batch", "accumulation_steps", "epochs", "steps", "shuffle",
        "last_window", "clip_norm", "loss_scale",
    )),
    *(f"scheduler.{name}" for name in (
        "kind", "learning_rate", "warmup", "total", "final_ratio", "scale",
    )),
)  # fmt: skip
_WAY_OUT = "or run the script without --managed"


class Training:
    """The one run behind all of a script's Accelerators.

    Attributes:
        reference: The number of workers that the script's batch and schedule are meant for.
        in_hand: The batch that the script is working on, if it is inside a loader's loop.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        session = self.session = job.open(raw.SUMS_ONLY | raw.HANDS_OVER)
        if name := next(filter(session.is_chosen, _THE_SCRIPTS_OWN), None):
            raise SettingsError(f"{name} is set, but an Accelerate loop decides that itself")
        job.announce(Level.LOOP, "it has a loop of its own on Accelerate")
        self.rank, self.workers = session.rank, session.workers
        seed = torch.initial_seed()  # as the script has set it
        if session.is_chosen("training.seed"):
            seed = int(session.setting("training.seed"))
        self.seed: int = session.gather_objects(seed)[0]
        given = session.setting("training.reference_workers")
        self.is_reference_given = given.isdigit()
        self.set_reference(int(given) if given.isdigit() else self.workers)
        self.has_told_length = False
        self.sums = Sums(session)
        self.decks: list[Deck] = []
        self.late_models: list[nn.Module] = []
        self.in_hand: Turn | None = None
        self._fetched: list[Turn] = []  # since the last backward pass
        self._last: Turn | None = None  # that had one
        self._feeder: Deck | None = None
        self._follows_load = self._is_in_backward = self._has_stray_gradient = False
        self._is_mean_unused = self._has_just_dropped = False
        self._seed_after_update: int | None = None
        optimizers.register_optimizer_step_pre_hook(self._before_update)
        optimizers.register_optimizer_step_post_hook(self._after_update)

    def set_reference(self, reference: int) -> None:
        self.reference = reference
        if reference != self.workers:
            job.say(
                f"the batch, len(loader) and the scheduler are those of {reference} worker"
                f"{'s' * (reference > 1)}, but the job has {self.workers}; what the script "
                "computes from accelerator.num_processes, or by counting iterations rather than "
                "sync_gradients, will differ"
            )

    def enter(self, phase: raw.Phase) -> None:
        if self.session.is_open:
            self.session.enter(phase)

    def add_model(self, model: nn.Module) -> None:
        if self.sums.has_started:
            self.late_models.append(model)
            return
        self.sums.modules.append(model)
        known = set(map(id, self.sums.trainable))
        for parameter in model.parameters():
            if parameter.requires_grad and id(parameter) not in known:
                self.sums.trainable.append(parameter)
                parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def deal(
        self, accelerator: Any, data_loader: Any, device_placement: Any = None, **_: object
    ) -> Any:
        """In place of `prepare_data_loader`."""
        if not isinstance(data_loader, DealtLoader):
            self.decks.append(Deck(data_loader, len(self.decks)))
            places = accelerator.device_placement if device_placement is None else device_placement
            device = accelerator.device if places else None
            data_loader = DealtLoader(self.decks[-1], self, accelerator, device)
        if data_loader not in accelerator._dataloaders:
            accelerator._dataloaders.append(data_loader)
        return data_loader

    def seems_to_train_on(self, deck: Deck) -> bool:
        """A guess, which matters only on another number of workers than the reference.

        Training needs the reference's dealing, and an evaluation one that keeps the samples' order.
        """
        models = [each for each in self.sums.modules if not isinstance(each, nn.ParameterList)]
        # Pretrained models come in eval mode, and some scripts leave them so.
        trains = (deck.number == 0 and not self._feeder) or all(each.training for each in models)
        return deck is self._feeder or (
            torch.is_grad_enabled() and trains and bool(self.sums.trainable)
        )

    def note_fetch(self, turn: Turn) -> None:
        turn.fetched_with_grad = torch.is_grad_enabled()
        self.in_hand, self._seed_after_update = turn, None
        self._fetched.append(turn)
        self.sums.note_buffers()

    def note_gather(self, left_any_out: bool) -> None:
        if not (turn := self.in_hand) or not turn.of:
            return
        if left_any_out and turn.of.has_fed:
            job.say(
                "a gather inside the training loop has left out a rank that holds only a filler; "
                "gather what has nothing to do with the batch outside the loop"
            )
        turn.saw_gather = True
        if turn.of.reference != self.workers and turn.iteration > 0 and not turn.of.has_fed:
            job.say(
                "a loader that was taken for the training's is gathered from, and its batches do "
                "not come in the data set's order; call model.eval() before an evaluation's loop"
            )

    def note_end(self, ended: Pass) -> None:
        if ended.has_fed:
            self._seed_alike(ended.epoch, 0)
            return
        looked = any(turn.of is ended for turn in self._fetched)
        self._fetched = [turn for turn in self._fetched if turn.of is not ended]
        if looked and self._follows_load and ended.deck.place.is_trained_on and ended.first > 0:
            job.say(
                "a pass over the training's loader after load_state began at the restored place, "
                "but did not train; the next pass begins there too"
            )
            return
        ended.deck.count(ended)
        ended.deck.place = Place(ended.epoch + 1)

    def _seed_alike(self, epoch: int, position: int) -> None:
        """Outside a batch's own work all ranks draw the same numbers, or they would drift apart."""
        seed_all(seed_of_epoch(self.seed, epoch, position), UPDATE, self._device)

    def note_load(self, restores_place: bool) -> None:
        self._fetched, self._last, self._follows_load = [], None, restores_place
        self.sums.note_buffers()

    def _note_gradient(self, _parameter: torch.Tensor) -> None:
        self._has_stray_gradient |= not self._is_in_backward

    def _refuse_stray_gradient(self) -> None:
        if self._has_stray_gradient and any(
            each.grad is not None and each.grad.any() for each in self.sums.trainable
        ):
            raise UsageError(
                "a gradient came from loss.backward(), so no other worker has it; call "
                f"accelerator.backward(loss), {_WAY_OUT}"
            )
        self._has_stray_gradient = False

    def _before_update(self, *_: object) -> None:
        if job.level is Level.LOOP:
            self._refuse_stray_gradient()
            self._is_mean_unused = False

    def _after_update(self, *_: object) -> None:
        if self._seed_after_update is not None:
            seed_all(self._seed_after_update, FORWARD, self._device)
        self._seed_after_update = None

    def _seed_after_backward(self, accelerator: Any, turn: Turn) -> None:
        if not turn.of:
            return
        if self._fetched:  # the rest of a window that was read ahead
            seed_all(self._fetched[0].seed, FORWARD, self._device)
            return
        self._seed_alike(self.sums.steps, 1 if turn.closes_window else turn.iteration + 2)
        # A GAN goes on to draw noise for its other model, which must differ between the batches.
        if len(accelerator._optimizers) > 1 and len(accelerator._models) > 1:
            self._seed_after_update = seed_of_epoch(turn.seed, self.sums.steps)

    def _turn_without_batch(self, accumulation: int) -> Turn:
        last = self._last
        if last and last.of and last.of.is_exhausted:
            raise UsageError(
                "the script trains on after its loader has ended, as with itertools.cycle, which "
                "replays old batches; use `while True: yield from loader`, " + _WAY_OUT
            )
        if last and last.of and last.iterations == 1:
            return last  # as in a GAN, where each backward pass is an update of its own
        if last and last.of:
            raise UsageError(
                f"a second backward pass for one batch is not possible while {last.iterations} "
                f"iterations are accumulated; add the losses up, {_WAY_OUT}"
            )
        if self.reference != self.workers:
            raise UsageError(
                "the script trains on batches that no prepared loader gave it, so accel cannot "
                f"share out those of {self.reference} workers; pass the loader to prepare()"
            )
        job.say(
            "no prepared loader gives the script its batches, so their order, the random numbers "
            "and the place in the data are its own affair"
        )
        iteration = (last.iteration + 1) % last.iterations if last else 0
        return Turn(None, 0, accumulation * self.workers, iteration, accumulation, 1)

    def _waiting(self) -> list[Turn]:
        """The batches that the next backward pass may be for. They are all of one pass."""
        if not self._fetched or (self._last and not self._last.of):
            return []
        newest = max(
            reversed(self._fetched),
            key=lambda turn: (
                bool(turn.of and turn.of.deck is self._feeder),
                turn.fetched_with_grad,
            ),
        )
        return [turn for turn in self._fetched if turn.of is newest.of]

    def _next_turn(self, accumulation: int) -> Turn:
        if not (waiting := self._waiting()):
            return self._turn_without_batch(accumulation)
        # Some scripts fetch a whole window first, to count its tokens.
        is_read_ahead = waiting[-1].closes_window and waiting[0].window == waiting[-1].window
        return waiting[0] if is_read_ahead else waiting[-1]

    def begin_iteration(self, accelerator: Any) -> None:
        """In place of `_do_sync`, as `accumulate` is entered."""
        turn = self._next_turn(accelerator.gradient_accumulation_steps)
        accelerator.gradient_state._set_sync_gradients(turn.closes_window)
        self.sums.note_buffers()
        if turn is not self.in_hand and turn in self._fetched:  # others have been fetched since
            seed_all(turn.seed, FORWARD, accelerator.device)

    def _check_turn(self, turn: Turn) -> None:
        if turn.of and turn.of.reference != self.reference:
            raise UsageError(
                "the script trains on a loader that accel took for an evaluation's; call "
                "model.train() before the loop, outside torch.no_grad(), or use "
                f"{self.reference} workers"
            )
        waiting = self._waiting()
        if turn in waiting[1:] and self._follows_load:
            raise UsageError(
                "load_state has restored the place in the data, and the script then passed over "
                f"{len(waiting) - 1} more batches; use skip_first_batches or nothing, {_WAY_OUT}"
            )
        if turn in waiting[1:]:
            job.say(
                "a batch was fetched but had no backward pass, so it is left out of its window; "
                "that is right if the script skips it, but not if it only reads ahead of the model"
            )
        if any(each.saw_gather for each in waiting):
            job.say(
                "gather was called between fetching a batch and its backward pass; if the loss "
                "uses its result, the weights depend on the number of workers"
            )

    def _drop_unfinished(self, turn: Turn) -> None:
        left = self.sums.window
        if not left or (left.of is turn.of and left.window == turn.window):
            return
        if self._has_just_dropped:
            raise UsageError(
                f"the script keeps leaving its loader before the {left.iterations} iterations of a "
                f"window are done, so it would never update; iterate over it, {_WAY_OUT}"
            )
        job.say("the script left a window before its last batch, so its gradients are dropped")
        self._has_just_dropped = True
        self.sums.drop()

    def _start(self, accelerator: Any, turn: Turn) -> None:
        known = set(map(id, self.sums.modules.parameters()))
        groups = (group for each in accelerator._optimizers for group in each.param_groups)
        # DDP would leave such a parameter to drift apart between the workers.
        loose = [each for group in groups for each in group["params"] if id(each) not in known]
        self.add_model(nn.ParameterList(loose))
        accumulation = turn.of.accumulation if turn.of else turn.iterations
        defaults: dict[str, object] = {
            "training.micro_batch": 1,
            "training.global_batch": accumulation * self.reference,
            # With a scale the runtime takes an overflow as routine, and leaves it to the scaler.
            "training.loss_scale": 1 if accelerator.scaler else "off",
        }
        if turn.of:
            declare_data(self.session, turn.of.deck.plain.dataset)
        self.sums.start(defaults)

    def _advance(self, turn: Turn) -> None:
        """Moves every loader that had a part in this iteration on."""
        waiting = self._waiting()
        ahead = waiting[waiting.index(turn) + 1 :] if turn in waiting else []
        newest = {each.of: each for each in self._fetched if each not in ahead}
        for started, each in newest.items():
            if started:
                started.deck.count(started)
                if not started.is_open and started is not turn.of:  # an evaluation that was left
                    started.deck.place = Place(started.epoch + 1)
                elif each.closes_window:
                    end = each.window + each.micro_batches
                    started.deck.place = Place(
                        started.epoch, end, each.ends_epoch, started is turn.of
                    )
        self._fetched, self._follows_load = ahead, False
        self._last = dataclasses.replace(turn)
        self._feeder = turn.of.deck if turn.of else None

    def _close_window(self, accelerator: Any, turn: Turn, earlier: list[Any]) -> None:
        if turn.iterations > 1 and self._is_mean_unused and any(each.any() for _, each in earlier):
            raise UsageError(
                "the optimizer was not stepped at the end of the last window; a script that "
                f"accumulates by hand must use accelerator.accumulate(), {_WAY_OUT}"
            )
        groups = (group for each in accelerator._optimizers for group in each.param_groups)
        rate = next((float(each["lr"]) for each in groups if each.get("lr") is not None), None)
        self._is_mean_unused = self.sums.close(rate, overflows=bool(accelerator.scaler))
        self._has_just_dropped = False
        for optimizer in () if accelerator.scaler else accelerator._optimizers:
            optimizer._is_overflow = not self._is_mean_unused  # which holds the scheduler back

    def backward(self, accelerator: Any, loss: torch.Tensor, **options: Any) -> None:
        """In place of Accelerate's. `loss` is the mean over the batch, and stays undivided."""
        turn = self._next_turn(accelerator.gradient_accumulation_steps)
        self._check_turn(turn)
        self._refuse_stray_gradient()
        accelerator.gradient_state._set_sync_gradients(turn.closes_window)
        earlier = [(each, each.grad) for each in self.sums.trainable if each.grad is not None]
        for parameter, _ in earlier:
            parameter.grad = None
        self._is_in_backward = True
        try:
            (accelerator.scaler.scale(loss) if accelerator.scaler else loss).backward(**options)
        finally:
            self._is_in_backward = False
        if any(each.grad is not None for late in self.late_models for each in late.parameters()):
            raise UsageError(
                "a model that was prepared after the first backward pass cannot be trained; "
                f"prepare all models first, {_WAY_OUT}"
            )
        if not self.sums.has_started:
            self._start(accelerator, turn)
        self._drop_unfinished(turn)
        self.sums.add(turn, float(loss.detach().sum()))
        self._advance(turn)
        if turn.closes_window:
            self._close_window(accelerator, turn, earlier)
        for parameter, gradient in earlier:
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        self._seed_after_backward(accelerator, turn)
