"""What a batch notes besides its loss: TRL's figures, and a subclass's own calls of `log`.

Each rank sees only its own batches. So what a batch adds is caught, sent with its result, and added
on all ranks in the batches' order.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from accel._managed.patching import replaced

_TOKENS = "num_tokens"  # TRL sets this one to its running total, where it appends to the others


@dataclass
class Noted:
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by mode and name
    tokens: int = 0
    logs: list[dict[str, Any]] = field(default_factory=list)


class SideMetrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # A sum and a count for each name. TRL's own lists would grow until the next log, and they
        # are looked at after every step in case of a rescue.
        self._tallies: dict[str, dict[str, list[float]]] = {}

    @property
    def _exist(self) -> bool:
        return hasattr(self._trainer, "_metrics") and hasattr(self._trainer, "_total_train_tokens")

    @contextlib.contextmanager
    def catching(self) -> Iterator[Noted]:
        noted, trainer = Noted(), self._trainer

        def log(logs: dict[str, Any], *_: object, **__: object) -> None:
            noted.logs.append(
                {
                    name: each.tolist() if hasattr(each, "tolist") else each
                    for name, each in logs.items()
                }
            )

        fresh: dict[str, Any] = {mode: defaultdict(list) for mode in ("train", "eval")}
        trls = {"_metrics": fresh, "_total_train_tokens": 0} if self._exist else {}
        with replaced(trainer, log=log, **trls):
            yield noted
            noted.figures = {mode: dict(each) for mode, each in fresh.items() if each}
            noted.tokens = trainer._total_train_tokens if trls else 0

    def _forget_what_was_logged(self) -> None:
        self._tallies = {
            mode: each for mode, each in self._tallies.items() if self._trainer._metrics[mode]
        }

    def _publish(self) -> None:
        trainer = self._trainer
        for mode, tallies in self._tallies.items():
            for name, (total, count) in tallies.items():
                mean = trainer._total_train_tokens if name == _TOKENS else total / count
                trainer._metrics[mode][name] = [mean]

    def add(self, noted: Noted) -> None:
        if self._exist:
            self._add_figures(noted)
        for logs in noted.logs:
            self._trainer.log(logs)

    def _add_figures(self, noted: Noted) -> None:
        self._forget_what_was_logged()
        self._trainer._total_train_tokens += noted.tokens
        for mode, figures in noted.figures.items():
            for name, values in figures.items():
                tally = self._tallies.setdefault(mode, {}).setdefault(name, [0.0, 0])
                tally[:] = tally[0] + sum(values), tally[1] + len(values)
        self._publish()

    def state_dict(self) -> dict[str, Any]:
        if not self._exist:
            return {}
        self._forget_what_was_logged()
        return {"tallies": self._tallies, "tokens": self._trainer._total_train_tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._tallies, self._trainer._total_train_tokens = state["tallies"], state["tokens"]
            self._publish()
