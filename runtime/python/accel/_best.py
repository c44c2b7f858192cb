"""Keeping the model with the best score so far."""

import json
import math
from pathlib import Path

import safetensors

from accel._checkpoint import manifests, read_object
from accel._engine import Engine
from accel._errors import Error, UsageError

_SAVED_AS = "accel/best_scores"


def _score_on_disk(checkpoints: Path, name: str) -> float:
    """That of the named checkpoint, if this run wrote it; otherwise NaN."""
    try:
        named = json.loads((checkpoints / name / "manifest.json").read_bytes())["run"]
        latest = manifests(checkpoints)[-1][1]["run"]
        return (
            float(read_object(checkpoints / name, _SAVED_AS)[name]) if named == latest else math.nan
        )
    except (OSError, ValueError, LookupError, safetensors.SafetensorError):
        return math.nan


class BestScores:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scores: dict[str, float] = {}

    def register(self) -> None:
        scores = self._scores
        self._engine.state.objects.register(_SAVED_AS, lambda: scores, scores.update, optional=True)

    def offer(self, checkpoints: Path, name: str, score: float, sign: int) -> bool:
        """Collective. `sign` is 1 if a lower score is better, and otherwise -1."""
        session, before = self._engine.session, dict(self._scores)
        is_best = not (math.isnan(score) or sign * score >= sign * before.get(name, math.nan))
        # A run that has gone back to an earlier checkpoint may have written a better model since.
        overtaken = (
            is_best
            and session.rank == 0
            and sign * _score_on_disk(checkpoints, name) < sign * score
        )
        try:
            first, *others = session.gather_objects((repr(score), overtaken))
        except Error as error:
            if "same collective calls" not in str(error):
                raise
            raise UsageError("every rank must call save_best, not rank 0 alone") from error
        for other, _ in others:
            if other != first[0]:
                raise UsageError(
                    "save_best needs one score on all ranks, as run.evaluate gives, but got "
                    f"{first[0]} and {other}"
                )
        if not is_best:
            return False
        self._scores[name] = score
        try:
            if not first[1]:
                self._engine.save_as(name)
        except Exception:
            self._scores.clear()
            self._scores.update(before)
            raise
        return True
