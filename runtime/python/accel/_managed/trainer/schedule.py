"""Who sets the learning rate: Trainer's scheduler, unless the user's settings give a schedule."""

from typing import Any

from accel._errors import SettingsError
from accel._native.session import Session

SETTINGS = (
    "scheduler.kind", "scheduler.warmup", "scheduler.total", "scheduler.final_ratio",
    "scheduler.unit", "scheduler.scale", "scheduler.power", "scheduler.cycles",
    "scheduler.timescale", "scheduler.decay",
)  # fmt: skip
_KINDS = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "inverse_sqrt": "inverse_sqrt",
}


class RuntimeSchedule:
    """What Trainer and its callbacks see as the scheduler while the runtime sets the rates."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self._trainer.optimizer.param_groups]

    def step(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """Enough for the LambdaLR that stock Trainer would load it into."""
        rates, step = self.get_last_lr(), self._trainer.state.global_step
        return {"last_epoch": step, "_last_lr": rates, "lr_lambdas": [None] * len(rates)}

    def load_state_dict(self, _state: object) -> None:
        pass


def take_settings(trainer: Any, session: Session, steps: int) -> dict[str, object]:
    """Before Trainer makes its optimizer. Returns defaults for the runtime."""
    args = trainer.args
    if session.is_chosen("scheduler.learning_rate"):
        args.learning_rate = float(session.setting("scheduler.learning_rate"))
    chosen = [name for name in SETTINGS if session.is_chosen(name)]
    # Trainer's own scheduler counts steps already.
    chosen = [name for name in chosen if session.setting(name) != "steps"]
    if not chosen:
        return {}
    given = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    kind = None if args.lr_scheduler_kwargs else _KINDS.get(given)
    if trainer.lr_scheduler is not None:
        raise SettingsError(f"{chosen[0]} is set, but the script makes its own scheduler")
    if not kind and "scheduler.kind" not in chosen:
        raise SettingsError(
            f"{chosen[0]} is set, but accel has no schedule that is the same as the "
            f"script's {given}; set scheduler.kind too"
        )
    trainer.lr_scheduler = RuntimeSchedule(trainer)
    warmup = 0 if given == "constant" else args.get_warmup_steps(steps)
    return {"scheduler.kind": kind, "scheduler.warmup": warmup}


def describe(trainer: Any) -> str:
    """Loading a scheduler's state would undo a change of these, or let it pass unseen."""
    args = trainer.args
    rate = (
        "" if isinstance(trainer.lr_scheduler, RuntimeSchedule) else f" to {args.learning_rate:g}"
    )
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    options = f" and {args.lr_scheduler_kwargs}" if args.lr_scheduler_kwargs else ""
    return f"{kind} with a warm-up of {args.warmup_steps:g}{rate}{options}"
