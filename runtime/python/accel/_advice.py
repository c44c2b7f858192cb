"""Names the option of `Run` that a program needs, where the default has to stay as released."""

import math
import warnings

from torch import nn

from accel._native import library as raw
from accel._native.session import Session
from accel._state.batch_norm import batch_norms


class Advice:
    def __init__(
        self, session: Session, module: nn.Module, batch_norm: str | None, weighting: str | None
    ) -> None:
        """An option that the program has given draws no advice, whatever its value."""
        self._session, self._layers = session, batch_norms(module)
        self._on_batch_norm = batch_norm is None and bool(self._layers) and session.rank == 0
        self._scales_loss = session.setting("training.loss_scale") != "off"
        self._on_weighting = weighting is None and session.rank == 0

    def at_start(self, samples: int) -> None:
        """`samples` in an epoch. Otherwise the run would fail only at that epoch's end."""
        setting = self._session.setting
        micro_batch = int(setting("training.micro_batch"))
        left = samples % int(setting("training.global_batch"))
        lone = [name for name, each in self._layers.items() if isinstance(each, nn.BatchNorm1d)]
        keeps = setting("training.last_window") == "keep"
        if lone and keeps and left % micro_batch == 1 and self._session.rank == 0:
            warnings.warn(
                f'an epoch of {samples} samples ends with a micro-batch of one, which "{lone[0]}" '
                "cannot normalise unless its input is a sequence; set training.last_window = drop",
                stacklevel=3,
            )

    def after_sync(self, step: raw.StepFacts) -> None:
        if self._on_batch_norm and step.micro_batches > 1:
            name = next((name for name, each in self._layers.items() if each.training), None)
            if name is not None:
                self._on_batch_norm = False
                warnings.warn(
                    f'the running statistics of "{name}" follow only one of a step\'s '
                    f"{step.micro_batches} micro-batches, so they lag, and evaluation suffers; "
                    'pass batch_norm="all" to accel.Run (or "first" to keep this)',
                    stacklevel=4,
                )
        weight = step.weight / step.micro_batches
        overflowed = not math.isfinite(step.gradient_norm)
        if self._on_weighting and overflowed and weight >= 2 and self._scales_loss:
            self._on_weighting = False
            warnings.warn(
                f"step {step.number} overflowed, and its micro-batches' weight of {weight:.0f} "
                "multiplies the loss scale, which costs skipped steps; pass "
                'weighting="gradient" to accel.Run (or "loss" to keep this)',
                stacklevel=4,
            )
